package trace

import (
	"context"
	"maps"
	"slices"
	"sync"

	"stillproxy/internal/dataplane/iptables"
	"stillproxy/internal/inspect/tracer"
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

type legacyChains map[string][]iptables.CountedRule

func readLegacyTables(ctx context.Context) (tables []*legacyTable) {
	for _, family := range services.Families() {
		names, _ := tracer.LegacyTables(family)
		for _, name := range names {
			t := &legacyTable{family: family, name: stage(name)}
			t.before = t.read(ctx)
			t.after = sync.OnceValue(func() legacyChains { return t.read(ctx) })
			tables = append(tables, t)
		}
	}
	return tables
}

func (t *legacyTable) read(ctx context.Context) legacyChains {
	if t.name == "nat" {
		return nil // it is the large one, and may hold no DROP or REJECT
	}
	var dump string
	for _, multi := range []string{"xtables-legacy-multi", "xtables-multi"} { // the second before iptables 1.8
		if dump == "" {
			dump = output(ctx, multi, tracer.Program(t.family)+"-save", "-c", "-t", string(t.name))
		}
	}
	return iptables.ParseCounted(dump)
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
			earlier[r.Text] = r.Packets // of equal rules, the first takes the packets
		}
		for _, r := range list {
			switch {
			case r.Packets == 0 || r.Packets == earlier[r.Text]:
			case r.Stops():
				rules = append(rules, &Rule{Firewall: tracer.Program(t.family) + "-legacy", Table: string(t.name), Chain: r.Chain, Number: r.Number, Text: r.Text, Policy: r.Text == ""})
			default:
				visit(r.Target)
			}
		}
	}
	visit(builtIn)
	return rules
}
