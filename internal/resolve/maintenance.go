package resolve

import (
	"net/netip"
	"slices"
	"strings"

	"stillproxy/internal/config"
	"stillproxy/services"
)

// Target is a machine, with what is known of its addresses.
type Target struct {
	config.Machine
	// ranges are where a node's endpoints are, for those that name no node.
	ranges []netip.Prefix
	// recorded means that the sources have a node of that name or address.
	recorded bool
	// Seen holds the addresses that a name's endpoints have had while it was in
	// maintenance. It is only appended to.
	Seen []netip.Addr
	// SeenAsNode means that one of those endpoints had the name as its node.
	SeenAsNode bool
}

// TargetOf looks a machine up among the cluster's nodes and this one.
func TargetOf(m config.Machine, cluster services.Cluster, here *services.Locality) Target {
	t := Target{Machine: m}
	if m.Name == "" {
		t.ranges = []netip.Prefix{m.Range}
		t.recorded = slices.ContainsFunc(cluster.Nodes, func(n services.Node) bool {
			return m.Range.Contains(n.Address) || m.Range.Contains(n.SecondAddress)
		})
		return t
	}
	node := cluster.Node(m.Name)
	addresses := []netip.Addr{node.Address, node.SecondAddress}
	t.recorded = node.Name != ""
	if t.IsNode(here) {
		addresses, t.ranges = append(addresses, here.Addresses...), slices.Clone(here.BridgeSubnets)
	}
	for _, addr := range addresses {
		if addr.IsValid() {
			t.ranges = append(t.ranges, netip.PrefixFrom(addr, addr.BitLen()))
		}
	}
	return t
}

func (t Target) equal(other Target) bool {
	return t.Machine == other.Machine && slices.Equal(t.ranges, other.ranges)
}

// IsNode reports whether the target is that node, by name or by address.
func (t Target) IsNode(node *services.Locality) bool {
	return t.named(node.NodeName) || slices.ContainsFunc(node.Addresses, t.Range.Contains)
}

func (t Target) named(name string) bool {
	return t.Name != "" && name != "" && services.SameNode(t.Name, name)
}

// Has reports whether an endpoint is on the machine.
func (t Target) Has(e *services.Endpoint) bool {
	return t.named(e.Node) || t.named(e.Host) || (t.Name == "" || e.Node == "") && t.Covers(e.Address)
}

// Covers reports whether an address is known to be the machine's.
func (t Target) Covers(addr netip.Addr) bool { return services.InRanges(t.ranges, addr) }

// index narrows the entries of maintenance to the few that may mean a name or an address.
type index struct {
	byLabel map[string][]int
	byRange map[netip.Prefix][]int
	lengths []int // of those ranges
}

// firstLabel is what all names of one node have in common.
func firstLabel(name string) string {
	label, _, _ := strings.Cut(name, ".")
	return strings.ToLower(label)
}

func (x *index) addRange(entry int, r netip.Prefix) {
	x.byRange[r.Masked()] = append(x.byRange[r.Masked()], entry)
	if !slices.Contains(x.lengths, r.Bits()) {
		x.lengths = append(x.lengths, r.Bits())
	}
}

// candidates may name an entry twice.
func (x *index) candidates(name string, addr netip.Addr) []int {
	entries := slices.Clip(x.byLabel[firstLabel(name)])
	for _, bits := range x.lengths {
		if r, err := addr.Prefix(bits); err == nil {
			entries = append(entries, x.byRange[r]...)
		}
	}
	return entries
}

// targetsOf is TargetOf for many machines, and reads the cluster's nodes once.
func targetsOf(machines []config.Machine, cluster services.Cluster, here *services.Locality) (targets []Target, x index) {
	if len(machines) == 0 {
		return nil, x
	}
	x = index{byLabel: map[string][]int{}, byRange: map[netip.Prefix][]int{}}
	for i, m := range machines {
		if m.Name == "" {
			x.addRange(i, m.Range)
		} else {
			x.byLabel[firstLabel(m.Name)] = append(x.byLabel[firstLabel(m.Name)], i)
		}
	}
	nodes := make([][]services.Node, len(machines))
	for _, n := range cluster.Nodes {
		for _, i := range append(x.candidates(n.Name, n.Address), x.candidates("", n.SecondAddress)...) {
			nodes[i] = append(nodes[i], n)
		}
	}
	for i, m := range machines {
		targets = append(targets, TargetOf(m, services.Cluster{Nodes: nodes[i]}, here))
		if m.Name != "" {
			for _, r := range targets[i].ranges {
				x.addRange(i, r)
			}
		}
	}
	return targets, x
}

// Within reports whether an entry of maintenance covers the whole target.
func (t Target) Within(entry Target) bool {
	if t.Name != "" {
		return entry.named(t.Name)
	}
	return slices.ContainsFunc(entry.ranges, func(r netip.Prefix) bool { return r.Bits() <= t.Range.Bits() && r.Overlaps(t.Range) })
}
