package services

import (
	"cmp"
	"iter"
	"net/netip"
	"slices"
)

// Claims records which service holds each name, and each address, protocol and
// port. The zero value is empty and ready for use.
type Claims struct {
	names map[Name]*Service
	ports map[claimKey][]claim // sorted, and never overlapping
}

// claimKey has no address for a node port.
type claimKey struct {
	address  netip.Addr
	protocol Protocol
}

type claim struct {
	first, last uint16
	holder      *Service
}

type wanted struct {
	claimKey
	first, last uint16
	key         Key
}

// Add records all that a valid service claims. If another holds any of it, Add
// records nothing, and returns that holder and the problem.
func (c *Claims) Add(s *Service) (holder *Service, problem Problem) {
	if holder := c.names[s.Name]; holder != nil {
		return holder, s.Problem("", "it is also defined at %s: remove one, or rename it", holder.Origin)
	}
	for w := range s.wants() {
		if i, taken := c.find(w); taken {
			holder := c.ports[w.claimKey][i].holder
			port := Port{Protocol: w.protocol, Port: w.first, EndPort: w.last}
			what := "node port " + port.String()
			if w.address.IsValid() {
				what = w.address.String() + " port " + port.String()
			}
			return holder, s.Problem(w.key, "%s is already used by %s (%s): change the address or port of one", what, holder.Name, holder.Origin)
		}
	}
	if c.names == nil {
		c.names, c.ports = map[Name]*Service{}, map[claimKey][]claim{}
	}
	c.names[s.Name] = s
	for w := range s.wants() {
		// A service may give one address twice, as external and load balancer IP.
		if i, own := c.find(w); !own {
			c.ports[w.claimKey] = slices.Insert(c.ports[w.claimKey], i, claim{w.first, w.last, s})
		}
	}
	return nil, Problem{}
}

// Remove gives up what the service holds.
func (c *Claims) Remove(s *Service) {
	if c.names[s.Name] != s {
		return
	}
	delete(c.names, s.Name)
	for w := range s.wants() {
		if i, held := c.find(w); !held {
			continue
		} else if rest := slices.Delete(c.ports[w.claimKey], i, i+1); len(rest) > 0 {
			c.ports[w.claimKey] = rest
		} else {
			delete(c.ports, w.claimKey)
		}
	}
}

// find returns the place of the first claim that overlaps w, or where w belongs.
func (c *Claims) find(w wanted) (int, bool) {
	held := c.ports[w.claimKey]
	i, _ := slices.BinarySearchFunc(held, w.first, func(h claim, first uint16) int { return cmp.Compare(h.last, first) })
	return i, i < len(held) && held[i].first <= w.last
}

func (s *Service) wants() iter.Seq[wanted] {
	return func(yield func(wanted) bool) {
		if len(s.ClusterIPs) == 0 {
			return
		}
		// In order, so that each claim is appended and none moves the others.
		for _, p := range sortedPorts(s) {
			groups := [...]struct {
				key       Key
				addresses []netip.Addr
			}{{KeyClusterIP, s.ClusterIPs}, {KeyExternalIPs, p.NotAt.Without(s.ExternalIPs)}, {KeyLoadBalancerIPs, p.NotAt.Without(s.LoadBalancerIPs)}}
			for _, group := range groups {
				for _, address := range group.addresses {
					if !yield(wanted{claimKey{address, p.Protocol}, p.Port, p.Last(), group.key}) {
						return
					}
				}
			}
			if p.NodePort != 0 && !yield(wanted{claimKey{protocol: p.Protocol}, p.NodePort, p.NodePort, KeyPorts}) {
				return
			}
		}
		if port := s.HealthCheckNodePort; port != 0 {
			yield(wanted{claimKey{protocol: TCP}, port, port, KeyHealthCheckNodePort})
		}
	}
}
