package plan

import (
	"net/netip"

	"stillproxy/services"
)

// This file answers for one definition, without a whole plan. The rules come from
// the same answers, so no report can disagree with them.

// Frontends returns where clients dial a port in one family. Only a Plan sets InRange and Source.
func Frontends(s *services.Service, port services.Port, family services.Family) (list []Frontend) {
	if !s.ProxiedIn(family) {
		return nil
	}
	taken := map[netip.Addr]bool{}
	add := func(kind Kind, policy services.Policy, addresses []netip.Addr) {
		for _, addr := range addressesIn(family, addresses) {
			// Listed twice, an address keeps the first meaning, and so its source ranges.
			if !taken[addr] {
				taken[addr] = true
				list = append(list, Frontend{Socket: Socket{addr, port.Protocol, port.Port, port.Last()}, Kind: kind, Policy: policy})
			}
		}
	}
	add(ClusterIP, s.InternalPolicy, s.ClusterIPs)
	add(BalancerIP, s.ExternalPolicy, port.NotAt.Without(s.LoadBalancerIPs))
	add(ExternalIP, s.ExternalPolicy, port.NotAt.Without(s.ExternalIPs))
	if n := port.NodePort; n != 0 {
		list = append(list, Frontend{Socket: Socket{Protocol: port.Protocol, First: n, Last: n}, Kind: NodePort, Policy: s.ExternalPolicy})
	}
	return list
}

// Targets returns the endpoints to which a node sends a port's new connections under
// a traffic policy. With no node, they are those that the service as a whole prefers.
func Targets(
	s *services.Service, port services.Port, family services.Family,
	policy services.Policy, failing services.ProbeSet, here *services.Locality,
) []services.Target {
	if here == nil || policy == services.PolicyLocal {
		return s.Targets(port, family, failing, here)
	}
	return s.TargetsFrom(port, family, failing, here)
}

func hasExternal(s *services.Service, port services.Port) bool {
	return port.NodePort != 0 || len(s.ExternalIPs)+len(s.LoadBalancerIPs) > 0
}

// PicksLocally reports whether a Local policy applies to a port, in every family alike.
func PicksLocally(s *services.Service, port services.Port) bool {
	return s.InternalPolicy == services.PolicyLocal && len(s.ClusterIPs) > 0 ||
		s.ExternalPolicy == services.PolicyLocal && hasExternal(s, port)
}

// InUse returns the endpoints that take new connections at some port: one node's,
// or with nil those that the service as a whole prefers. One may stand twice.
func InUse(s *services.Service, failing services.ProbeSet, here *services.Locality) (used []*services.Endpoint) {
	for _, family := range services.Families() {
		if !s.Proxied() {
			used = append(used, s.Usable(failing, func(e *services.Endpoint) bool { return family.Has(e.Address) })...)
		}
		if !s.ProxiedIn(family) {
			continue
		}
		for _, port := range s.Ports {
			var targets []services.Target
			// The host itself reaches any endpoint through an external frontend, whatever the policy.
			if s.InternalPolicy != services.PolicyLocal || hasExternal(s, port) {
				targets = Targets(s, port, family, services.PolicyCluster, failing, here)
			}
			if PicksLocally(s, port) {
				targets = append(targets, Targets(s, port, family, services.PolicyLocal, failing, here)...)
			}
			for _, t := range targets {
				used = append(used, t.Endpoint)
			}
		}
	}
	return used
}
