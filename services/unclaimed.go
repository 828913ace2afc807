package services

import (
	"net/netip"
	"slices"
)

// Unclaimed returns the part of a service that others do not hold, or nil.
func (c *Claims) Unclaimed(whole *Service) *Service {
	held := func(s *Service) bool {
		holder, _ := c.Draft().Add(s)
		return holder != nil
	}
	if whole == nil || !held(whole) {
		return whole
	}
	// A node port has no address.
	taken := func(addr netip.Addr, p Port) bool {
		return held(&Service{ClusterIPs: []netip.Addr{addr}, Ports: []Port{{Protocol: p.Protocol, Port: p.Port, EndPort: p.EndPort}}})
	}
	s := *whole
	s.ClusterIPs = slices.DeleteFunc(slices.Clone(s.ClusterIPs), func(addr netip.Addr) bool {
		return !slices.ContainsFunc(s.Ports, func(p Port) bool { return !taken(addr, p) })
	})
	if taken(netip.Addr{}, Port{Port: s.HealthCheckNodePort}) {
		s.HealthCheckNodePort = 0
	}
	s.Ports = nil
	for _, p := range whole.Ports {
		if taken(netip.Addr{}, Port{Protocol: p.Protocol, Port: p.NodePort}) {
			p.NodePort = 0
		}
		lost := slices.DeleteFunc(slices.Concat(s.ExternalIPs, s.LoadBalancerIPs), func(addr netip.Addr) bool { return !taken(addr, p) })
		p.NotAt = NewAddressSet(append(lost, p.NotAt.List()...)...)
		if !slices.ContainsFunc(s.ClusterIPs, func(addr netip.Addr) bool { return taken(addr, p) }) {
			s.Ports = append(s.Ports, p)
		}
	}
	if !s.Proxied() || len(s.Ports) == 0 {
		return nil
	}
	return &s
}
