package route

import (
	"net/netip"
	"slices"

	"stillproxy/internal/conditions"
	"stillproxy/internal/netfilter"
)

// Overlap is a network of the host that lies in a service range, or around it.
// The host keeps it: services at addresses there are served, but the other
// addresses are not refused.
type Overlap struct {
	ServiceRange netip.Prefix
	Network      netip.Prefix
	Link         string
	// Routed means that the link only has a route to the network.
	Routed bool
}

// Condition is a problem for a subnet, and a warning for a route.
func (o Overlap) Condition() conditions.Condition {
	code := RangeOverlap
	if o.Routed {
		code = routeOverlap
	}
	return code.New("service range %s overlaps %s on %s: the host keeps that network, but a service takes its address "+
		"and ports from any machine there; move the network, or change service_cidr", o.ServiceRange, o.Network, o.Link)
}

// Overlaps lists them. An address that the host holds singly is none, as the
// rules leave every local address to the host.
func (h *Host) Overlaps() []Overlap {
	var found []Overlap
	for _, serviceRange := range h.wanted.ServiceRanges {
		add := func(network netip.Prefix, link *Link, routed bool) {
			if serviceRange.Overlaps(network) && !slices.ContainsFunc(found, func(o Overlap) bool { return o.ServiceRange == serviceRange && covers(o.Network, network) }) {
				found = append(found, Overlap{serviceRange, network.Masked(), link.Name, routed})
			}
		}
		for _, link := range h.Links {
			for _, address := range link.Addresses {
				if !address.IsSingleIP() && link.Name != ipvsLink {
					add(address, link, false)
				}
			}
		}
		for _, r := range h.routes {
			switch {
			case r.ours || r.Link == nil || r.Device == ipvsLink:
			case r.IsDefault() && r.Via.IsValid():
				add(netip.PrefixFrom(r.Via, r.Via.BitLen()), r.Link, false)
			case r.Range.IsSingleIP() && (r.Via.IsValid() || h.Holder(r.Range.Addr()) != nil):
				// Routers announce single service addresses this way.
			case r.Range.Bits() > serviceRange.Bits():
				add(r.Range, r.Link, true)
			}
		}
	}
	return found
}

// FreeRanges returns what the overlaps leave of the service ranges.
func (h *Host) FreeRanges() []netip.Prefix {
	var free []netip.Prefix
	overlaps := h.Overlaps()
	var split func(r netip.Prefix)
	split = func(r netip.Prefix) {
		switch {
		case !slices.ContainsFunc(overlaps, func(o Overlap) bool { return o.Network.Overlaps(r) }):
			free = append(free, r)
		case !slices.ContainsFunc(overlaps, func(o Overlap) bool { return covers(o.Network, r) }):
			upper := r.Addr().AsSlice()
			upper[r.Bits()/8] |= 0x80 >> (r.Bits() % 8)
			split(netip.PrefixFrom(r.Addr(), r.Bits()+1))
			split(netip.PrefixFrom(netfilter.Addr(upper), r.Bits()+1))
		}
	}
	for _, r := range h.wanted.ServiceRanges {
		split(r)
	}
	return free
}

func covers(outer, inner netip.Prefix) bool {
	return outer.Bits() <= inner.Bits() && outer.Contains(inner.Addr())
}
