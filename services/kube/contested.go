package kube

import (
	"net/netip"
	"slices"

	"stillproxy/services"
)

// yieldContested takes an external or load balancer IP from a service where
// another already serves one of its ports there. Kubernetes allows that clash,
// so it must not cost either service its cluster IP.
func yieldContested(list []*services.Service) (warnings []services.Problem) {
	outside := map[netip.Addr]bool{}
	for _, s := range list {
		for _, address := range slices.Concat(s.ExternalIPs, s.LoadBalancerIPs) {
			outside[address] = true
		}
	}
	held := holders{}
	for _, s := range list {
		for _, address := range s.ClusterIPs {
			if outside[address] {
				held.take(s, address)
			}
		}
	}
	uncontested := func(s *services.Service, addresses []netip.Addr) (kept []netip.Addr) {
		for _, address := range addresses {
			if holder := held.take(s, address); holder == s {
				kept = append(kept, address)
			} else {
				warnings = append(warnings, s.Problem("", "it is not served at %s, where %s has one of its ports: change the address or port of one", address, holder.Name))
			}
		}
		return kept
	}
	// A balancer hands out its addresses, while anyone may write an external IP.
	for _, s := range list {
		s.LoadBalancerIPs = uncontested(s, s.LoadBalancerIPs)
	}
	for _, s := range list {
		s.ExternalIPs = uncontested(s, s.ExternalIPs)
	}
	return warnings
}

type holders map[socket]*services.Service

type socket struct {
	address  netip.Addr
	protocol services.Protocol
	port     uint16
}

// take gives s all of its ports at the address, or none. It returns the holder.
func (h holders) take(s *services.Service, address netip.Addr) *services.Service {
	for _, p := range s.Ports {
		if holder := h[socket{address, p.Protocol, p.Port}]; holder != nil && holder != s {
			return holder
		}
	}
	for _, p := range s.Ports {
		h[socket{address, p.Protocol, p.Port}] = s
	}
	return s
}
