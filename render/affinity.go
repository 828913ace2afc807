package render

import (
	"net/netip"

	"stillproxy/services"
)

// AffinityLists names the xt_recent lists in which the kernel may keep a
// service's clients: one for each endpoint of each port.
func AffinityLists(s *services.Service) (lists []string) {
	if s.StickyFor() == 0 {
		return nil
	}
	for i, label := range s.PortLabels() {
		port := s.Ports[i]
		for j := range s.Endpoints {
			e := &s.Endpoints[j]
			if number, serves := e.Serves(port); serves {
				lists = append(lists, endpointChain(portName(s.Name, label), port.Protocol, netip.AddrPortFrom(e.Address, number)))
			}
		}
	}
	return lists
}
