package render

import (
	"cmp"
	"math/bits"
	"net/netip"
	"slices"
	"sort"

	"stillproxy/internal/plan"
)

// fanOut trades rules walked for chains kept. With 16, a million leaves are five
// chains deep, well inside the 16 nested chains that nftables allows.
const fanOut = 16

type socket = plan.Socket

func destination(s socket) string {
	return to(only(s.Address)) + portMatch(s.Protocol, s.First, s.Last)
}

func dialled(s socket) string {
	return protocolMatch(s.Protocol) + "-m conntrack " + originalDestination(only(s.Address)) + "--ctorigdstport " + portRange(s.First, s.Last) + " "
}

// matcher spells the matches of a tree.
type matcher struct {
	addresses func(netip.Prefix) string
	ports     func(socket) string
}

var (
	byDestination = matcher{to, destination}
	byDialled     = matcher{dialledRange, dialled}
)

// leaf is the rules for one socket. The leaves of one tree never overlap, and
// either all or none of them have an address.
type leaf struct {
	socket
	rules string
}

// tree returns chains, starting at root, that find a leaf in a number of rules
// that grows with the logarithm of their count. It branches on the bits of the
// leaves, not on their positions, so a new leaf changes few chains.
func tree(root, prefix string, m matcher, leaves []leaf) Chains {
	slices.SortFunc(leaves, func(a, b leaf) int { return cmp.Or(a.Compare(b.socket), cmp.Compare(a.rules, b.rules)) })
	t := treeBuilder{m, prefix, Chains{}}
	t.node(root, slices.CompactFunc(leaves, func(a, b leaf) bool { return a.Compare(b.socket) == 0 }))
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
	low, high := leaves[0].socket, leaves[len(leaves)-1].socket
	if match, exact := t.span(low, high); exact && len(leaves) <= size {
		name := t.prefix + suffix(match)
		r.add(match, "-g ", name)
		t.node(name, leaves)
		return
	}
	upper := upperHalf(low, high)
	middle := sort.Search(len(leaves), func(i int) bool { return upper(leaves[i].socket) })
	t.branches(r, leaves[:middle], size)
	t.branches(r, leaves[middle:], size)
}

// span returns a match for all from low to high, unless no single rule can
// match that and nothing of a neighbouring branch.
func (m matcher) span(low, high socket) (match string, exact bool) {
	if low.Address != high.Address {
		return m.addresses(netip.PrefixFrom(low.Address, sharedBits(low.Address, high.Address)).Masked()), true
	}
	low.Last = high.Last
	return m.ports(low), low.Protocol == high.Protocol
}

// upperHalf returns a test for the first bit in which high differs from low.
func upperHalf(low, high socket) func(socket) bool {
	switch {
	case low.Address != high.Address:
		shared := sharedBits(low.Address, high.Address)
		return func(s socket) bool { return sharedBits(low.Address, s.Address) == shared }
	case low.Protocol != high.Protocol:
		return func(s socket) bool { return s.Protocol != low.Protocol }
	}
	bit := uint16(1) << (bits.Len16(low.First^high.First) - 1)
	return func(s socket) bool { return s.First&bit != 0 }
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
