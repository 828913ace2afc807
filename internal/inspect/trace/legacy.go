package trace

import (
	"context"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"stillproxy/internal/dataplane/iptables"
	"stillproxy/services"
)

// legacyTable is a table of iptables-legacy, whose rules give no events. The
// checkpoints tell which table dropped a packet, and its counters which rule.
type legacyTable struct {
	family services.Family
	name   stage
	before legacyChains
	after  func() legacyChains
}

type legacyChains map[string][]legacyRule

type legacyRule struct {
	Rule
	target  string
	packets uint64
}

var (
	legacyPolicy = regexp.MustCompile(`^:(\S+) (DROP) \[(\d+):`)
	legacyAppend = regexp.MustCompile(`^\[(\d+):\d+\] -A (\S+) ?(.*)`)
)

func readLegacyTables(ctx context.Context) (tables []*legacyTable) {
	for family, names := range [...]string{services.IPv4: "ip_tables_names", services.IPv6: "ip6_tables_names"} {
		for _, name := range slices.Concat(procRows(names)...) {
			t := &legacyTable{family: services.Family(family), name: stage(name)}
			read := func() legacyChains { return t.read(ctx) }
			if t.after = sync.OnceValue(read); iptables.LegacyTableInUse(t.family, name) {
				t.before, tables = read(), append(tables, t)
			}
		}
	}
	return tables
}

func (t *legacyTable) read(ctx context.Context) legacyChains {
	if t.name == "nat" {
		return nil // it is the large one, and may hold no DROP or REJECT
	}
	program := [...]string{services.IPv4: "iptables", services.IPv6: "ip6tables"}[t.family]
	var dump string
	for _, multi := range []string{"xtables-legacy-multi", "xtables-multi"} { // the second before iptables 1.8
		if dump == "" {
			dump = output(ctx, multi, program+"-save", "-c", "-t", string(t.name))
		}
	}
	chains, numbers := legacyChains{}, map[string]int{}
	for line := range strings.Lines(dump) {
		r := legacyRule{Rule: Rule{Firewall: program + "-legacy", Table: string(t.name)}}
		var packets string
		if m := legacyPolicy.FindStringSubmatch(line); m != nil {
			r.Chain, r.target, r.Policy, packets = m[1], m[2], true, m[3]
		} else if m := legacyAppend.FindStringSubmatch(line); m != nil {
			numbers[m[2]]++
			r.Chain, r.Number, r.Text, packets = m[2], numbers[m[2]], "-A "+m[2]+" "+m[3], m[1]
			r.target, _ = iptables.Target(m[3])
		} else {
			continue
		}
		r.packets, _ = strconv.ParseUint(packets, 10, 64)
		chains[r.Chain] = append(chains[r.Chain], r)
	}
	return chains
}

// suspects returns the rules that dropped packets during the trace, of those that a built-in chain leads to.
func (t *legacyTable) suspects(builtIn string) (rules []*Rule) {
	left := maps.Clone(t.after())
	var visit func(chain string)
	visit = func(chain string) {
		list := left[chain]
		delete(left, chain)
		earlier := map[string]uint64{}
		for _, r := range slices.Backward(t.before[chain]) {
			earlier[r.Text] = r.packets // of equal rules, the first takes the packets
		}
		for _, r := range list {
			switch {
			case r.packets == 0 || r.packets == earlier[r.Text]:
			case r.target == "DROP" || r.target == "REJECT" || r.target == "NFQUEUE":
				rules = append(rules, &r.Rule)
			default:
				visit(r.target)
			}
		}
	}
	visit(builtIn)
	return rules
}
