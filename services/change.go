package services

import (
	"cmp"
	"maps"
	"reflect"
	"slices"
	"weak"
)

// Change is a service whose meaning differs between two catalogs. Before is
// nil for one that was added, After for one that was removed.
type Change struct {
	Name          Name
	Before, After *Service
}

// ChangesSince returns what differs from an earlier catalog, sorted by name. All readers
// that saw the catalog just before get the same list, and must not change it. Only one
// that has missed a step, as after a failed sync, compares the catalogs.
func (c *Catalog) ChangesSince(earlier *Catalog) (changes []Change) {
	if c != nil && earlier != nil && c.madeFrom == weak.Make(earlier) {
		return slices.Clip(c.changes)
	}
	changes = slices.Grow(changes, max(0, c.Size().Services-earlier.Size().Services))
	c.compare(earlier, func(name Name, before, after *entry) { changes = appendChange(changes, name, before, after) })
	return changes
}

// appendChange adds nothing for a service whose meaning is the same.
func appendChange(changes []Change, name Name, before, after *entry) []Change {
	if before.sum == after.sum && sameHints(before.Service, after.Service) {
		return changes
	}
	return append(changes, Change{name, before.Service, after.Service})
}

// TouchedSince names the services that are not the very same as in an earlier
// catalog. Unlike ChangesSince, it counts one that has only moved in its file.
func (c *Catalog) TouchedSince(earlier *Catalog) (names []Name) {
	c.compare(earlier, func(name Name, _, _ *entry) { names = append(names, name) })
	return names
}

// compare visits, in order, each name for which the catalogs do not share a Service.
func (c *Catalog) compare(earlier *Catalog, visit func(name Name, before, after *entry)) {
	was, now := earlier.orEmpty().entries, c.orEmpty().entries
	for c != earlier && len(was)+len(now) > 0 {
		order := cmp.Compare(len(now), len(was)) // right once either has run out
		if len(was) > 0 && len(now) > 0 {
			if was[0] == now[0] || was[0].Service == now[0].Service {
				was, now = was[1:], now[1:]
				continue
			}
			order = was[0].Name.Compare(now[0].Name)
		}
		before, after := absent, absent
		if order <= 0 {
			before, was = was[0], was[1:]
		}
		if order >= 0 {
			after, now = now[0], now[1:]
		}
		visit(cmp.Or(before.Service, after.Service).Name, before, after)
	}
}

// Equal reports whether two services are written alike, wherever they stand.
//
// A new field must be added here and to the digest, and a test fails until it is.
// Reflection would need no list, but would take most of the time of a change.
func (s *Service) Equal(o *Service) bool {
	return s == o || s.Name == o.Name &&
		s.Headless == o.Headless &&
		s.ExternalName == o.ExternalName &&
		s.HealthCheckNodePort == o.HealthCheckNodePort &&
		s.ExternalPolicy == o.ExternalPolicy &&
		s.InternalPolicy == o.InternalPolicy &&
		s.PassiveCheck == o.PassiveCheck &&
		s.Balance == o.Balance &&
		s.SourceAddress.Equal(o.SourceAddress) &&
		s.Affinity == o.Affinity &&
		s.AffinityTimeout == o.AffinityTimeout &&
		slices.Equal(s.ClusterIPs, o.ClusterIPs) &&
		slices.Equal(s.ExternalIPs, o.ExternalIPs) &&
		slices.Equal(s.LoadBalancerIPs, o.LoadBalancerIPs) &&
		slices.Equal(s.LoadBalancerSourceRanges, o.LoadBalancerSourceRanges) &&
		slices.Equal(s.AllowFrom, o.AllowFrom) &&
		slices.Equal(s.Ports, o.Ports) &&
		slices.EqualFunc(s.Endpoints, o.Endpoints, Endpoint.equal) &&
		reflect.DeepEqual(s.HealthCheck, o.HealthCheck)
}

func (e Endpoint) equal(o Endpoint) bool {
	return e.Address == o.Address &&
		e.Host == o.Host &&
		e.Node == o.Node &&
		e.Hostname == o.Hostname &&
		e.Port == o.Port &&
		e.Weight == o.Weight &&
		e.Backup == o.Backup &&
		e.HealthCheck == o.HealthCheck &&
		e.State == o.State &&
		e.Maintenance == o.Maintenance &&
		(e.Ports == nil) == (o.Ports == nil) && maps.Equal(e.Ports, o.Ports) &&
		(e.Hints == o.Hints || reflect.DeepEqual(e.Hints, o.Hints))
}
