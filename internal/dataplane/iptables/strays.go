package iptables

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/render"
	"stillproxy/services"
)

// addStrays lists what no service accounts for.
func (c *comparer) addStrays() {
	frontends, endpoints := c.Explained()
	// Leaves that come or go are reason enough for a tree's branches to differ.
	reshaped := map[render.Role]bool{
		render.RoleHairpin:  !maps.Equal(c.before.hairpins, c.after.hairpins),
		render.RoleDispatch: !maps.EqualFunc(c.before.leavesThat(false), c.after.leavesThat(false), slices.Equal),
		render.RoleOpen:     !maps.EqualFunc(c.before.leavesThat(true), c.after.leavesThat(true), slices.Equal),
		render.RoleMatch:    len(frontends) > 0,
	}
	for _, table := range render.Tables() {
		c.addStrayChains(table, reshaped)
	}
	var hairpins [2][]rule
	for i, side := range [...]forest{c.before, c.after} {
		for _, addr := range slices.SortedFunc(maps.Keys(side.hairpins), netip.Addr.Compare) {
			if !endpoints[addr] {
				hairpins[i] = append(hairpins[i], side.hairpins[addr])
			}
		}
	}
	c.Stray(backend.Alter, "nat hairpin rules", backend.RuleChanges(hairpins[0], hairpins[1], "")...)
	rest := func(leaves []rule) []rule {
		return slices.DeleteFunc(slices.Sorted(slices.Values(leaves)), func(leaf rule) bool { return frontends[leaf.socket()] })
	}
	for _, table := range render.Tables() {
		if reshaped[render.RoleMatch] {
			c.Stray(backend.Alter, table.String()+" match rules", backend.RuleChanges(rest(c.before.matches[table]), rest(c.after.matches[table]), "")...)
		}
	}
	for _, fault := range c.jumps {
		action, state := backend.Alter, "in the wrong place"
		switch {
		case fault.position == 0:
			action, state = backend.Remove, "not needed"
		case fault.Copies == 0:
			action, state = backend.Add, "missing"
		case fault.Copies > 1:
			state = fmt.Sprintf("there %d times", fault.Copies)
		}
		c.Stray(action, fault.Table.String()+" "+fault.From, "the jump to "+fault.To+" is "+state)
	}
}

func (c *comparer) addStrayChains(table render.Table, reshaped map[render.Role]bool) {
	chains := c.changedChains(table)
	for at := range c.before.flaws {
		if at.table == table {
			chains = append(chains, at.chain)
		}
	}
	slices.Sort(chains)
	for _, chain := range slices.Compact(chains) {
		role, hash := render.RoleOf(chain)
		have, had := c.have[table][chain]
		want, wanted := c.want[table][chain]
		switch subject := table.String() + " " + chain; {
		case table == render.NAT && c.owned[chain]:
		case (had || hash != "") && reshaped[role]:
			c.Stray(backend.Alter, subject, c.flaws(table, chain)...)
		case !had:
			c.Stray(backend.Add, subject, "the chain is missing")
		case !wanted:
			c.Stray(backend.Remove, subject, "the chain is not needed")
		default:
			c.Stray(backend.Alter, subject, backend.RuleChanges(rulesOf(have), rulesOf(want), "")...)
		}
	}
}

// flaws finds hand edits in a tree that is reshaped anyway. A branch is named
// after its match, so two rules that lead to it cannot both be right.
func (c *comparer) flaws(table render.Table, chain string) []string {
	details := c.before.flaws[chainIn{table, chain}]
	for _, have := range rulesOf(c.have[table][chain]) {
		if want, stays := c.after.branches[chainIn{table, have.target()}]; stays && want != have {
			details = append(details, "- "+string(have), "+ "+string(want))
		}
	}
	return details
}

// leavesThat returns the leaves that open a port, or the others.
func (f forest) leavesThat(open bool) map[services.Name][]rule {
	found := map[services.Name][]rule{}
	for name, leaves := range f.leaves {
		for _, leaf := range leaves {
			if opens := leaf.value("-j") == "ACCEPT"; opens == open {
				found[name] = append(found[name], leaf)
			}
		}
	}
	return found
}
