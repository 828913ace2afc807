package route

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"stillproxy/internal/netfilter"
)

// Gateways returns the gateway and the source address of each default route,
// with words for what each is. Reading them needs no privilege.
func Gateways() (map[netip.Addr]string, error) {
	var defaults []netlink.Route
	var err error
	for range 10 {
		defaults = nil
		err = netlink.RouteListFilteredIter(netlink.FAMILY_ALL, &netlink.Route{}, 0, func(r netlink.Route) bool {
			if netfilter.Prefix(r.Dst).Bits() == 0 {
				defaults = append(defaults, r)
			}
			return true
		})
		if !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	found := map[netip.Addr]string{}
	for _, r := range defaults {
		for _, hop := range append(r.MultiPath, &netlink.NexthopInfo{LinkIndex: r.LinkIndex, Gw: r.Gw}) {
			gateway, source := netfilter.Addr(hop.Gw), netfilter.Addr(r.Src)
			if !source.IsValid() && hop.LinkIndex != 0 {
				source = sourceVia(hop.LinkIndex, gateway, netfilter.Prefix(r.Dst).Addr().Is4())
			}
			var on string
			if link, err := LinkByIndex(hop.LinkIndex); err == nil {
				on = " on " + link.Attrs().Name
			}
			found[source], found[gateway] = "the default route's source address"+on, "the default route's gateway"+on
		}
	}
	delete(found, netip.Addr{})
	if err != nil {
		return found, fmt.Errorf("reading the default routes: %w", err)
	}
	return found, nil
}

// sourceVia asks the kernel which address it would send from. No packet is sent.
func sourceVia(link int, gateway netip.Addr, ipv4 bool) netip.Addr {
	// Without a routable gateway, an address for documentation stands for the outside.
	to := gateway
	if !to.IsGlobalUnicast() {
		if to = netip.MustParseAddr("2001:db8::1"); ipv4 {
			to = netip.MustParseAddr("203.0.113.1")
		}
	}
	routes, _ := netlink.RouteGetWithOptions(to.AsSlice(), &netlink.RouteGetOptions{OifIndex: link})
	if len(routes) == 0 {
		return netip.Addr{}
	}
	return netfilter.Addr(routes[0].Src)
}
