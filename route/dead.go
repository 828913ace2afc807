package route

import (
	"errors"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"stillproxy/services"
)

// DeadLink is a link that should lead to some addresses, and does not: it is
// down, or it is an overlay that has lost its routes, as after "ip link set up".
type DeadLink struct {
	*Link
	// Behind is the link's subnets, or for an overlay the pod ranges in which it has an address.
	Behind []netip.Prefix
}

// DeadLinks returns the host's dead links. Another route may still lead to what is behind one: see Lost.
func (h *Host) DeadLinks() (dead []DeadLink) {
	// The default gateway may well reach a link's subnet, but not the pods of an overlay.
	gatewayTakes := func(subnet netip.Prefix) bool {
		return slices.ContainsFunc(h.routes, func(r Route) bool { return r.Link != nil && r.IsDefault() && r.Range.Overlaps(subnet) })
	}
	for _, l := range h.Links {
		var behind []netip.Prefix
		if l.Overlay {
			behind = slices.DeleteFunc(h.podRangesOn(l), func(r netip.Prefix) bool { return l.routed[services.FamilyOf(r.Addr())] })
		}
		if len(behind) == 0 && !l.Up {
			behind = slices.DeleteFunc(slices.Clone(l.Addresses), gatewayTakes)
		}
		if len(behind) > 0 {
			dead = append(dead, DeadLink{l, behind})
		}
	}
	return dead
}

// Lost reports whether a hop cannot reach what is behind a dead link.
func (h *Host) Lost(hop Hop) bool {
	// A look-up that could not be made, as for want of descriptors, is no evidence of an outage.
	errno, _ := errors.AsType[unix.Errno](hop.Err)
	return hop.Link == nil && !errno.Temporary() || h.ByDefault(hop)
}

func (d DeadLink) String() string {
	switch {
	case !d.Overlay:
		return "the link " + d.Name + " is down"
	case !d.Up:
		return "the overlay " + d.Name + " is down"
	}
	return "the overlay " + d.Name + " has no routes"
}
