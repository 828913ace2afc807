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
		if !slices.Contains(lans, l.Name) {
			return false
		}
		here := func(addr netip.Addr) bool { return family.Has(addr) && services.InRanges(l.Addresses, addr) }
		grouped := map[netip.Addr]bool{} // with a floating address of this link
		for _, group := range in.Settings.Announce.Together {
			if slices.ContainsFunc(group, func(addr netip.Addr) bool { return here(addr) && services.InSorted(in.Floating, addr) }) {
				for _, addr := range group {
					grouped[addr] = true
				}
			}
		}
		if len(grouped) == 0 {
			return false
		}
		dialled := false
		for _, s := range in.Catalog.Services() {
			for _, addr := range slices.Concat(s.ExternalIPs, s.LoadBalancerIPs) {
				dialled = dialled || here(addr)
				if !here(addr) && grouped[addr] && slices.ContainsFunc(s.Endpoints, func(e services.Endpoint) bool { return here(e.Address) }) {
					return true
				}
			}
		}
		return !dialled
	}).Names()
}
