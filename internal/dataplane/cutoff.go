package dataplane

import (
	"net/netip"
	"slices"

	"stillproxy/internal/conditions"
	"stillproxy/route"
	"stillproxy/services"
)

// EndpointRoute is the part of doctor's check of that name that the daemon makes too: a dead link.
var EndpointRoute = conditions.Define("endpoint-route", conditions.LosesTraffic)

// askedPerLink bounds the route look-ups of a sync. A dead link cuts off all that
// is behind it, while an idle overlay, as with direct routing, cuts off nothing.
const askedPerLink = 16

// DeadLinkTo returns the dead link that should lead to an address, or nil.
// Another route may lead there all the same: see route.Host.Lost.
func (s *Host) DeadLinkTo(addr netip.Addr) *route.DeadLink {
	for i, dead := range s.deadLinks {
		// An overlay does not lead to this node's own pods.
		if services.InRanges(dead.Behind, addr) && (!dead.Overlay || !services.InRanges(s.Locality.BridgeSubnets, addr)) {
			return &s.deadLinks[i]
		}
	}
	return nil
}

// cutOffResult is what cutOff said of a catalog. It is the one part of a Host that changes.
type cutOffResult struct {
	checked *services.Catalog
	lost    []conditions.Condition
}

// cutOff returns a problem for each dead link that keeps packets from endpoints.
// While nothing is cut off, it looks only at what has changed since its last call.
func (s *Host) cutOff(catalog *services.Catalog) []conditions.Condition {
	if len(s.deadLinks) == 0 {
		return nil
	}
	last := s.lastCutOff
	if catalog == last.checked {
		return last.lost
	}
	if last.lost != nil {
		*last = cutOffResult{}
	}
	asked := map[*route.DeadLink][]netip.Addr{}
	for _, change := range catalog.ChangesSince(last.checked) {
		if change.After == nil || !change.After.Proxied() {
			continue
		}
		for _, endpoint := range change.After.Endpoints {
			dead := s.DeadLinkTo(endpoint.Address)
			if dead != nil && len(asked[dead]) < askedPerLink && !slices.Contains(asked[dead], endpoint.Address) {
				asked[dead] = append(asked[dead], endpoint.Address)
			}
		}
	}
	for i, dead := range s.deadLinks {
		if slices.ContainsFunc(asked[&s.deadLinks[i]], func(addr netip.Addr) bool { return s.Lost(s.LookUp(route.Query{To: addr})) }) {
			last.lost = append(last.lost, EndpointRoute.New(`%s, so the endpoints behind it cannot be reached: run "stillproxy doctor"`, dead))
		}
	}
	last.checked = catalog
	return last.lost
}
