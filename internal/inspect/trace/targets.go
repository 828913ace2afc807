package trace

import (
	"fmt"
	"slices"
	"strconv"

	"stillproxy/internal/screen"
	"stillproxy/route"
	"stillproxy/services"
)

// TargetsOf returns all that a client of a service may dial, and its endpoints,
// for packets that another node has translated. A port, by label or number, and
// a protocol narrow that down.
func TargetsOf(s *services.Service, port string, protocol *services.Protocol) ([]Target, error) {
	if s.ExternalName != "" {
		return nil, fmt.Errorf("%s is only a DNS name for %s: trace that host as ADDRESS:PORT", s.Name, s.ExternalName)
	}
	links, err := route.ReadLinks()
	if err != nil && len(links) == 0 {
		return nil, err
	}
	number, notNumber := strconv.ParseUint(port, 10, 16)
	var targets []Target
	var offered []string
	for i, label := range s.PortLabels() {
		p := s.Ports[i]
		offered = append(offered, p.String())
		first, last := p.Port, p.Last()
		if n := uint16(number); notNumber == nil && first <= n && n <= last {
			first, last = n, n
		} else if port != "" && port != label {
			continue
		}
		if protocol != nil && *protocol != p.Protocol {
			continue
		}
		for _, addr := range slices.Concat(s.ClusterIPs, s.ExternalIPs, s.LoadBalancerIPs) {
			targets = append(targets, Target{p.Protocol, addr, first, last, false})
		}
		for _, link := range links {
			for _, own := range link.AllAddresses {
				if p.NodePort != 0 {
					targets = append(targets, Target{p.Protocol, own.Addr(), p.NodePort, p.NodePort, false})
				}
			}
		}
		for _, e := range s.Endpoints {
			if target, ok := e.Serves(p); !e.Address.IsValid() {
				continue
			} else if ok && p.IsRange() {
				targets = append(targets, Target{p.Protocol, e.Address, first, last, !s.Headless})
			} else if ok {
				targets = append(targets, Target{p.Protocol, e.Address, target, target, !s.Headless})
			}
		}
	}
	if len(targets) == 0 {
		return nil, fmt.Errorf("%s has no address and port that fit; its ports are: %s", s.Name, screen.Some(offered, 8))
	}
	return targets, nil
}
