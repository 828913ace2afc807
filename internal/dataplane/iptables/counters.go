package iptables

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/render"
)

const (
	// A write that names more chains is about speed, and their counters start again.
	maxCarried = 200
	// That does not hold for a change of so few services: one of many endpoints has many chains.
	fewServices = 16
	// Beyond this many chains, one dump is quicker than a call for each.
	maxListed = 16
)

// counters holds the connections that the chains of render.Picks have sent on, by
// chain and by the last word of the rule.
type counters map[string]map[string]uint64

func isPick(chain string) bool {
	role, _ := render.RoleOf(chain)
	return role == render.RolePick || role == render.RolePickLocal
}

// addTo adds the counters of one service, which may be nil.
func (c counters) addTo(counts backend.Counts, s *plan.Service) {
	for chain, targets := range render.Picks(s) {
		for word, n := range c[chain] {
			if target, picks := targets[word]; picks {
				counts.Add(s.Name, target, n)
			}
		}
	}
}

func (d *driver) Count(ctx context.Context, list []*plan.Service) (backend.Counts, error) {
	tools := *d.tools
	tools.runner = &Runner{Rules: manyRules}
	var chains []string
	for i := 0; i < len(list) && len(chains) <= maxListed; i++ {
		chains = slices.AppendSeq(chains, maps.Keys(render.Picks(list[i])))
	}
	text, err := tools.listCounters(ctx, chains)
	counts, found := backend.Counts{}, parseCounters(text)
	for _, s := range list {
		found.addTo(counts, s)
	}
	return counts, err
}

// listCounters lists the chains, or all of their kind if they are many.
func (t *Tools) listCounters(ctx context.Context, chains []string) (string, error) {
	if len(chains) > maxListed {
		text, err := t.read(ctx, []string{"-c", "-t", "nat"}, " -v", func(_, chain string) bool { return isPick(chain) })
		return string(text), err
	}
	var text strings.Builder
	for _, chain := range chains {
		// The runner bounds the wait for the lock: 1.4.21 takes no seconds.
		if err := t.runner.run(ctx, nil, &text, t.program(""), "-w", "-t", "nat", "-S", chain, "-v"); err != nil {
			return "", err
		}
	}
	return text.String(), nil
}

// parseCounters reads "-A CHAIN ... -c PACKETS BYTES ..." as -S prints it, and
// "[PACKETS:BYTES] -A CHAIN ..." as iptables-save does.
func parseCounters(text string) counters {
	chains := counters{}
	for line := range strings.Lines(text) {
		if name, starts := strings.CutPrefix(line, "-N "); starts {
			// nft lists the chain again when it has to repeat a transaction.
			delete(chains, strings.TrimSpace(name))
		}
		packets, rule, _ := strings.Cut(line, "-A ")
		chain, rule, _ := strings.Cut(rule, " ")
		if !isPick(chain) || !strings.Contains(rule, "-j DNAT ") && !strings.Contains(rule, "-g ") {
			continue
		}
		if front, back, inside := strings.Cut(rule, " -c "); inside {
			var rest string
			packets, rest, _ = strings.Cut(back, " ")
			_, rest, _ = strings.Cut(rest, " ")
			rule = front + " " + rest
		}
		packets, _, _ = strings.Cut(strings.TrimPrefix(packets, "["), ":")
		if n, _ := strconv.ParseUint(packets, 10, 64); n > 0 {
			if chains[chain] == nil {
				chains[chain] = map[string]uint64{}
			}
			chains[chain][render.LastWord(rule)] += n
		}
	}
	return chains
}
