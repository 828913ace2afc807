package plan

import (
	"net/netip"
	"slices"

	"stillproxy/services"
)

// Service returns a service's part of the plan. It is nil for one that has no
// rules in the family, and for nil.
func (p *Plan) Service(s *services.Service) *Service {
	if s == nil || !s.ProxiedIn(p.Family) {
		return nil
	}
	planned := &Service{Name: s.Name, Ports: make([]Port, 0, len(s.Ports)), Sticky: s.StickyFor(), HealthPort: s.HealthCheckNodePort}
	if s.Balance != services.BalanceSource || !p.Host.NoHash {
		planned.Balance = s.Balance
	}
	if len(s.AllowFrom) > 0 {
		planned.AllowFrom = new(Sources(services.SortedRanges(p.Family.Ranges(s.AllowFrom))))
	}
	servers := Servers(s)
	for i, label := range s.PortLabels() {
		// Without a cluster IP, a port may have no frontend.
		if port := p.port(s, s.Ports[i], label, servers); len(port.Frontends) > 0 {
			planned.Ports = append(planned.Ports, port)
		}
	}
	if planned.Sticky > 0 {
		planned.countReach()
	}
	if !s.SourceAddress.IsNode() {
		p.addSources(s, planned)
	}
	return planned
}

func (p *Plan) port(s *services.Service, port services.Port, label string, servers map[*services.Endpoint]Server) Port {
	h, failing := p.Host, p.Failing[s.Name]
	out := Port{Label: label, Protocol: port.Protocol, Span: port.Last() - port.Port, Frontends: Frontends(s, port, p.Family)}
	for i, f := range out.Frontends {
		out.Frontends[i].InRange = services.InRanges(h.ServiceRanges, f.Address)
	}
	all := Targets(s, port, p.Family, services.PolicyCluster, failing, &h.Locality)
	out.Cluster = p.targets(s, port, all, servers)

	externalLocal := s.ExternalPolicy == services.PolicyLocal
	if port.NodePort != 0 || slices.ContainsFunc(slices.Concat(s.ExternalIPs, s.LoadBalancerIPs), p.Family.Has) {
		out.External = &External{Policy: s.ExternalPolicy, Balancer: p.balancerSources(s)}
		if externalLocal {
			out.External.Insiders = h.PodRanges
		}
	}
	for _, t := range all {
		// With a Local policy even a pod of another node keeps its source.
		if externalLocal && out.External != nil || h.mayHost(t.Endpoint) {
			out.Hairpins = append(out.Hairpins, t.Address.Addr())
		}
	}
	if PicksLocally(s, port) {
		local := Targets(s, port, p.Family, services.PolicyLocal, failing, &h.Locality)
		for _, t := range local {
			out.Hairpins = append(out.Hairpins, t.Address.Addr())
		}
		out.Local = &Local{Targets: p.targets(s, port, local, servers), Drop: len(all) > 0}
	}
	for _, e := range s.Leaving(failing) {
		number, serves := e.Serves(port)
		target := netip.AddrPortFrom(e.Address, number)
		// Handshakes must not go on waiting at one that a passive check has taken out.
		if takenOut := port.Protocol == services.TCP && s.ChecksPassively() && failing[target]; serves && !takenOut {
			out.Draining = append(out.Draining, target)
		}
	}
	if port.Protocol == services.TCP && s.ClosesConnections() {
		for _, e := range s.Endpoints {
			if number, serves := e.Serves(port); serves && s.Closes(&e, failing) {
				out.Down = append(out.Down, netip.AddrPortFrom(e.Address, number))
			}
		}
		// A hash must go on picking up connections. It leads a closed one to another endpoint, which resets it.
		out.OnlySYN = s.Balance != services.BalanceSource || s.AllFail(failing)
	}
	return out
}

func (p *Plan) balancerSources(s *services.Service) *Sources {
	addresses, allowed := addressesIn(p.Family, s.LoadBalancerIPs), services.SortedRanges(p.Family.Ranges(s.LoadBalancerSourceRanges))
	if len(addresses) == 0 || len(s.LoadBalancerSourceRanges) == 0 {
		return nil
	}
	// A host that holds the load balancer's address sends from it.
	if slices.ContainsFunc(p.Host.Addresses, func(a netip.Addr) bool { return services.InRanges(allowed, a) }) {
		for _, addr := range addresses {
			allowed = append(allowed, netip.PrefixFrom(addr, addr.BitLen()))
		}
	}
	return new(Sources(allowed))
}

func (p *Plan) targets(
	s *services.Service, port services.Port, usable []services.Target, servers map[*services.Endpoint]Server,
) []Target {
	list, addresses := make([]Target, len(usable)), slices.Concat(s.ClusterIPs, s.ExternalIPs, s.LoadBalancerIPs)
	for i, t := range usable {
		addr, number := t.Address.Addr(), t.Address.Port()
		own := number == port.NodePort && p.Host.AnswersNodePortsAt(addr) ||
			number == port.Port && slices.Contains(addresses, addr)
		at := Socket{addr, port.Protocol, number, number + port.Last() - port.Port}
		open := own && p.Host.Owns(addr) && !p.Host.protects(at)
		list[i] = Target{Address: t.Address, Weight: t.Endpoint.Share(), Own: own, Open: open, Server: servers[t.Endpoint]}
		if own && !open && len(p.Host.SeparateLANs) > 0 {
			list[i].Mark = p.Host.Mark()
		}
	}
	return list
}
