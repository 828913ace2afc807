package plan

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"net/netip"
	"slices"

	"stillproxy/services"
)

// Server names an endpoint in the same way for all ports of its service. Session
// affinity remembers clients under that name, so it outlasts a change of the ports.
type Server string

// Servers names the endpoints of a service. It is nil without session affinity or
// BalanceSource, which hashes the names. A name is the address, with a suffix where several servers may listen there.
func Servers(s *services.Service) map[*services.Endpoint]Server {
	if s.StickyFor() == 0 && s.Balance != services.BalanceSource {
		return nil
	}
	// These addresses serve one port at more than one number.
	shared := map[netip.Addr]bool{}
	for _, port := range s.Ports {
		numbers := map[netip.Addr]uint16{}
		for _, e := range s.Endpoints {
			if number, serves := e.Serves(port); serves {
				numbers[e.Address] = cmp.Or(numbers[e.Address], number)
				shared[e.Address] = shared[e.Address] || numbers[e.Address] != number
			}
		}
	}
	servers := map[*services.Endpoint]Server{}
	for i, e := range s.Endpoints {
		name := e.Address.String()
		if e.Ports != nil && shared[e.Address] {
			name += fmt.Sprintf("_p%x", crc32.ChecksumIEEE(fmt.Append(nil, e.Ports)))
		} else if e.Port != 0 {
			name += fmt.Sprint("_", e.Port)
		}
		servers[&s.Endpoints[i]] = Server(name)
	}
	return servers
}

// Remembering returns the targets in the order in which to look for a client among
// those that each remembers, or none without session affinity.
//
// A client gets a second server where its first cannot be picked: at a port that
// the first does not serve, or under a Local policy. The server that can be picked
// in fewer places comes first, so that the client stays with it where both can.
func (s *Service) Remembering(targets []Target) []Target {
	if s.Sticky == 0 {
		return nil
	}
	return slices.SortedFunc(slices.Values(targets), func(a, b Target) int {
		return cmp.Or(cmp.Compare(s.reach[a.Server], s.reach[b.Server]), cmp.Compare(a.Server, b.Server))
	})
}

// countReach counts the lists of targets that each server is in.
func (s *Service) countReach() {
	s.reach = map[Server]int{}
	for i := range s.Ports {
		for _, t := range s.Ports[i].Targets() {
			s.reach[t.Server]++
		}
	}
}
