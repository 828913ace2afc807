package announce

import (
	"net/netip"
	"slices"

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
			// A port with no endpoint anywhere is no reason to prefer a node.
			elsewhere := s.ExternalPolicy == services.PolicyLocal && slices.ContainsFunc(s.Ports, func(p services.Port) bool {
				return len(s.Targets(p, family, failing[s.Name], here)) == 0 && len(s.Targets(p, family, failing[s.Name], nil)) > 0
			})
			able, shared := uses[addr]
			uses[addr] = !elsewhere && (able || !shared)
		}
	}
	return uses
}
