package render

import (
	"cmp"
	"math/bits"
	"net/netip"
	"slices"
	"sort"

	"stillproxy/services"
)

// fanOut trades rules walked for chains kept. With 16, a million leaves are five
// chains deep, well inside the 16 nested chains that nftables allows.
const fanOut = 16

// spot is an address, protocol and run of ports. A node port has no address.
type spot struct {
	address     netip.Addr
	protocol    services.Protocol
	first, last uint16
}

func (s spot) compare(other spot) int {
	if c := s.address.Compare(other.address); c != 0 {
		return c
	}
	return cmp.Or(cmp.Compare(s.protocol, other.protocol), cmp.Compare(s.first, other.first))
}

func (s spot) match() string { return to(only(s.address)) + portMatch(s.protocol, s.first, s.last) }

func (s spot) dialled() string {
	return protocolMatch(s.protocol) + "-m conntrack " + originalDestination(only(s.address)) + "--ctorigdstport " + portRange(s.first, s.last) + " "
}

// matcher spells the matches of a tree.
type matcher struct {
	addresses func(netip.Prefix) string
	ports     func(spot) string
}

var (
	byDestination = matcher{to, spot.match}
	byDialled     = matcher{dialledRange, spot.dialled}
)

// leaf is the rules for one spot. The leaves of one tree never overlap, and
// either all or none of them have an address.
type leaf struct {
	spot
	rules string
}

// tree returns chains, starting at root, that find a leaf in a number of rules
// that grows with the logarithm of their count. It branches on the bits of the
// leaves, not on their positions, so a new leaf changes few chains.
func tree(root, prefix string, m matcher, leaves []leaf) Chains {
	slices.SortFunc(leaves, func(a, b leaf) int { return cmp.Or(a.compare(b.spot), cmp.Compare(a.rules, b.rules)) })
	t := treeBuilder{m, prefix, Chains{}}
	t.node(root, slices.CompactFunc(leaves, func(a, b leaf) bool { return a.compare(b.spot) == 0 }))
	return t.chains
}

type treeBuilder struct {
	matcher
	prefix string
	chains Chains
}

func (t treeBuilder) node(name string, leaves []leaf) {
	branchSize := 1
	for branchSize*fanOut < len(leaves) {
		branchSize *= fanOut
	}
	var r rules
	t.branches(&r, leaves, branchSize)
	t.chains[name] = r.text()
}

// branches halves the leaves until each part has at most size, and adds a rule
// for each part.
func (t treeBuilder) branches(r *rules, leaves []leaf, size int) {
	if len(leaves) <= 1 {
		for _, l := range leaves {
			r.WriteString(l.rules)
		}
		return
	}
	low, high := leaves[0].spot, leaves[len(leaves)-1].spot
	if match, exact := t.span(low, high); exact && len(leaves) <= size {
		name := t.prefix + suffix(match)
		r.add(match, "-g ", name)
		t.node(name, leaves)
		return
	}
	upper := upperHalf(low, high)
	middle := sort.Search(len(leaves), func(i int) bool { return upper(leaves[i].spot) })
	t.branches(r, leaves[:middle], size)
	t.branches(r, leaves[middle:], size)
}

// span returns a match for all from low to high, unless no single rule can
// match that and nothing of a neighbouring branch.
func (m matcher) span(low, high spot) (match string, exact bool) {
	if low.address != high.address {
		return m.addresses(netip.PrefixFrom(low.address, sharedBits(low.address, high.address)).Masked()), true
	}
	low.last = high.last
	return m.ports(low), low.protocol == high.protocol
}

// upperHalf returns a test for the first bit in which high differs from low.
func upperHalf(low, high spot) func(spot) bool {
	switch {
	case low.address != high.address:
		shared := sharedBits(low.address, high.address)
		return func(s spot) bool { return sharedBits(low.address, s.address) == shared }
	case low.protocol != high.protocol:
		return func(s spot) bool { return s.protocol != low.protocol }
	}
	bit := uint16(1) << (bits.Len16(low.first^high.first) - 1)
	return func(s spot) bool { return s.first&bit != 0 }
}

func sharedBits(a, b netip.Addr) int {
	x, y := a.As16(), b.As16()
	for i := range x {
		if x[i] != y[i] {
			return 8*i + bits.LeadingZeros8(x[i]^y[i]) - (128 - a.BitLen())
		}
	}
	return a.BitLen()
}
