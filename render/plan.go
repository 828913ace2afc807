package render

import (
	"maps"
	"reflect"
	"slices"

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

	family    services.Family
	host      *Host
	parts     []*part // in the catalog's order
	trees     [treeCount]Chains
	frontends []frontend // sorted
	used      protocolSet
}

// Render returns the rules for a catalog of valid services on a host. The
// result does not depend on previous, which may be nil: that only saves working
// out again what has not changed.
func Render(family services.Family, catalog *services.Catalog, failing services.Failing, host Host, previous *Plan) *Plan {
	p := &Plan{family: family, host: host.in(family)}
	if previous == nil || previous.family != family || !reflect.DeepEqual(previous.host, p.host) {
		previous = &Plan{}
	}
	changed := p.renderServices(catalog, failing, previous.parts)

	chainCount := 0
	for _, part := range p.parts {
		chainCount += len(part.chains)
		for _, l := range part.leaves[addressTree] {
			p.used[l.protocol] = true
		}
		p.frontends = append(p.frontends, part.frontends...)
	}
	slices.SortFunc(p.frontends, func(a, b frontend) int { return a.compare(b.spot) })

	p.Rules = RuleSet{Filter: filterFrame(family, p.host, p.used), NAT: make(Chains, chainCount+chainCount/8)}
	maps.Copy(p.Rules[NAT], natFrame(family, p.host, p.used))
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

// renderServices fills in the parts, and says which trees' leaves differ from
// those of the old parts.
func (p *Plan) renderServices(catalog *services.Catalog, failing services.Failing, old []*part) (changed [treeCount]bool) {
	none := &part{}
	note := func(before, after *part) {
		for kind := range changed {
			changed[kind] = changed[kind] || !slices.Equal(before.leaves[kind], after.leaves[kind])
		}
	}
	p.parts = make([]*part, 0, len(catalog.Services()))
	for _, s := range catalog.Services() {
		if _, served := s.ClusterIP(p.family); !served {
			continue
		}
		for len(old) > 0 && old[0].service != s && old[0].service.Name.Compare(s.Name) < 0 {
			note(old[0], none)
			old = old[1:]
		}
		before := none
		if len(old) > 0 && old[0].service.Name == s.Name {
			before, old = old[0], old[1:]
		}
		after := before
		if before.service != s || !maps.Equal(before.failing, failing[s.Name]) {
			after = renderService(p.family, p.host, s, failing[s.Name])
			after.addMatchLeaves(p.host)
			note(before, after)
		}
		p.parts = append(p.parts, after)
	}
	for _, gone := range old {
		note(gone, none)
	}
	return changed
}

func (p *Plan) leaves(kind treeKind) []leaf {
	var all []leaf
	for _, part := range p.parts {
		all = append(all, part.leaves[kind]...)
	}
	return all
}
