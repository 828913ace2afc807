package dataplane

import (
	"net/netip"
	"slices"

	"stillproxy/route"
	"stillproxy/services"
)

// askedPerLink bounds the route look-ups of a sync. A dead link cuts off all that
// is behind it, while an idle overlay, as with direct routing, cuts off nothing.
const askedPerLink = 16

// CutOff returns a problem for each dead link that keeps packets from endpoints.
// On a host without such a link it does not look at the catalog.
func (s *Host) CutOff(catalog *services.Catalog) (problems []string) {
	for _, dead := range s.deadLinks {
		asked := s.endpointsBehind(dead, catalog)
		if len(asked) == 0 {
			continue
		}
		// A look-up that fails is no evidence of an outage.
		hops, err := s.Net.Hops(asked)
		if err == nil && slices.ContainsFunc(asked, func(addr netip.Addr) bool { return dead.Loses(addr, hops[addr]) }) {
			problems = append(problems, dead.String()+`, so the endpoints behind it cannot be reached: run "stillproxy doctor"`)
		}
	}
	return problems
}

func (s *Host) endpointsBehind(dead route.DeadLink, catalog *services.Catalog) (found []netip.Addr) {
	for _, service := range catalog.Services() {
		for i := range service.Endpoints {
			addr := service.Endpoints[i].Address
			// An overlay does not lead to this node's own pods.
			own := dead.Link.IsTunnel() && services.InRanges(s.Locality.BridgeSubnets, addr)
			if service.Proxied() && services.InRanges(dead.Behind, addr) && !own && !slices.Contains(found, addr) {
				if found = append(found, addr); len(found) == askedPerLink {
					return found
				}
			}
		}
	}
	return found
}
