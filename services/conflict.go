package services

import (
	"net/netip"
	"reflect"
	"slices"

	"stillproxy/internal/conditions"
)

// This file is the one rule for conflicts. Two services conflict when they have
// the same name, the same node port, or the same address, protocol and port.
// What is active stays. Otherwise the first wins. What the loser gives up
// depends on the kind of its source.

// SourceKind says what a conflict costs the loser.
type SourceKind uint8

// The kinds of source.
const (
	// FromServiceFile is left out whole, as the conflict is a mistake that someone can fix.
	FromServiceFile SourceKind = iota
	// FromExport loses only the node ports and the ports of external and load balancer
	// IPs that are taken, as Kubernetes allows such a clash.
	FromExport
)

// Contender is one service before and after [Claims.Resolve].
type Contender struct {
	Kind SourceKind
	// Wanted is the definition that a source offers. Nil only keeps Active.
	Wanted *Service
	// Active is served now, and stays if Wanted loses. It may be nil.
	// Of several contenders with one name, only one may have it.
	Active *Service

	// Served is the result: Wanted, a part of it, Active, or nil.
	Served *Service
	// Holder is the service that Wanted has lost to, and Problem says how. Nil if none.
	Holder  *Service
	Problem conditions.Condition
}

// Resolve decides what is served of each contender, and adds that to the claims.
// What the claims held before always wins, and must not include the contenders.
func (c *Claims) Resolve(all []Contender) {
	var changed []*Contender
	for i := range all {
		switch t := &all[i]; {
		case t.Active == nil:
		case t.Wanted == nil || t.Wanted == t.Active:
			c.serve(t, t.Active)
		default:
			changed = append(changed, t)
		}
	}
	c.replace(changed)
	for i := range all {
		if t := &all[i]; t.Served == nil && t.Wanted != nil {
			c.serve(t, t.Wanted)
		}
	}
	for i := range all {
		if t := &all[i]; t.Holder != nil && t.Kind == FromExport {
			c.servePart(t)
		}
	}
}

// serve claims s for a contender that holds nothing. It returns who is in the way, or nil.
func (c *Claims) serve(t *Contender, s *Service) *Service {
	holder, problem := c.Add(s)
	if s == t.Wanted {
		t.Holder, t.Problem = holder, problem
	}
	t.Served = nil
	if holder == nil {
		t.Served = s
	}
	return holder
}

// replace starts with the old definitions released, so that services can swap addresses.
func (c *Claims) replace(changed []*Contender) {
	replacements := map[*Service]*Contender{}
	var failed []*Contender
	var fallBack func(t *Contender)
	fallBack = func(t *Contender) {
		// The old definition takes its addresses back from any replacement.
		for replacement := replacements[c.serve(t, t.Active)]; replacement != nil; {
			c.Remove(replacement.Wanted)
			fallBack(replacement)
			replacement = replacements[c.serve(t, t.Active)]
		}
		failed = append(failed, t)
	}
	for _, t := range changed {
		if c.serve(t, t.Wanted) == nil {
			replacements[t.Wanted] = t
		} else {
			fallBack(t)
		}
	}
	// One may have failed only because of a replacement that has fallen back since.
	for count := 0; count != len(failed); {
		count = len(failed)
		failed = slices.DeleteFunc(failed, func(t *Contender) bool {
			c.Remove(t.Active)
			if c.serve(t, t.Wanted) == nil {
				return true
			}
			c.serve(t, t.Active)
			return false
		})
	}
}

// servePart gives an export's loser what is free, unless its name or a cluster IP is taken.
func (c *Claims) servePart(t *Contender) {
	old := t.Served
	if old != nil {
		c.Remove(old)
	}
	part, _ := c.freePart(t.Wanted)
	if reflect.DeepEqual(part, old) {
		part = old // later stages then see no change
	}
	if part.Proxied() && c.serve(t, part) == nil {
		t.Problem.Message += servedElsewhere
	} else if old != nil {
		c.serve(t, old)
	}
}

const servedElsewhere = "; it is served at its other addresses and ports"

// ResolveExport settles the clashes that Kubernetes allows within one export, and
// puts each loser's part in its place. A cluster IP beats a load balancer IP, which
// beats an external IP, as anyone may write one of those. Then the first wins.
// A clash of two cluster IPs is left for [Claims.Resolve], where the active one wins.
func ResolveExport(list []*Service) (warnings []conditions.Condition) {
	external := map[netip.Addr]bool{}
	for _, s := range list {
		for _, address := range slices.Concat(s.ExternalIPs, s.LoadBalancerIPs) {
			external[address] = true
		}
	}
	involved := slices.DeleteFunc(slices.Clone(list), func(s *Service) bool {
		return !s.MayYield() && !slices.ContainsFunc(s.ClusterIPs, func(a netip.Addr) bool { return external[a] })
	})
	var c Claims
	for _, key := range []Key{KeyClusterIP, KeyLoadBalancerIPs, ""} {
		for _, s := range involved {
			c.takeFree(s, key)
		}
	}
	for i, s := range list {
		if !s.MayYield() {
			continue
		}
		part, lost := c.freePart(s)
		for _, w := range ExportConflict.Of(lost...) {
			w.Message += servedElsewhere
			list[i], warnings = part, append(warnings, w)
		}
	}
	return warnings
}

// MayYield reports whether the service has a frontend that an export can lose by itself.
func (s *Service) MayYield() bool {
	return len(s.ExternalIPs)+len(s.LoadBalancerIPs) > 0 || s.HealthCheckNodePort != 0 || s.hasNodePort()
}

// freePart returns a copy of the service without the node ports, and the ports of
// external and load balancer IPs, that others hold. It names each address and node port once.
func (c *Claims) freePart(whole *Service) (part *Service, lost []conditions.Condition) {
	s := *whole
	s.Ports = slices.Clone(s.Ports)
	// taken also notes the conflict, if asked to.
	taken := func(w wanted, note bool) bool {
		held, i, found := c.find(w)
		if !found || held[i].holder == whole {
			return false
		}
		if note {
			lost = append(lost, w.conflict(whole, held[i].holder))
		}
		return true
	}
	notAt := make([][]netip.Addr, len(s.Ports))
	keep := func(key Key, addresses []netip.Addr) (kept []netip.Addr) {
		for _, address := range addresses {
			var ports []int
			for i, p := range s.Ports {
				if taken(portAt(key, address, p), ports == nil) {
					ports = append(ports, i)
				}
			}
			if len(ports) == len(s.Ports) {
				continue
			}
			kept = append(kept, address)
			for _, i := range ports {
				notAt[i] = append(notAt[i], address)
			}
		}
		return kept
	}
	s.LoadBalancerIPs = keep(KeyLoadBalancerIPs, s.LoadBalancerIPs)
	s.ExternalIPs = keep(KeyExternalIPs, s.ExternalIPs)
	for i := range s.Ports {
		p := &s.Ports[i]
		p.NotAt = NewAddressSet(append(notAt[i], p.NotAt.List()...)...)
		if taken(nodePort(KeyPorts, p.Protocol, p.NodePort), true) {
			p.NodePort = 0
		}
	}
	if taken(nodePort(KeyHealthCheckNodePort, TCP, s.HealthCheckNodePort), true) {
		s.HealthCheckNodePort = 0
	}
	return &s, lost
}
