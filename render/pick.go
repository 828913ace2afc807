package render

import (
	"net/netip"
	"slices"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// Pick is a nat chain that picks an endpoint for one port of a service. The nat
// table sees only a connection's first packet, so its rules count connections.
type Pick struct {
	Chain string

	service *services.Service
	port    services.Port
	name    string
}

// Picks returns those chains of a service, in each family that it is served in.
func Picks(s *services.Service) []Pick {
	var picks []Pick
	for i, label := range s.PortLabels() {
		port, name := s.Ports[i], portName(s.Name, label)
		hash := suffix(name + port.Protocol.String())
		picks = append(picks, Pick{prefixService + hash, s, port, name})
		if plan.PicksLocally(s, port) {
			picks = append(picks, Pick{prefixLocal + hash, s, port, name})
		}
	}
	return picks
}

// ExistsIn reports whether a family that the service is served in has the chain.
// Without a cluster IP, a port may have no frontend there.
func (p Pick) ExistsIn(family services.Family) bool {
	s := p.service
	return p.port.NodePort != 0 || slices.ContainsFunc(slices.Concat(s.ClusterIPs, p.port.NotAt.Without(slices.Concat(s.ExternalIPs, s.LoadBalancerIPs))), family.Has)
}

// Target returns where a rule of the chain sends connections, given the rule's last
// word. For a range of ports it holds the first.
func (p Pick) Target(lastWord string) (netip.AddrPort, bool) {
	if target, err := netip.ParseAddrPort(lastWord); err == nil {
		return target, true
	}
	if addr, err := netip.ParseAddr(lastWord); err == nil {
		return netip.AddrPortFrom(addr, p.port.Port), true
	}
	for i := range p.service.Endpoints {
		e := &p.service.Endpoints[i]
		number, serves := e.Serves(p.port)
		if target := netip.AddrPortFrom(e.Address, number); serves && endpointChain(p.name, p.port.Protocol, target) == lastWord {
			return target, true
		}
	}
	return netip.AddrPort{}, false
}
