package kube

import (
	"cmp"
	"net/netip"
	"slices"

	"stillproxy/internal/conditions"
	"stillproxy/services"
)

// yieldContested settles which service has each port of an external or load
// balancer IP, and each node port. Kubernetes allows such a clash, so it costs
// the loser that one frontend.
func yieldContested(list []*services.Service) []conditions.Condition {
	outside := map[netip.Addr]bool{}
	for _, s := range list {
		for _, address := range slices.Concat(s.ExternalIPs, s.LoadBalancerIPs) {
			outside[address] = true
		}
	}
	c := contest{holders: map[frontend]*services.Service{}}
	for _, s := range list {
		for _, address := range s.ClusterIPs {
			for i := 0; outside[address] && i < len(s.Ports); i++ {
				c.holders[frontend{address, s.Ports[i].Protocol, s.Ports[i].Port}] = s
			}
		}
	}
	list = slices.DeleteFunc(slices.Clone(list), func(s *services.Service) bool { return !mayBeContested(s) })
	// A balancer hands out its addresses, while anyone may write an external IP.
	for _, s := range list {
		s.LoadBalancerIPs = c.settle(s, s.LoadBalancerIPs)
	}
	for _, s := range list {
		s.ExternalIPs = c.settle(s, s.ExternalIPs)
		for i := range s.Ports {
			c.settleNodePort(s, s.Ports[i].Protocol, &s.Ports[i].NodePort)
		}
		c.settleNodePort(s, services.TCP, &s.HealthCheckNodePort)
	}
	return c.warnings
}

// mayBeContested reports whether yieldContested may change the service.
func mayBeContested(s *services.Service) bool {
	return len(s.ExternalIPs)+len(s.LoadBalancerIPs) > 0 || s.HealthCheckNodePort != 0 ||
		slices.ContainsFunc(s.Ports, func(p services.Port) bool { return p.NodePort != 0 })
}

type contest struct {
	holders  map[frontend]*services.Service
	warnings []conditions.Condition
}

// frontend has no address for a node port.
type frontend struct {
	address  netip.Addr
	protocol services.Protocol
	port     uint16
}

// take gives s the frontend if it is free, and returns its holder.
func (c *contest) take(s *services.Service, f frontend) *services.Service {
	if c.holders[f] == nil {
		c.holders[f] = s
	}
	return c.holders[f]
}

// settle returns the addresses at which s has a port, and notes in its ports
// where they are another's.
func (c *contest) settle(s *services.Service, addresses []netip.Addr) (kept []netip.Addr) {
	notAt := map[int][]netip.Addr{}
	for _, address := range addresses {
		var lost []int
		var first *services.Service
		for i, p := range s.Ports {
			if holder := c.take(s, frontend{address, p.Protocol, p.Port}); holder != s {
				lost, first = append(lost, i), cmp.Or(first, holder)
			}
		}
		if first != nil {
			c.warnings = append(c.warnings, s.Problem("", "it is not served at %s, where %s has port %s (this costs %d of its %d ports there): change the address or port of one",
				address, first.Name, s.Ports[lost[0]], len(lost), len(s.Ports)))
		}
		if len(lost) == len(s.Ports) {
			continue
		}
		kept = append(kept, address)
		for _, i := range lost {
			notAt[i] = append(notAt[i], address)
		}
	}
	for i, lost := range notAt {
		s.Ports[i].NotAt = services.NewAddressSet(append(lost, s.Ports[i].NotAt.List()...)...)
	}
	return kept
}

func (c *contest) settleNodePort(s *services.Service, protocol services.Protocol, number *uint16) {
	if *number == 0 {
		return
	}
	if holder := c.take(s, frontend{protocol: protocol, port: *number}); holder != s {
		c.warnings = append(c.warnings, s.Problem("", "node port %d/%s is already used by %s, so it is skipped: change the node port of one", *number, protocol, holder.Name))
		*number = 0
	}
}
