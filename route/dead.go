package route

import (
	"net/netip"
	"slices"

	"stillproxy/services"
)

var tunnelKinds = []string{"vxlan", "geneve", "wireguard", "ipip", "gre", "gretap", "tuntap"}

// IsTunnel reports whether the link may be an overlay. A tap with no address is a virtual machine's.
func (l *Link) IsTunnel() bool { return slices.Contains(tunnelKinds, l.Kind) && len(l.Addresses) > 0 }

// DeadLink is a link that should lead to some addresses, and does not: it is
// down, or it is an overlay that has lost its routes, as after "ip link set up".
type DeadLink struct {
	Link *Link
	// Behind is the link's subnets, or for an overlay the pod ranges in which it has an address.
	Behind []netip.Prefix
}

// DeadLinks returns the host's dead links. Another route may still lead to what is behind one: see Loses.
func (h *Host) DeadLinks(podRanges []netip.Prefix) (dead []DeadLink) {
	// The default gateway may well reach a link's subnet, but not the pods of an overlay.
	gatewayTakes := func(subnet netip.Prefix) bool {
		return slices.ContainsFunc(h.routes, func(r kernelRoute) bool { return r.unicast && r.to.Bits() == 0 && r.to.Overlaps(subnet) })
	}
	for _, l := range h.Links {
		pods := slices.DeleteFunc(slices.Clone(podRanges), func(r netip.Prefix) bool {
			return !l.IsTunnel() || l.routed[services.FamilyOf(r.Addr())] || !slices.ContainsFunc(l.Addresses, r.Overlaps)
		})
		if len(pods) > 0 {
			dead = append(dead, DeadLink{l, pods})
		} else if !l.Up {
			if subnets := slices.DeleteFunc(slices.Clone(l.Addresses), gatewayTakes); len(subnets) > 0 {
				dead = append(dead, DeadLink{l, subnets})
			}
		}
	}
	return dead
}

// Loses reports whether packets for an address are lost for want of the link.
func (d DeadLink) Loses(addr netip.Addr, hop Hop) bool {
	return services.InRanges(d.Behind, addr) && (hop.Link == nil || hop.ByDefault)
}

func (d DeadLink) String() string {
	switch {
	case !d.Link.IsTunnel():
		return "the link " + d.Link.Name + " is down"
	case !d.Link.Up:
		return "the overlay " + d.Link.Name + " is down"
	}
	return "the overlay " + d.Link.Name + " has no routes"
}
