package tracer

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

// askedExactly is how many look-ups are made before one address stands for all that are routed alike.
const askedExactly = 1000

// routingEdges returns, in order, each address at which the range of a route or routing rule
// begins or has ended. All addresses from one edge to the next are routed alike.
func (h *Host) routingEdges() (edges []netip.Addr) {
	edges, _, _ = routingRuleEdges()
	for _, r := range h.ReadTable(unix.RT_TABLE_UNSPEC) {
		edges = append(edges, r.Range.Masked().Addr(), lastIn(r.Range).Next())
	}
	edges = append(edges, netip.IPv6Unspecified())
	slices.SortFunc(edges, netip.Addr.Compare)
	return slices.Compact(edges)
}

// standIn returns the first address asked about that is routed like this one. That
// spares the kernel a look-up for each of a large catalog's addresses.
func (h *Host) standIn(addr netip.Addr) netip.Addr {
	if len(h.hops) < askedExactly || !addr.IsGlobalUnicast() {
		return addr
	}
	if h.edges == nil {
		h.edges, h.standIns = h.routingEdges(), map[int]netip.Addr{}
	}
	span, isEdge := slices.BinarySearchFunc(h.edges, addr, netip.Addr.Compare)
	if isEdge {
		return addr
	}
	if _, known := h.standIns[span]; !known {
		h.standIns[span] = addr
	}
	return h.standIns[span]
}
