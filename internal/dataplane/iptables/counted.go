package iptables

import (
	"regexp"
	"strconv"
	"strings"
)

// CountedRule is a rule, or a policy to drop, with the packets that it has taken.
type CountedRule struct {
	Chain, Target string
	Text          string // empty for a policy
	Number        int    // in its chain, from 1
	Packets       uint64
}

// Stops reports whether a packet may go no further than this rule.
func (r CountedRule) Stops() bool {
	return r.Target == "DROP" || r.Target == "REJECT" || r.Target == "NFQUEUE"
}

var (
	countedPolicy = regexp.MustCompile(`^:(\S+) DROP \[(\d+):`)
	countedAppend = regexp.MustCompile(`^\[(\d+):\d+\] -A (\S+) ?(.*)`)
)

// ParseCounted reads one table as "iptables-save -c" prints it, by chain.
func ParseCounted(dump string) map[string][]CountedRule {
	chains, numbers := map[string][]CountedRule{}, map[string]int{}
	for line := range strings.Lines(dump) {
		var r CountedRule
		var packets string
		if m := countedPolicy.FindStringSubmatch(line); m != nil {
			r.Chain, r.Target, packets = m[1], "DROP", m[2]
		} else if m := countedAppend.FindStringSubmatch(line); m != nil {
			numbers[m[2]]++
			r.Chain, r.Number, r.Text, packets = m[2], numbers[m[2]], "-A "+m[2]+" "+m[3], m[1]
			r.Target, _ = Target(m[3])
		} else {
			continue
		}
		r.Packets, _ = strconv.ParseUint(packets, 10, 64)
		chains[r.Chain] = append(chains[r.Chain], r)
	}
	return chains
}
