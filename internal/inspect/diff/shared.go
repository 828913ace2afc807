package diff

import (
	"fmt"
	"maps"
	"slices"

	"stillproxy/internal/dataplane/iptables"
	"stillproxy/render"
	"stillproxy/services"
)

// sharedChanges lists what no service accounts for. endpoints are those of the
// changed services, whose hairpin rules come and go with them.
func (r *reading) sharedChanges(endpoints set) (changes []Change) {
	if isEmpty(r.have) {
		return []Change{{Add, r.version.String() + " rules", []string{"the kernel has none of stillproxy's chains"}}}
	}
	for _, table := range render.Tables() {
		chains := r.changedChains(table)
		for at := range r.before.flaws {
			if at.table == table && !r.differs(table, at.chain) {
				chains = append(chains, at.chain)
			}
		}
		slices.Sort(chains)
		for _, chain := range chains {
			role, hash := render.RoleOf(chain)
			_, had := r.have[table][chain]
			_, wanted := r.want[table][chain]
			change := Change{Alter, r.subject(table, chain), nil}
			switch {
			case table == render.NAT && r.owned[chain]:
			case isTree(role) && (had || hash != "") && r.reshaped(role):
				change.Details = r.flaws(table, chain)
			case !had:
				change.Action, change.Details = Add, []string{"the chain is missing"}
			case !wanted:
				change.Action, change.Details = Remove, []string{"the chain is not needed"}
			default:
				change.Details = ruleChanges(rulesOf(r.have[table][chain]), rulesOf(r.want[table][chain]), "")
			}
			if len(change.Details) > 0 {
				changes = append(changes, change)
			}
		}
	}
	return slices.Concat(changes, r.hairpinChanges(endpoints), r.matchChanges())
}

// matchChanges leaves out the leaves that come and go with a service's frontend.
func (r *reading) matchChanges() (changes []Change) {
	if !r.reshaped(render.RoleMatch) {
		return nil
	}
	moved := set{}
	for _, sides := range [...][2]forest{{r.before, r.after}, {r.after, r.before}} {
		for service, leaves := range sides[0].leaves {
			for _, leaf := range leaves {
				if _, stays := slices.BinarySearch(sides[1].leaves[service], leaf); !stays {
					moved[leaf.frontend()] = true
				}
			}
		}
	}
	rest := func(leaves []rule) []rule {
		return slices.DeleteFunc(slices.Sorted(slices.Values(leaves)), func(leaf rule) bool { return moved[leaf.frontend()] })
	}
	for _, table := range render.Tables() {
		if details := ruleChanges(rest(r.before.matches[table]), rest(r.after.matches[table]), ""); len(details) > 0 {
			changes = append(changes, Change{Alter, r.subject(table, "match rules"), details})
		}
	}
	return changes
}

// flaws finds hand edits in a tree that is reshaped anyway. A branch is named
// after its match, so two rules that lead to it cannot both be right.
func (r *reading) flaws(table render.Table, chain string) []string {
	details := r.before.flaws[place{table, chain}]
	for _, have := range rulesOf(r.have[table][chain]) {
		if want, stays := r.after.branches[place{table, have.target()}]; stays && want != have {
			details = append(details, "- "+string(have), "+ "+string(want))
		}
	}
	return details
}

// reshaped reports whether leaves came or went in a kind of tree, which is
// reason enough for its branches to differ.
func (r *reading) reshaped(role render.Role) bool {
	known, asked := r.reshapes[role]
	if asked {
		return known
	}
	if role == render.RoleHairpin {
		known = !maps.Equal(r.before.hairpins, r.after.hairpins)
	} else {
		known = !maps.EqualFunc(r.before.leavesIn(role), r.after.leavesIn(role), slices.Equal)
	}
	r.reshapes[role] = known
	return known
}

func (f forest) leavesIn(role render.Role) map[string][]rule {
	found := map[string][]rule{}
	for service, leaves := range f.leaves {
		for _, leaf := range leaves {
			if opens := leaf.value("-j") == "ACCEPT"; opens == (role == render.RoleOpen) {
				found[service] = append(found[service], leaf)
			}
		}
	}
	return found
}

func (r *reading) hairpinChanges(endpoints set) []Change {
	var sides [2][]rule
	for i, side := range [...]forest{r.before, r.after} {
		for _, address := range slices.Sorted(maps.Keys(side.hairpins)) {
			if !endpoints[address] {
				sides[i] = append(sides[i], side.hairpins[address])
			}
		}
	}
	if details := ruleChanges(sides[0], sides[1], ""); len(details) > 0 {
		return []Change{{Alter, r.subject(render.NAT, "hairpin rules"), details}}
	}
	return nil
}

func (f *family) subject(table render.Table, what string) string {
	if f.version == services.IPv6 {
		return "IPv6 " + table.String() + " " + what
	}
	return table.String() + " " + what
}

func (f *family) jumpChange(fault iptables.JumpFault) Change {
	action, state := Alter, "in the wrong place"
	switch {
	case fault.Copies == 0:
		action, state = Add, "missing"
	case fault.Copies > 1:
		state = fmt.Sprintf("there %d times", fault.Copies)
	}
	return Change{action, f.subject(fault.Table, fault.From), []string{"the jump to " + fault.To + " is " + state}}
}
