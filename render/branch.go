package render

import (
	"cmp"
	"maps"
	"slices"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// Among many targets a connection first picks a branch, by the weight of its targets together, then
// a branch of that, and then a target. Of 5,000 targets it so meets about 30 rules, and not 2,500.
// The depth is fixed, as a new level would move the clients of BalanceSource.
//
// Nodes of two releases must choose alike: these numbers may not change.
const (
	maxInRow = 256
	// From maxInRow targets up to this number, BalanceSource's clients go over bit by bit to the branches.
	allBranched = 296
	branchSeed  = 0x85ebca6b
)

// branchCounts has the number of branches at each level. The first must be large: with a heavy
// target that leaves, the other clients of its branch may move.
var branchCounts = [...]int{32, 6}

// branches holds targets by the name of their branch, which is the same for every port and node.
// It has a letter for each level.
type branches map[plan.Server][]plan.Target

// branchesOf divides the targets of a branch, or of the root, whose name is empty.
// It returns none where they are picked in a row.
func branchesOf(balance services.Balance, parent plan.Server, targets []plan.Target) branches {
	if parent == "" && len(targets) <= maxInRow || len(parent) == len(branchCounts) {
		return nil
	}
	b, count := branches{}, branchCounts[len(parent)]
	add := func(number int, t plan.Target) {
		name := parent + plan.Server(rune('A'+number))
		b[name] = append(b[name], t)
	}
	if balance != services.BalanceRoundRobin {
		// A target keeps its branch whichever others come and go.
		for _, t := range targets {
			add(int((parent+cmp.Or(t.Server, plan.Server(t.Address.String()))).Seed()/2)%count, t)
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
	size, filled := max(1, plan.Weight(targets)/unit/count)*unit, 0
	for _, t := range targets {
		for end := filled + t.Weight; filled < end; filled += t.Weight {
			t.Weight = min(end-filled, size-filled%size)
			add(filled/size, t)
		}
	}
	return b
}

// branchChain names the chain that picks among the targets of a branch, or of the root.
func (w *portWriter) branchChain(prefix string, branch plan.Server) string {
	if branch == "" {
		return prefix + w.hash
	}
	return prefix + suffix(prefix+w.hash+string(branch))
}

// addPicks adds to r the rules that pick among the targets of a branch, and the chains that they lead to.
func (w *portWriter) addPicks(r *rules, prefix string, parent plan.Server, targets []plan.Target) {
	var wholes []plan.Target
	b := branchesOf(w.service.Balance, parent, targets)
	for _, name := range slices.Sorted(maps.Keys(b)) {
		var branch rules
		w.addPicks(&branch, prefix, name, b[name])
		w.chain(w.branchChain(prefix, name), &branch)
		wholes = append(wholes, plan.Target{Server: name, Weight: plan.Weight(b[name])})
	}
	protocol := protocolMatch(w.port.Protocol)
	toTarget := func(matches string, t plan.Target) { r.add(protocol, matches, w.clients("--set", t), w.sendTo(t)) }
	toBranch := func(matches string, whole plan.Target) { r.add(matches, "-g ", w.branchChain(prefix, whole.Server)) }
	switch hashed := w.service.Balance == services.BalanceSource; {
	case b == nil && hashed && parent != "":
		byShares(w.host.family, targets, nil, toTarget)
	case b == nil:
		w.choose(targets, toTarget)
	case !hashed:
		w.choose(wholes, toBranch)
	case parent == "" && len(targets) < allBranched:
		byShares(w.host.family, wholes, among(branchSeed, len(targets)-maxInRow, allBranched-maxInRow), toBranch)
		w.choose(targets, toTarget)
	default:
		byShares(w.host.family, wholes, nil, toBranch)
	}
}
