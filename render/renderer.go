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
	sourceAddressTree
	sourcePortTree
	// The trees of openings stand in the order of plan.OpeningKind.
	matchAddressTree
	matchPortTree
	openPortTree
	openOwnTree
	// These two are shared like the others, but are not made of the services' leaves.
	strayTree
	sharedChains
	treeCount
)

var trees = [treeCount]struct {
	tables       []Table
	root, prefix string
	matcher      matcher
}{
	addressTree:       {[]Table{NAT}, chainAddresses, prefixAddressTree, byDestination},
	nodePortTree:      {[]Table{NAT}, chainNodePorts, prefixNodePortTree, byDestination},
	hairpinTree:       {[]Table{NAT}, chainHairpin, prefixHairpinTree, byDestination},
	sourceAddressTree: {[]Table{NAT}, chainSources, prefixSourceAddressTree, byDialled},
	sourcePortTree:    {[]Table{NAT}, chainSourcePorts, prefixSourcePortTree, byDialled},
	matchAddressTree:  {[]Table{Filter, NAT}, chainMatchAddresses, prefixMatchAddressTree, byDialled},
	matchPortTree:     {[]Table{Filter, NAT}, chainMatchPorts, prefixMatchPortTree, byDialled},
	openPortTree:      {[]Table{Filter}, chainOpenPorts, prefixOpenPortTree, byDestination},
	openOwnTree:       {[]Table{Filter}, chainOpenOwn, prefixOpenOwnTree, byDestination},
	strayTree:         {tables: []Table{Filter}},
	sharedChains:      {tables: []Table{NAT}},
}

// treeSet says which trees are meant.
type treeSet [treeCount]bool

var allTrees = treeSet(slices.Repeat([]bool{true}, int(treeCount)))

// Options say which rules to spell, and for which programs.
type Options struct {
	// OpeningsOnly leaves out all but what lets service traffic through the host's
	// firewall. That is all that nftables mode needs of iptables.
	OpeningsOnly bool
}

// Renderer holds the rules of one plan, and follows its changes. It keeps each
// service's text, so a change costs little more than its own rules.
type Renderer struct {
	host  host
	parts map[services.Name]part
	frame RuleSet
	trees [treeCount]Chains
}

// New renders a whole plan.
func New(p *plan.Plan, options Options) *Renderer {
	r := &Renderer{host: host{Host: p.Host, Options: options, family: p.Family}, parts: map[services.Name]part{}}
	for s := range p.Services() {
		r.renderService(s)
	}
	r.renderShared(p, allTrees)
	return r
}

// Rules returns all chains, in new maps.
func (r *Renderer) Rules() RuleSet {
	rules := RuleSet{Filter: {}, NAT: make(Chains, 2*len(r.parts))}
	r.addShared(rules, allTrees)
	for _, part := range r.parts {
		part.addTo(rules)
	}
	return rules
}

// Apply follows a delta that starts at the renderer's plan. The result holds
// every chain that differs, and may hold a few that do not.
func (r *Renderer) Apply(delta plan.Delta) Change {
	r.host.Host = delta.To.Host
	c := Change{RuleSet{{}, {}}, RuleSet{{}, {}}}
	changed := treeSet{strayTree: delta.StraysChanged()}
	for _, service := range delta.Services {
		before := r.parts[service.Name]
		delete(r.parts, service.Name)
		r.renderService(service.After)
		after := r.parts[service.Name]
		before.addTo(c.Before)
		after.addTo(c.After)
		changed[sharedChains] = changed[sharedChains] || !slices.Equal(before.shared, after.shared)
		for kind := range strayTree {
			changed[kind] = changed[kind] || !slices.Equal(before.leaves[kind], after.leaves[kind])
		}
	}
	r.addShared(c.Before, changed)
	r.renderShared(delta.To, changed)
	r.addShared(c.After, changed)
	return c
}

// renderShared renders the frame and the given trees again.
func (r *Renderer) renderShared(p *plan.Plan, which treeSet) {
	for kind, t := range trees[:strayTree] {
		if !which[kind] {
			continue
		}
		var leaves []leaf
		for _, part := range r.parts {
			leaves = append(leaves, part.leaves[kind]...)
		}
		if treeKind(kind) == addressTree {
			clear(r.host.protocols[:])
			for _, l := range leaves {
				r.host.protocols[l.Protocol] = true
			}
		}
		r.trees[kind] = tree(t.root, t.prefix, t.matcher, leaves)
	}
	r.frame = RuleSet{Filter: r.host.acceptChains()}
	if r.host.OpeningsOnly {
		return
	}
	if which[strayTree] {
		r.trees[strayTree] = strayChains(p)
	}
	if which[sharedChains] {
		r.trees[sharedChains] = Chains{}
		for _, part := range r.parts {
			for _, c := range part.shared {
				r.trees[sharedChains][c.name] = c.rules
			}
		}
	}
	r.host.addGuards(r.frame[Filter], r.trees[strayTree] != nil)
	r.frame[NAT] = r.host.natFrame()
}

// addShared adds the frame and the given trees to rules.
func (r *Renderer) addShared(rules RuleSet, which treeSet) {
	for table, chains := range r.frame {
		maps.Copy(rules[table], chains)
	}
	for kind, t := range trees {
		for _, table := range t.tables {
			if which[kind] && r.frame[table] != nil {
				maps.Copy(rules[table], r.trees[kind])
			}
		}
	}
}
