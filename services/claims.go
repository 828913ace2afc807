package services

import (
	"cmp"
	"iter"
	"maps"
	"net/netip"
	"slices"

	"stillproxy/internal/conditions"
)

// Claims records which service holds each name, and each address, protocol and
// port. The zero value is empty and ready for use.
type Claims struct {
	names map[Name]*Service
	ports map[claimKey][]claim // sorted, and never overlapping
	base  *Claims              // of a draft: it counts for every key that the maps lack
}

// Draft returns claims that start as c and change without changing it, at the
// cost of those changes alone. c must not change while the draft is used.
func (c *Claims) Draft() *Claims { return &Claims{base: c} }

// Commit moves a draft's changes into the claims that it was made from.
func (c *Claims) Commit() {
	c.base.names = Overlay(c.base.names, c.names, func(holder *Service) bool { return holder == nil })
	c.base.ports = Overlay(c.base.ports, c.ports, func(held []claim) bool { return len(held) == 0 })
	c.names, c.ports = nil, nil
}

// Overlay returns base with the changes made to it. It uses both maps up.
func Overlay[K comparable, V any](base, changes map[K]V, isRemoval func(V) bool) map[K]V {
	if len(base) == 0 {
		maps.DeleteFunc(changes, func(_ K, v V) bool { return isRemoval(v) })
		return changes
	}
	for k, v := range changes {
		if base[k] = v; isRemoval(v) {
			delete(base, k)
		}
	}
	return base
}

func (c *Claims) holderOf(name Name) *Service {
	if holder, ok := c.names[name]; ok || c.base == nil {
		return holder
	}
	return c.base.holderOf(name)
}

func (c *Claims) setName(name Name, holder *Service) {
	if c.names == nil {
		c.names = map[Name]*Service{}
	}
	if c.names[name] = holder; holder == nil && c.base == nil {
		delete(c.names, name)
	}
}

// portsAt returns a slice that the caller may change.
func (c *Claims) portsAt(key claimKey) []claim {
	held, ok := c.ports[key]
	if !ok && c.base != nil {
		if held = slices.Clone(c.base.portsAt(key)); held != nil {
			c.setPorts(key, held)
		}
	}
	return held
}

func (c *Claims) setPorts(key claimKey, held []claim) {
	if c.ports == nil {
		c.ports = map[claimKey][]claim{}
	}
	if c.ports[key] = held; len(held) == 0 && c.base == nil {
		delete(c.ports, key)
	}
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

func portAt(key Key, address netip.Addr, p Port) wanted {
	return wanted{claimKey{address, p.Protocol}, p.Port, p.Last(), key}
}

func nodePort(key Key, protocol Protocol, number uint16) wanted {
	return wanted{claimKey{protocol: protocol}, number, number, key}
}

func (w wanted) conflict(s, holder *Service) conditions.Condition {
	where := "node"
	if w.address.IsValid() {
		where = w.address.String()
	}
	return s.Condition(Conflict, w.key, "%s port %s is already used by %s (%s): change the address or port of one",
		where, Port{Protocol: w.protocol, Port: w.first, EndPort: w.last}, holder.Name, holder.Origin)
}

// NameConflict returns the problem that another service has the name.
func (s *Service) NameConflict(holder *Service) conditions.Condition {
	return s.Condition(Conflict, "", "it is also defined at %s: remove one, or rename it", holder.Origin)
}

// Add records all that a valid service claims. If another holds any of it, Add
// records nothing, and returns that holder and the problem.
func (c *Claims) Add(s *Service) (holder *Service, problem conditions.Condition) {
	if holder := c.holderOf(s.Name); holder != nil {
		return holder, s.NameConflict(holder)
	}
	for w := range s.wants() {
		if held, i, taken := c.find(w); taken {
			return held[i].holder, w.conflict(s, held[i].holder)
		}
	}
	c.setName(s.Name, s)
	c.takeFree(s, "")
	return nil, conditions.Condition{}
}

// takeFree records the free frontends that the service has under one key, or under any for "".
func (c *Claims) takeFree(s *Service, key Key) {
	for w := range s.wants() {
		held, i, taken := c.find(w)
		if !taken && (key == "" || key == w.key) {
			c.setPorts(w.claimKey, slices.Insert(held, i, claim{w.first, w.last, s}))
		}
	}
}

// Remove gives up what the service holds.
func (c *Claims) Remove(s *Service) {
	if c.holderOf(s.Name) != s {
		return
	}
	c.setName(s.Name, nil)
	for w := range s.wants() {
		if held, i, found := c.find(w); found {
			c.setPorts(w.claimKey, slices.Delete(held, i, i+1))
		}
	}
}

// find returns the claims at w's key, and the place of the first that overlaps w, or where w belongs.
func (c *Claims) find(w wanted) ([]claim, int, bool) {
	held := c.portsAt(w.claimKey)
	i, _ := slices.BinarySearchFunc(held, w.first, func(h claim, first uint16) int { return cmp.Compare(h.last, first) })
	return held, i, i < len(held) && held[i].first <= w.last
}

func (s *Service) wants() iter.Seq[wanted] {
	return func(yield func(wanted) bool) {
		if !s.Proxied() {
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
					if !yield(portAt(group.key, address, p)) {
						return
					}
				}
			}
			if p.NodePort != 0 && !yield(nodePort(KeyPorts, p.Protocol, p.NodePort)) {
				return
			}
		}
		if port := s.HealthCheckNodePort; port != 0 {
			yield(nodePort(KeyHealthCheckNodePort, TCP, port))
		}
	}
}
