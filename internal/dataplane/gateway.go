package dataplane

import (
	"net/netip"
	"slices"

	"stillproxy/route"
	"stillproxy/services"
)

// gatewayLinks names those of the separate LANs on which a floating address in "together" is the servers' gateway.
// The clients' LAN must not pass for one, so a link with a service's address counts
// only if it has endpoints that the group serves on another link.
func gatewayLinks(host *route.Host, lans []string, family services.Family, in Input) []string {
	return host.Where(func(l *route.Link) bool {
		here := func(addr netip.Addr) bool { return family.Has(addr) && services.InRanges(l.Addresses, addr) }
		return slices.Contains(lans, l.Name) && slices.ContainsFunc(in.Settings.Announce.Together, func(group []netip.Addr) bool {
			if !slices.ContainsFunc(group, func(addr netip.Addr) bool { return here(addr) && slices.Contains(in.Floating, addr) }) {
				return false
			}
			dialled := false
			for _, s := range in.Catalog.Services() {
				for _, addr := range slices.Concat(s.ExternalIPs, s.LoadBalancerIPs) {
					dialled = dialled || here(addr)
					if !here(addr) && slices.Contains(group, addr) &&
						slices.ContainsFunc(s.Endpoints, func(e services.Endpoint) bool { return here(e.Address) }) {
						return true
					}
				}
			}
			return !dialled
		})
	}).Names()
}
