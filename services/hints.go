package services

import (
	"cmp"
	"slices"
	"strings"
)

// Hints say whose traffic an endpoint should get, as in an EndpointSlice. They
// are no part of the revision.
type Hints struct {
	Zones []string `json:"zones,omitempty"`
	Nodes []string `json:"nodes,omitempty"`
}

func (e *Endpoint) hints() Hints {
	if e.Hints == nil {
		return Hints{}
	}
	return *e.Hints
}

func (s *Service) hasHints() bool {
	return slices.ContainsFunc(s.Endpoints, func(e Endpoint) bool { return e.Hints != nil })
}

// TargetsFrom returns the targets of a node's traffic under the Cluster policy:
// those hinted for the node, else those hinted for its zone, else all.
func (s *Service) TargetsFrom(port Port, family Family, failing ProbeSet, from *Locality) []Target {
	all := s.Targets(port, family, failing, nil)
	// Backups and draining endpoints are a last resort, wherever they are.
	if len(all) == 0 || all[0].Endpoint.rank() > 0 || all[0].Endpoint.Hints == nil {
		return all
	}
	hintedFor := func(wanted func(Hints) bool) []Target {
		return slices.DeleteFunc(slices.Clone(all), func(t Target) bool { return !wanted(t.Endpoint.hints()) })
	}
	nodes, zones := s.coverage(port, family)
	if nodes.complete {
		isHere := func(node string) bool { return SameNode(node, from.NodeName) }
		if near := hintedFor(func(h Hints) bool { return slices.ContainsFunc(h.Nodes, isHere) }); len(near) > 0 {
			return near
		}
	}
	if zones.complete && from.Zone != "" {
		if near := hintedFor(func(h Hints) bool { return slices.Contains(h.Zones, from.Zone) }); len(near) > 0 {
			return near
		}
	}
	return all
}

// coverage describes one kind of hint among the ready endpoints of a port.
type coverage struct {
	complete bool // each has one; otherwise kube-proxy ignores them all
	varied   bool
}

func (s *Service) coverage(port Port, family Family) (nodes, zones coverage) {
	var first *Endpoint
	for i := range s.Endpoints {
		e := &s.Endpoints[i]
		if _, serves := e.Serves(port); !serves || e.State != Ready || e.Backup || !family.Has(e.Address) {
			continue
		}
		if first == nil {
			first, nodes.complete, zones.complete = e, true, true
		}
		nodes.add(e.hints().Nodes, first.hints().Nodes)
		zones.add(e.hints().Zones, first.hints().Zones)
	}
	return nodes, zones
}

func (c *coverage) add(hints, first []string) {
	c.complete = c.complete && len(hints) > 0
	c.varied = c.varied || !slices.Equal(hints, first)
}

// Steering reports which kinds of hint change where some node sends the service's traffic.
func (s *Service) Steering() (byNode, byZone bool) {
	if !s.hasHints() {
		return false, false
	}
	for _, family := range Families() {
		for _, port := range s.Ports {
			// Such a port has no traffic under the Cluster policy.
			if !s.ProxiedIn(family) || s.InternalPolicy == PolicyLocal && port.NodePort == 0 && len(s.ExternalIPs)+len(s.LoadBalancerIPs) == 0 {
				continue
			}
			nodes, zones := s.coverage(port, family)
			zoned := zones.complete && zones.varied
			// Node hints that are all alike still keep that node from going by zone.
			byNode, byZone = byNode || nodes.complete && (nodes.varied || zoned), byZone || zoned
		}
	}
	return byNode, byZone
}

// steeringHints lists the hints that have an effect, to tell when they change.
func (s *Service) steeringHints() (list []string) {
	byNode, byZone := s.Steering()
	if !byNode && !byZone {
		return nil
	}
	for i := range s.Endpoints {
		e := &s.Endpoints[i]
		r := record(nil).address(e.Address).text(e.Host)
		if byNode {
			r = r.text(strings.Join(e.hints().Nodes, ","))
		}
		if byZone {
			r = r.flag(true).text(strings.Join(e.hints().Zones, ","))
		}
		list = append(list, string(r))
	}
	slices.Sort(list)
	return slices.Compact(list)
}

func sameHints(a, b *Service) bool {
	return a == b || slices.Equal(a.steeringHints(), b.steeringHints())
}

// Node returns what the sources record of the named node, which may be nothing.
// A name without a domain that fits several nodes fits none.
func (c Cluster) Node(name string) (found Node) {
	fits := func(n Node) bool { return strings.EqualFold(n.Name, name) }
	if !slices.ContainsFunc(c.Nodes, fits) {
		fits = func(n Node) bool { return SameNode(n.Name, name) }
	}
	for _, n := range c.Nodes {
		switch {
		case n.Name == "" || !fits(n):
		case found.Name != "" && !strings.EqualFold(found.Name, n.Name):
			return Node{}
		default:
			found = Node{n.Name, cmp.Or(found.Address, n.Address), cmp.Or(found.SecondAddress, n.SecondAddress), cmp.Or(found.Zone, n.Zone)}
		}
	}
	return found
}
