// Package plan says what a packet must meet on this host: for each service
// port its frontends, weighted targets, policies, allowed sources and affinity.
// Policy is decided here, once, and each back end only spells it. The package
// knows no rule syntax, and does no input or output.
package plan

import (
	"iter"
	"maps"
	"net/netip"
	"reflect"
	"slices"

	"stillproxy/services"
)

// Plan is what one address family should do. It never changes. A service's
// part is worked out when it is asked for, so a Plan costs nothing to make or keep.
type Plan struct {
	Family  services.Family
	Host    *Host
	Catalog *services.Catalog
	Failing services.Failing
}

// New returns the plan for a catalog of valid services on a host.
func New(family services.Family, catalog *services.Catalog, failing services.Failing, host Host) *Plan {
	return &Plan{family, host.in(family), catalog, failing}
}

// Services yields each service that has rules in the family, by name.
func (p *Plan) Services() iter.Seq[*Service] {
	return func(yield func(*Service) bool) {
		for _, definition := range p.Catalog.Services() {
			if s := p.Service(definition); s != nil && !yield(s) {
				return
			}
		}
	}
}

// Delta is the way from one plan to another.
type Delta struct {
	// From is nil when nothing is known of what came before. Services is then
	// empty, and all of To is news.
	From, To *Plan
	Services []Change // by name
}

// Change is a service that packets meet differently. Before is nil for one
// that was added, After for one that was removed.
type Change struct {
	Name          services.Name
	Before, After *Service
}

// HostChanged reports whether what belongs to no service may differ.
func (d Delta) HostChanged() bool { return d.From == nil || !d.From.Host.sameBeyondPods(d.To.Host) }

// Since returns the way from an earlier plan, which may be nil. With the same
// host it costs as much as the change.
func (p *Plan) Since(from *Plan) Delta {
	d := Delta{From: from, To: p}
	if from == nil {
		return d
	}
	names := p.touchedByHost(from.Host)
	for _, change := range p.Catalog.ChangesSince(from.Catalog) {
		names = append(names, change.Name)
	}
	for _, failing := range []services.Failing{from.Failing, p.Failing} {
		for name := range failing {
			if !maps.Equal(from.Failing[name], p.Failing[name]) {
				names = append(names, name)
			}
		}
	}
	slices.SortFunc(names, services.Name.Compare)
	for _, name := range slices.Compact(names) {
		before, after := from.Service(from.Catalog.Find(name)), p.Service(p.Catalog.Find(name))
		if !reflect.DeepEqual(before, after) {
			d.Services = append(d.Services, Change{name, before, after})
		}
	}
	return d
}

// touchedByHost names the services whose part may depend on how the hosts differ.
func (p *Plan) touchedByHost(was *Host) (names []services.Name) {
	now := p.Host
	onlyPods := was.sameBeyondPods(now)
	if onlyPods && slices.Equal(was.Attached, now.Attached) {
		return nil
	}
	moved := slices.DeleteFunc(slices.Concat(was.Attached, now.Attached), func(r netip.Prefix) bool {
		return slices.Contains(was.Attached, r) && slices.Contains(now.Attached, r)
	})
	for _, s := range p.Catalog.Services() {
		if !onlyPods || slices.ContainsFunc(s.Endpoints, func(e services.Endpoint) bool { return services.InRanges(moved, e.Address) }) {
			names = append(names, s.Name)
		}
	}
	return names
}
