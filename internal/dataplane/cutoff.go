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

// cutOff is what CutOff said of one host and one catalog.
type cutOff struct {
	host     *Host
	catalog  *services.Catalog
	problems []string
}

// follow costs as much as the change, while the host stays and nothing is cut off.
func (c *cutOff) follow(host *Host, catalog *services.Catalog) []string {
	var suspects []*services.Service
	switch {
	case len(host.deadLinks) == 0:
	case host == c.host && catalog == c.catalog:
		return c.problems
	case host != c.host || len(c.problems) > 0:
		suspects = catalog.Services()
	default:
		for _, change := range catalog.ChangesSince(c.catalog) {
			if change.After != nil {
				suspects = append(suspects, change.After)
			}
		}
	}
	*c = cutOff{host, catalog, host.CutOff(suspects)}
	return c.problems
}

// CutOff returns a problem for each dead link that keeps packets from the services' endpoints.
func (s *Host) CutOff(list []*services.Service) (problems []string) {
	for _, dead := range s.deadLinks {
		asked := s.endpointsBehind(dead, list)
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

func (s *Host) endpointsBehind(dead route.DeadLink, list []*services.Service) (found []netip.Addr) {
	for _, service := range list {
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
