package route

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"stillproxy/internal/conditions"
	"stillproxy/services"
)

// Protocol marks our routes, so that a later run knows them. It never changes.
const Protocol = 115

// ownRoute sends a service range to a link. No packet ever leaves by it, as each
// is translated or refused first: it only makes the kernel pick a source
// address, and not answer "network unreachable".
func ownRoute(serviceRange netip.Prefix, link *Link) Route {
	return Route{Range: serviceRange, Link: link, Device: link.Name}
}

func (r Route) netlink() *netlink.Route {
	route := &netlink.Route{
		Dst:       &net.IPNet{IP: r.Range.Addr().AsSlice(), Mask: net.CIDRMask(r.Range.Bits(), r.Range.Addr().BitLen())},
		LinkIndex: r.Link.Index,
		Protocol:  Protocol,
	}
	if r.Range.Addr().Is4() {
		route.Scope = netlink.SCOPE_LINK
	}
	return route
}

// Present returns the routes of ours that the host has.
func (h *Host) Present() []Route {
	var present []Route
	for _, r := range h.routes {
		if r.ours && r.Link != nil {
			present = append(present, ownRoute(r.Range, r.Link))
		}
	}
	return present
}

// Routes returns the routes of ours that the host should have, and a warning
// for each range that gets none for a reason worth knowing.
func (h *Host) Routes() (routes []Route, warnings []conditions.Condition) {
	if h.wanted.Bridge == NoBridge {
		return nil, nil
	}
	if h.Bridge == nil && h.bridgeIsNamed() && len(h.wanted.ServiceRanges) > 0 {
		warnings = append(warnings, ServiceRoute.New("the bridge %s does not exist or has no address, so the LAN is used instead until it does: check the bridge setting", h.wanted.Bridge))
	}
	for _, serviceRange := range h.wanted.ServiceRanges {
		family := services.FamilyOf(serviceRange.Addr())
		same := slices.IndexFunc(h.routes, func(r Route) bool { return !r.ours && r.Range == serviceRange })
		covered := slices.ContainsFunc(h.routes, func(r Route) bool {
			return !r.ours && r.Link != nil && covers(r.Range, serviceRange)
		})
		switch link := h.linkFor(family); {
		case slices.ContainsFunc(h.Links, func(l *Link) bool { return l.reaches(serviceRange) }):
			// The host keeps its subnet, whose route serves as well.
		case same >= 0:
			warnings = append(warnings, ServiceRoute.New("someone else's route for %s%s is left as it is: remove it with \"ip route del %s\", or set bridge = \"none\"",
				serviceRange, h.routes[same].device(), serviceRange))
		case family == services.IPv6 && covered:
			// IPv6 has no reverse-path filter to get past.
		case link == nil:
			warnings = append(warnings, ServiceRoute.New("%s has no route yet, as no interface is up with an %s address", serviceRange, family))
		default:
			routes = append(routes, ownRoute(serviceRange, link))
		}
	}
	return routes, warnings
}

// reaches reports whether the link is up, in a subnet that holds all of r.
func (l *Link) reaches(r netip.Prefix) bool {
	return l.Up && slices.ContainsFunc(l.Addresses, func(subnet netip.Prefix) bool { return covers(subnet, r) })
}

func (r Route) device() string {
	if r.Link == nil {
		return ""
	}
	return " on " + r.Link.Name
}

// linkFor prefers the bridge, then the way to the default gateway, then a LAN.
func (h *Host) linkFor(family services.Family) *Link {
	if h.Bridge.serves(family) {
		return h.Bridge
	}
	for _, r := range h.routes {
		if r.IsDefault() && family.Has(r.Range.Addr()) && r.Link.serves(family) {
			return r.Link
		}
	}
	var lone *Link
	for _, link := range h.Links {
		if !link.serves(family) || link.Name == ipvsLink {
			continue
		}
		if !link.Has(unix.IFF_LOOPBACK) && !family.Ranges(link.Addresses)[0].IsSingleIP() {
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
