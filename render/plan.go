package render

import (
	"maps"
	"slices"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

type treeKind int

const (
	addressTree treeKind = iota
	nodePortTree
	hairpinTree
	openPortTree
	openOwnTree
	matchAddressTree
	matchPortTree
	treeCount
)

var trees = [treeCount]struct {
	tables       []Table
	root, prefix string
	matcher      matcher
}{
	addressTree:      {[]Table{NAT}, chainAddresses, prefixAddressTree, byDestination},
	nodePortTree:     {[]Table{NAT}, chainNodePorts, prefixNodePortTree, byDestination},
	hairpinTree:      {[]Table{NAT}, chainHairpin, prefixHairpinTree, byDestination},
	openPortTree:     {[]Table{Filter}, chainOpenPorts, prefixOpenPortTree, byDestination},
	openOwnTree:      {[]Table{Filter}, chainOpenOwn, prefixOpenOwnTree, byDestination},
	matchAddressTree: {[]Table{Filter, NAT}, chainMatchAddresses, prefixMatchAddressTree, byDialled},
	matchPortTree:    {[]Table{Filter, NAT}, chainMatchPorts, prefixMatchPortTree, byDialled},
}

// Plan is the rules that one family should have. It never changes.
type Plan struct {
	Rules RuleSet

	model *plan.Index
	parts []*part // by name
	trees [treeCount]Chains
}

// Render returns the rules for a catalog of valid services on a host. The
// result does not depend on previous, which may be nil: that only saves working
// out again what has not changed.
func Render(family services.Family, catalog *services.Catalog, failing services.Failing, host Host, previous *Plan) *Plan {
	p := &Plan{model: plan.New(family, catalog, failing, plan.Host(host)).Index()}
	h := (*Host)(p.model.Host)
	var changed [treeCount]bool
	if previous == nil || previous.model.Family != family || previous.model.Host.RandomFully != h.RandomFully ||
		!slices.Equal(previous.model.Host.SeparateLANs, h.SeparateLANs) || previous.model.Host.MarkBit != h.MarkBit {
		previous = &Plan{}
		for s := range p.model.Services() {
			p.parts = append(p.parts, renderService(family, h, s))
		}
	} else {
		changed = p.update(previous.parts, p.model.Since(previous.model.Plan))
	}

	var used protocolSet
	chainCount := 0
	for _, part := range p.parts {
		chainCount += len(part.chains)
		for _, l := range part.leaves[addressTree] {
			used[l.Protocol] = true
		}
	}
	p.Rules = RuleSet{Filter: filterFrame(family, h, used), NAT: make(Chains, chainCount+chainCount/8)}
	maps.Copy(p.Rules[NAT], natFrame(family, h, used))
	for kind, t := range trees {
		if p.trees[kind] = previous.trees[kind]; changed[kind] || p.trees[kind] == nil {
			p.trees[kind] = tree(t.root, t.prefix, t.matcher, p.leaves(treeKind(kind)))
		}
		for _, table := range t.tables {
			maps.Copy(p.Rules[table], p.trees[kind])
		}
	}
	for _, part := range p.parts {
		for _, c := range part.chains {
			p.Rules[NAT][c.name] = c.rules
		}
	}
	return p
}

// update renders the changed services into the old parts, and says which trees'
// leaves then differ.
func (p *Plan) update(old []*part, delta plan.Delta) (changed [treeCount]bool) {
	p.parts = make([]*part, 0, p.model.Catalog.Size().Proxied[p.model.Family])
	for _, change := range delta.Services {
		at, existed := slices.BinarySearchFunc(old, change.Name, func(p *part, name services.Name) int { return p.name.Compare(name) })
		p.parts, old = append(p.parts, old[:at]...), old[at:]
		before, after := &part{}, &part{}
		if existed {
			before, old = old[0], old[1:]
		}
		if change.After != nil {
			after = renderService(p.model.Family, (*Host)(p.model.Host), change.After)
			p.parts = append(p.parts, after)
		}
		for kind := range changed {
			changed[kind] = changed[kind] || !slices.Equal(before.leaves[kind], after.leaves[kind])
		}
	}
	p.parts = append(p.parts, old...)
	return changed
}

// MovesFlows reports whether going from previous to p can leave a connection at
// the wrong place. With no previous plan, anything may have changed.
func (p *Plan) MovesFlows(previous *Plan) bool {
	return previous == nil || p.model.Since(previous.model.Plan).MovesConnections()
}

// Stale reports whether conntrack sends a UDP or SCTP connection, or an unanswered
// TCP handshake, somewhere that the plan does not. previous is the plan of the
// last clean-up, or nil.
func (p *Plan) Stale(previous *Plan, f services.Flow) bool {
	if previous == nil {
		marked, _ := p.model.Since(nil).Suspects()
		return p.model.Stale(f, marked)
	}
	return p.model.Stale(f, previous.model.Covers)
}

func (p *Plan) leaves(kind treeKind) []leaf {
	var all []leaf
	for _, part := range p.parts {
		all = append(all, part.leaves[kind]...)
	}
	return all
}
