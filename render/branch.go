package render

import (
	"cmp"
	"maps"
	"slices"
	"strconv"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// Among many targets a connection first picks a branch, by the weight of its targets together, and
// then one of those. Of 5,000 targets it so meets about 70 rules, and not 2,500.
//
// For BalanceSource, nodes of two releases must choose alike: these numbers may not change.
const (
	maxInRow    = 256
	branchCount = 64
	// From maxInRow targets up to this number, BalanceSource's clients go over bit by bit to the branches.
	allBranched = 296
	branchSeed  = 0x85ebca6b
)

// branches holds targets by the name of their branch, which is the same for every port and node.
type branches map[plan.Server][]plan.Target

func (b branches) add(number int, t plan.Target) {
	name := plan.Server(strconv.Itoa(number))
	b[name] = append(b[name], t)
}

// branchesOf returns none for few targets.
func branchesOf(balance services.Balance, targets []plan.Target) branches {
	if len(targets) <= maxInRow {
		return nil
	}
	b := branches{}
	if balance != services.BalanceRoundRobin {
		// A target keeps its branch whichever others come and go.
		for _, t := range targets {
			b.add(int(cmp.Or(t.Server, plan.Server(t.Address.String())).Seed()/2%branchCount), t)
		}
		return b
	}
	// Counters take turns exactly only between simple fractions. So the branches are
	// cut to one weight, with a small rest, and a target may stand in several.
	unit := 0
	for _, t := range targets {
		for rest := t.Weight; rest > 0; {
			unit, rest = rest, unit%rest
		}
	}
	size, filled := plan.Weight(targets)/unit/branchCount*unit, 0
	for _, t := range targets {
		for end := filled + t.Weight; filled < end; filled += t.Weight {
			t.Weight = min(end-filled, size-filled%size)
			b.add(filled/size, t)
		}
	}
	return b
}

func (w *portWriter) branchChain(prefix string, branch plan.Server) string {
	return prefix + suffix(prefix+w.hash+string(branch))
}

// addBranches adds the branches' chains, and to r the rules that pick among them.
func (w *portWriter) addBranches(r *rules, prefix string, targets []plan.Target) {
	var wholes []plan.Target
	b := branchesOf(w.service.Balance, targets)
	for _, name := range slices.Sorted(maps.Keys(b)) {
		var branch rules
		w.addTargets(&branch, b[name])
		w.chain(w.branchChain(prefix, name), &branch)
		wholes = append(wholes, plan.Target{Server: name, Weight: plan.Weight(b[name])})
	}
	add := func(matches string, whole plan.Target) { r.add(matches, "-g ", w.branchChain(prefix, whole.Server)) }
	if w.service.Balance == services.BalanceSource {
		byShares(w.host.family, wholes, among(branchSeed, len(targets)-maxInRow, allBranched-maxInRow), add)
	} else {
		w.choose(wholes, add)
	}
}
