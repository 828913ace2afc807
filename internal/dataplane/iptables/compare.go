package iptables

import (
	"context"
	"errors"
	"maps"
	"os/exec"
	"slices"
	"strings"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/render"
	"stillproxy/services"
)

// Look reads the kernel's rules of one family. Unless they are needed, it runs no
// program on a host that has none.
func (r *Runner) Look(ctx context.Context, family services.Family, needed bool) (dump Dump, randomFully bool, err error) {
	// The kernel may hold a large rule set however small the catalog is.
	runner := &Runner{Rules: 100_000, Alive: r.Alive}
	a := runner.Accepts(family)
	defer a.Close()
	maybe, sure := true, true
	if !needed {
		maybe, sure = a.inUse()
	}
	if !maybe {
		return nil, false, nil
	}
	tools, err := runner.Open(ctx, family)
	if errors.Is(err, exec.ErrNotFound) && !sure {
		return nil, false, nil
	} else if err != nil {
		return nil, false, err
	}
	dump, err = tools.Save(ctx)
	return dump, tools.RandomFully(), err
}

// HasOurs reports whether there is any chain of ours.
func (d Dump) HasOurs() bool { return !isEmpty(d.Ours()) }

func isEmpty(rules render.RuleSet) bool { return len(rules[render.NAT])+len(rules[render.Filter]) == 0 }

// comparer adds to a comparison how two rule sets differ.
type comparer struct {
	*backend.Comparison
	have, want    render.RuleSet
	update        render.Update
	jumps         []JumpFault
	before, after forest
	owned         map[string]bool // the nat chains of services
}

// Compare tells how the kernel's chains differ from those of iptables mode.
func Compare(family services.Family, have, want render.RuleSet, jumps []JumpFault) *backend.Comparison {
	c := &comparer{have: have, want: want, jumps: jumps, before: readForest(family, have), after: readForest(family, want)}
	c.Comparison = backend.NewComparison(family, c.before.Rules, c.after.Rules)
	c.addLines()
	if c.addServices(); isEmpty(have) {
		c.Whole(backend.Add, "rules", backend.NoRules)
	} else {
		c.addStrays()
	}
	return c.Comparison
}

// CompareAccepts adds to a comparison in nftables mode how iptables differs from
// the accepts, which only a firewall needs.
func (d Dump) CompareAccepts(to *backend.Comparison, accepts func() render.RuleSet) {
	want := render.RuleSet{{}, {}}
	if d.HasFirewall() {
		want = accepts()
	}
	c := &comparer{Comparison: to, have: d.Ours(), want: d.WithPinned(want)}
	for _, jump := range render.Jumps() {
		table := d[jump.Table.String()]
		fault, faulty := checkJump(jump, table, table.Rules(jump.From))
		if !has(want, jump) {
			fault.position, faulty = 0, fault.Copies > 0
		}
		if faulty {
			c.jumps = append(c.jumps, fault)
		}
	}
	c.addLines()
	switch {
	case c.update.Size()+len(c.jumps) == 0:
	case c.have[render.NAT]["STILL-SERVICES"] != "":
		c.Whole(backend.Remove, "iptables rules", "they are left from iptables mode")
	case isEmpty(c.have):
		c.Whole(backend.Add, "iptables accepts", "without them this host's iptables rules may block service traffic")
	default:
		c.before, c.after = readForest(c.Family, c.have), readForest(c.Family, c.want)
		c.addServices()
		c.addStrays()
	}
}

func (c *comparer) addLines() {
	c.update = c.want.Since(c.have)
	for _, table := range render.Tables() {
		var lines []string
		for _, chain := range c.changedChains(table) {
			lines = append(lines, c.chainChanges(table, chain)...)
		}
		for _, fault := range c.jumps {
			if jump := "-A " + fault.From + " -j " + fault.To; fault.Table == table {
				if lines = append(lines, slices.Repeat([]string{"- " + jump}, fault.Copies)...); fault.position > 0 {
					lines = append(lines, "+ "+jump)
				}
			}
		}
		c.Table(table.String(), lines)
	}
}

func (c *comparer) changedChains(table render.Table) []string {
	names := slices.AppendSeq(slices.Clone(c.update[table].Delete), maps.Keys(c.update[table].Write))
	slices.Sort(names)
	return names
}

func (c *comparer) chainChanges(table render.Table, chain string) []string {
	have, had := c.have[table][chain]
	want, wanted := c.want[table][chain]
	lines := backend.RuleChanges(rulesOf(have), rulesOf(want), "-A "+chain+" ")
	switch {
	case wanted && !had:
		return slices.Insert(lines, 0, "+ -N "+chain)
	case had && !wanted:
		return append(lines, "- -N "+chain)
	}
	return lines
}

// addServices sorts the leaves and chains that differ by their service.
func (c *comparer) addServices() {
	note := func(name services.Name, lines []string) {
		if len(lines) > 0 {
			c.Changed[name] = append(c.Changed[name], lines...)
		}
	}
	names, owners := map[services.Name]bool{}, map[string]services.Name{} // by hash
	for _, side := range [...]forest{c.before, c.after} {
		for name, leaves := range side.leaves {
			names[name] = true
			for _, leaf := range leaves {
				if _, hash := render.RoleOf(leaf.value("-g")); hash != "" {
					owners[hash] = name
				}
			}
		}
	}
	for name := range names {
		note(name, backend.RuleChanges(c.before.leaves[name], c.after.leaves[name], ""))
	}
	for _, chains := range [...]render.Chains{c.want[render.NAT], c.have[render.NAT]} {
		for chain, body := range chains {
			role, hash := render.RoleOf(chain)
			if name, owned := owners[hash]; owned && isOfPort(role) && strings.Contains(body, render.ChainPrefix) {
				for _, r := range rulesOf(body) {
					if role, below := render.RoleOf(r.target()); role == render.RoleAllow || role == render.RoleEndpoint {
						owners[below] = name
					}
				}
			}
		}
	}
	c.owned = map[string]bool{}
	for _, chain := range c.changedChains(render.NAT) {
		role, hash := render.RoleOf(chain)
		name, owned := owners[hash]
		if !owned || jobs[role] == backend.NoJob {
			continue
		}
		c.owned[chain] = true
		note(name, c.chainChanges(render.NAT, chain))
		for _, r := range rulesOf(c.have[render.NAT][chain]) {
			if target := r.target(); target != "DNAT" && !isOurs(target) && (target != "RETURN" || role != render.RoleAllow) {
				c.Foreign[name] = append(c.Foreign[name], "-A "+chain+" "+string(r))
			}
		}
	}
}
