package route

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
	"stillproxy/services"
)

// Protocol marks our routes, so that a later run knows them. It never changes.
const Protocol = 115

// Route sends a service range to a device. No packet ever leaves by it, as each
// is translated or refused first: it only makes the kernel pick a source
// address, and not answer "network unreachable".
type Route struct {
	Range  netip.Prefix
	Device string

	index int
}

func (r Route) String() string { return fmt.Sprintf("%s dev %s", r.Range, r.Device) }

func (r Route) netlink() *netlink.Route {
	route := &netlink.Route{
		Dst:       &net.IPNet{IP: r.Range.Addr().AsSlice(), Mask: net.CIDRMask(r.Range.Bits(), r.Range.Addr().BitLen())},
		LinkIndex: r.index,
		Protocol:  Protocol,
	}
	if r.Range.Addr().Is4() {
		route.Scope = netlink.SCOPE_LINK
	}
	return route
}

// kernelRoute is a route of the main table.
type kernelRoute struct {
	to      netip.Prefix
	via     netip.Addr
	link    *Link // nil for a black hole
	ours    bool
	unicast bool
}

func (r kernelRoute) leadsToGuests() bool {
	return r.link != nil && !r.via.IsValid() && r.to.Bits() > 0 && (r.link.isGuest() || r.link.Kind == "bridge")
}

// readRoutes keeps only what can matter, as a BGP host may have a million.
func (h *Host) readRoutes() error {
	return netlink.RouteListFilteredIter(netlink.FAMILY_ALL, &netlink.Route{}, 0, func(found netlink.Route) bool {
		if len(found.MultiPath) > 0 {
			found.LinkIndex, found.Gw = found.MultiPath[0].LinkIndex, found.MultiPath[0].Gw
		}
		r := kernelRoute{
			to: netfilter.Prefix(found.Dst), via: netfilter.Addr(found.Gw), link: h.Link(found.LinkIndex),
			ours: found.Protocol == Protocol, unicast: found.Type == unix.RTN_UNICAST,
		}
		if r.link != nil && r.unicast && !r.ours && (r.via.IsValid() || !r.to.IsSingleIP() && r.to.Addr().IsGlobalUnicast()) {
			r.link.routed[services.FamilyOf(r.to.Addr())] = true
		}
		if r.to.IsValid() && (r.ours || r.to.Bits() == 0 || r.leadsToGuests() || slices.ContainsFunc(h.wanted.ServiceRanges, r.to.Overlaps)) {
			h.routes = append(h.routes, r)
		}
		return true
	})
}

// Present returns the routes of ours that the host has.
func (h *Host) Present() []Route {
	var present []Route
	for _, r := range h.routes {
		if r.ours && r.link != nil {
			present = append(present, Route{r.to, r.link.Name, r.link.Index})
		}
	}
	return present
}

// Routes returns the routes of ours that the host should have, and a warning
// for each range that gets none for a reason worth knowing.
func (h *Host) Routes() (routes []Route, warnings []string) {
	if h.wanted.Bridge == NoBridge {
		return nil, nil
	}
	if h.Bridge == nil && h.wanted.Bridge != AutoBridge && len(h.wanted.ServiceRanges) > 0 {
		warnings = append(warnings, fmt.Sprintf("the bridge %s does not exist or has no address, so the LAN is used instead until it does: check the bridge setting", h.wanted.Bridge))
	}
	for _, serviceRange := range h.wanted.ServiceRanges {
		family := services.FamilyOf(serviceRange.Addr())
		same := slices.IndexFunc(h.routes, func(r kernelRoute) bool { return !r.ours && r.to == serviceRange })
		covered := slices.ContainsFunc(h.routes, func(r kernelRoute) bool {
			return !r.ours && r.unicast && covers(r.to, serviceRange)
		})
		switch link := h.linkFor(family); {
		case slices.ContainsFunc(h.Links, func(l *Link) bool { return l.reaches(serviceRange) }):
			// The host keeps its subnet, whose route serves as well.
		case same >= 0:
			warnings = append(warnings, fmt.Sprintf("someone else's route for %s%s is left as it is: remove it with \"ip route del %s\", or set bridge = \"none\"",
				serviceRange, h.routes[same].device(), serviceRange))
		case family == services.IPv6 && covered:
			// IPv6 has no reverse-path filter to get past.
		case link == nil:
			warnings = append(warnings, fmt.Sprintf("%s has no route yet, as no interface is up with an %s address", serviceRange, family))
		default:
			routes = append(routes, Route{serviceRange, link.Name, link.Index})
		}
	}
	return routes, warnings
}

// reaches reports whether the link is up, in a subnet that holds all of r.
func (l *Link) reaches(r netip.Prefix) bool {
	return l.Up && slices.ContainsFunc(l.Addresses, func(subnet netip.Prefix) bool { return covers(subnet, r) })
}

func (r kernelRoute) device() string {
	if r.link == nil {
		return ""
	}
	return " on " + r.link.Name
}

// linkFor prefers the bridge, then the way to the default gateway, then a LAN.
func (h *Host) linkFor(family services.Family) *Link {
	if h.Bridge.has(family) {
		return h.Bridge
	}
	for _, r := range h.routes {
		if r.unicast && r.to.Bits() == 0 && family.Has(r.to.Addr()) && r.link.has(family) {
			return r.link
		}
	}
	var lone *Link
	for _, link := range h.Links {
		if !link.has(family) || link.Name == ipvsLink {
			continue
		}
		if !link.loopback && !family.Ranges(link.Addresses)[0].IsSingleIP() {
			return link
		}
		lone = link
	}
	return lone
}

// setRoutes adds before it deletes, and moves a route in one step.
func (h *Host) setRoutes(want []Route, families []services.Family, out *Outcome) error {
	present := h.Present()
	var errs []error
	for _, r := range want {
		if slices.Contains(present, r) || !slices.Contains(families, services.FamilyOf(r.Range.Addr())) {
			continue
		}
		write := netlink.RouteAdd
		if slices.ContainsFunc(present, func(p Route) bool { return p.Range == r.Range }) {
			write = netlink.RouteReplace
		}
		if err := write(r.netlink()); err != nil {
			errs = append(errs, fmt.Errorf("adding the route %s: %w", r, err))
			continue
		}
		out.Added = append(out.Added, r)
	}
	for _, r := range present {
		if slices.ContainsFunc(want, func(w Route) bool { return w.Range == r.Range }) {
			continue
		}
		if err := netlink.RouteDel(r.netlink()); err != nil && !errors.Is(err, unix.ESRCH) && !errors.Is(err, unix.ENODEV) {
			errs = append(errs, fmt.Errorf("removing the route %s: %w", r, err))
			continue
		}
		out.Removed = append(out.Removed, r)
	}
	return errors.Join(errs...)
}
