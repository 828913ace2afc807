package announce

import (
	"net/netip"
	"slices"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// Uses returns the external and load balancer IPs in the ranges that the
// catalog serves, and for each whether this node can serve all that is there.
func Uses(ranges []netip.Prefix, catalog *services.Catalog, failing services.Failing, here *services.Locality) map[netip.Addr]bool {
	uses := map[netip.Addr]bool{}
	if len(ranges) == 0 || catalog == nil {
		return uses
	}
	for _, s := range catalog.Services() {
		for _, addr := range slices.Concat(s.ExternalIPs, s.LoadBalancerIPs) {
			family := services.FamilyOf(addr)
			if !s.ProxiedIn(family) || !services.InRanges(ranges, addr) {
				continue
			}
			elsewhere := plan.DropsOutsiders(s, family, failing[s.Name], here)
			able, shared := uses[addr]
			uses[addr] = !elsewhere && (able || !shared)
		}
	}
	return uses
}
