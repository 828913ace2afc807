package trace

import (
	"context"
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
)

// Rule is a firewall rule, or a chain's policy.
type Rule struct {
	Firewall string `json:"firewall"` // iptables, iptables-legacy, either with ip6, or nftables
	Table    string `json:"table"`    // for nftables, after its family
	Chain    string `json:"chain"`
	Policy   bool   `json:"policy,omitempty"`
	Number   int    `json:"number,omitempty"` // its place in the chain, for iptables
	Handle   uint64 `json:"handle,omitempty"` // for nftables
	// Text is empty for a policy, for a rule that has gone, and with no program to list it.
	Text string `json:"text,omitempty"`
}

func (r *Rule) String() string {
	where := fmt.Sprintf("%s table %s, chain %s, ", r.Firewall, r.Table, r.Chain)
	switch {
	case r.Policy:
		return where + "policy DROP"
	case r.Number > 0:
		return where + fmt.Sprint("rule ", r.Number)
	}
	return where + fmt.Sprint("handle ", r.Handle)
}

var (
	iptablesTables = []string{"raw", "mangle", "nat", "filter", "security"}
	iptablesNames  = map[uint8]string{unix.NFPROTO_IPV4: "iptables", unix.NFPROTO_IPV6: "ip6tables"}
	// nft joins its arguments into a script, in which any other name could be a command.
	plainName = regexp.MustCompile(`^[A-Za-z_][\w./-]*$`)
)

// ruleFinder gets the text of rules from the programs that wrote them.
type ruleFinder struct {
	ctx    context.Context
	found  map[ruleID]*Rule
	busy   sync.WaitGroup
	turn   sync.Mutex
	legacy []*legacyTable
}

func newRuleFinder(ctx context.Context) *ruleFinder {
	return &ruleFinder{ctx: ctx, found: map[ruleID]*Rule{}, legacy: readLegacyTables(ctx)}
}

// find returns a rule that is complete after wait. It looks at once, as people
// delete rules while they watch.
func (f *ruleFinder) find(id ruleID) *Rule {
	if f.found[id] == nil {
		rule := &Rule{Firewall: "nftables", Table: netfilter.FamilyNames[id.family] + " " + id.table, Chain: id.chain, Policy: id.handle == 0, Handle: id.handle}
		f.found[id] = rule
		f.busy.Go(func() {
			f.turn.Lock()
			defer f.turn.Unlock()
			if !describeIPTables(f.ctx, id, rule) {
				describeNFT(f.ctx, id, rule)
			}
		})
	}
	return f.found[id]
}

func (f *ruleFinder) wait() { f.busy.Wait() }

// describeIPTables fails for a table or a rule that iptables did not write.
func describeIPTables(ctx context.Context, id ruleID, rule *Rule) bool {
	program := iptablesNames[id.family]
	if program == "" || !slices.Contains(iptablesTables, id.table) {
		return false
	}
	number := ruleNumber(id)
	listing := output(ctx, "xtables-nft-multi", program, "-t", id.table, "-S", id.chain)
	lines := strings.Split(strings.TrimSpace(listing), "\n") // the first is the chain itself
	// Of a rule that was written with nft, iptables may leave out the part that drops.
	if !strings.HasPrefix(listing, "-") || number >= len(lines) || !rule.Policy && !strings.Contains(lines[number], " -j ") {
		return false
	}
	rule.Firewall, rule.Table, rule.Number, rule.Handle = program, id.table, number, 0
	if !rule.Policy {
		rule.Text = lines[number]
	}
	return true
}

// ruleNumber returns a rule's place in its chain, or 0. The library would decode each rule, and fail on some.
func ruleNumber(id ruleID) int {
	rules, _ := netfilter.Socket{}.Rules(id.family, id.table, id.chain)
	return 1 + slices.IndexFunc(rules, func(rule []byte) bool {
		return slices.Equal(netfilter.Get(rule, unix.NFTA_RULE_HANDLE), nl.BEUint64Attr(id.handle))
	})
}

func describeNFT(ctx context.Context, id ruleID, rule *Rule) {
	if rule.Policy || !plainName.MatchString(id.table) || !plainName.MatchString(id.chain) {
		return
	}
	for line := range strings.Lines(output(ctx, "nft", "--handle", "--stateless", "list", "chain", netfilter.FamilyNames[id.family], id.table, id.chain)) {
		// Tables have handles of their own.
		if text, ok := strings.CutSuffix(line, " # handle "+strconv.FormatUint(id.handle, 10)+"\n"); ok && strings.HasPrefix(line, "\t\t") {
			rule.Text = strings.TrimSpace(text)
		}
	}
}

// output returns what a program prints, or nothing if it fails.
func output(ctx context.Context, program string, args ...string) string {
	for _, dir := range []string{"", "/usr/sbin/", "/sbin/"} { // sudo and cron may leave these out of PATH
		if path, err := exec.LookPath(dir + program); err == nil {
			text, _ := netfilter.Output(ctx, 5*time.Second, path, args...)
			return string(text)
		}
	}
	return ""
}
