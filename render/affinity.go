package render

import (
	"maps"
	"slices"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// AffinityLists names the xt_recent lists in which the kernel may keep a
// service's clients: one for each endpoint, over all ports.
func AffinityLists(s *services.Service) (lists []string) {
	if s.StickyFor() == 0 {
		return nil
	}
	for _, server := range slices.Compact(slices.Sorted(maps.Values(plan.Servers(s)))) {
		lists = append(lists, AffinityList(s.Name, server))
	}
	return lists
}

// AffinityList names one of those lists.
//
// The kernel finds a list by walking all of them, for each rule that it adds or removes, so a write
// takes time in the square of the sticky endpoints. That time goes to cache misses, and shorter names
// save none. Fewer lists would, but each holds a fixed number of clients.
func AffinityList(service services.Name, server plan.Server) string {
	return prefixEndpoint + suffix(service.String()+"@"+string(server))
}

// PortAffinityList names the list of a release that kept one for each port.
func PortAffinityList(service services.Name, port *plan.Port, t plan.Target) string {
	return endpointChain(portName(service, port.Label), port.Protocol, t.Address)
}
