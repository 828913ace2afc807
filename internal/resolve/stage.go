// Package resolve turns the catalog that the files define into the one that is
// served: host names become addresses, and endpoints in maintenance are marked.
// The daemon and every command use it. The revision is that of the definitions.
package resolve

import (
	"net/netip"
	"slices"
	"strings"

	"stillproxy/internal/conditions"
	"stillproxy/internal/config"
	"stillproxy/services"
)

var (
	// A name without addresses is a problem only if the service has no other endpoint, or keeps its earlier ones.
	nameUnresolved     = conditions.Define("host-name-unresolved", conditions.Stale)
	nameInvalid        = conditions.Define("host-name-invalid", conditions.Stale)
	nameWarning        = conditions.Define("host-name", conditions.Note)
	maintenanceIgnored = conditions.Define("maintenance", conditions.Note)
)

// Input is all that the served catalog depends on.
type Input struct {
	Catalog     *services.Catalog
	Answers     Answers
	Maintenance []config.Machine
	// Here is this node.
	Here          *services.Locality
	ServiceRanges []netip.Prefix
	// Earlier is what an earlier run stored. Only the first update uses it.
	Earlier Earlier
	// LastRun, if set, gives the endpoints that an earlier run left a service
	// with. It is asked where no others that work are known.
	LastRun func(services.Name) []services.Endpoint
}

// Stage keeps the served catalog up to date, at the cost of each change. The
// zero value is ready for use.
type Stage struct {
	in      Input
	targets []Target
	served  *services.Catalog
	altered map[services.Name]*altered
	// addedRules is what all host names add to the rules of the definitions.
	addedRules int
}

// altered is a service that is not served as it is defined.
type altered struct {
	*services.Service
	hosts      []string
	earlier    []services.Endpoint // see Earlier
	conditions []conditions.Condition
	matched    []int // the entries of maintenance that it has endpoints of
	kept       bool  // it uses some of those while no endpoint fails
	addedRules int   // by its host names
	cutShort   bool  // there was no room for all their addresses
}

// Update returns the catalog to serve. It is the defined one itself where there
// is no host name and no maintenance.
func (st *Stage) Update(in Input) *services.Catalog {
	targets := make([]Target, len(in.Maintenance))
	for i, m := range in.Maintenance {
		targets[i] = TargetOf(m, in.Catalog.Cluster(), in.Here)
		if j := slices.IndexFunc(st.targets, func(t Target) bool { return t.Machine == m }); j >= 0 {
			targets[i].Seen, targets[i].SeenAsNode = st.targets[j].Seen, st.targets[j].SeenAsNode
		}
	}
	was, base, before := st.in, st.served, st.in.Catalog
	if st.altered == nil || !slices.EqualFunc(targets, st.targets, Target.equal) || !slices.Equal(in.ServiceRanges, was.ServiceRanges) {
		was.Catalog, base = nil, in.Catalog
	}
	touched := in.Catalog.TouchedSince(was.Catalog)
	for name, a := range st.altered {
		mayFit := a.cutShort && in.Catalog != was.Catalog
		if was.Catalog == nil || mayFit || slices.ContainsFunc(a.hosts, func(host string) bool { return !in.Answers.same(was.Answers, host) }) {
			touched = append(touched, name)
		}
	}
	if st.in, st.targets = in, targets; len(touched) == 0 && in.Catalog == was.Catalog && st.served != nil {
		return st.served
	}
	if st.altered == nil {
		st.altered = map[services.Name]*altered{}
	}
	var set []*services.Service
	var remove []services.Name
	slices.SortFunc(touched, services.Name.Compare)
	for _, name := range slices.Compact(touched) {
		var earlier []services.Endpoint
		if a := st.altered[name]; a != nil && len(a.hosts) > 0 {
			earlier = a.earlier
		} else if s := before.Find(name); s != nil {
			earlier = s.Endpoints
		} else if before == nil {
			earlier = in.Earlier[name]
		}
		if a := st.altered[name]; a != nil {
			st.addedRules -= a.addedRules
		}
		delete(st.altered, name)
		if s := in.Catalog.Find(name); s == nil {
			remove = append(remove, name)
		} else if a := st.alter(s, earlier); a != nil {
			st.altered[name], set = a, append(set, a.Service)
		} else {
			set = append(set, s)
		}
	}
	if st.served = in.Catalog; len(st.altered) > 0 {
		st.served = base.WithCluster(in.Catalog.Cluster()).With(set, remove)
	}
	return st.served
}

// alter returns nil for a service that is served as it is defined.
func (st *Stage) alter(s *services.Service, earlier []services.Endpoint) *altered {
	hosts := hostsOf(s.Endpoints)
	if len(hosts) == 0 && !slices.ContainsFunc(st.targets, func(t Target) bool { return t.inService(s) }) {
		return nil
	}
	a := &altered{Service: new(*s), hosts: hosts}
	if len(hosts) > 0 {
		a.expand(st.fit(a, earlier), earlier)
	}
	a.Endpoints = slices.Clone(a.Endpoints)
	for i := range a.Endpoints {
		e := &a.Endpoints[i]
		e.Maintenance = false
		for j, t := range st.targets {
			if t.Has(e) {
				e.Maintenance, a.matched = true, append(a.matched, j)
				st.targets[j].SeenAsNode = t.SeenAsNode || t.named(e.Node)
				if t.Name != "" && e.Address.IsValid() && !slices.Contains(t.Seen, e.Address) {
					st.targets[j].Seen = append(t.Seen, e.Address)
				}
			}
		}
	}
	a.kept = a.keeps(nil)
	return a
}

// keeps reports whether endpoints in maintenance are in use.
func (a *altered) keeps(failing services.ProbeSet) bool {
	return len(a.matched) > 0 && slices.ContainsFunc(InUse(a.Service, failing, nil), func(e *services.Endpoint) bool { return e.Maintenance })
}

// Hosts returns the host names that the services use.
func (st *Stage) Hosts() (hosts []string) {
	for _, a := range st.altered {
		hosts = append(hosts, a.hosts...)
	}
	slices.Sort(hosts)
	return slices.Compact(hosts)
}

// Pending reports whether some host name awaits its first lookup.
func (st *Stage) Pending() bool {
	for _, a := range st.altered {
		if st.in.Answers.lacks(a.hosts) {
			return true
		}
	}
	return false
}

// Maintenance returns the entries of that setting. The caller must not change them.
func (st *Stage) Maintenance() []Target { return st.targets }

// InMaintenance reports whether this node itself is.
func (st *Stage) InMaintenance() bool {
	return slices.ContainsFunc(st.targets, func(t Target) bool { return t.IsNode(st.in.Here) })
}

// Conditions returns what went wrong with names and maintenance. others are further
// nodes that an entry of maintenance may mean.
func (st *Stage) Conditions(failing services.Failing, others ...services.Locality) (all []conditions.Condition) {
	matched := make([]bool, len(st.targets))
	for name, a := range st.altered {
		all = append(all, a.conditions...)
		for _, i := range a.matched {
			matched[i] = true
		}
		if set := failing[name]; len(set) == 0 && a.kept || len(set) > 0 && a.keeps(set) {
			all = append(all, maintenanceIgnored.Of(a.Problem(services.KeyEndpoints,
				"its endpoints in maintenance still get traffic, as it has no other usable one: add an endpoint"))...)
		}
	}
	slices.SortStableFunc(all, func(a, b conditions.Condition) int { return strings.Compare(a.Service, b.Service) })
	for i, t := range st.targets {
		isOther := slices.ContainsFunc(others, func(l services.Locality) bool { return t.IsNode(&l) })
		if !matched[i] && len(t.Seen) == 0 && !t.IsNode(st.in.Here) && !t.recorded && !isOther {
			all = append(all, maintenanceIgnored.New(
				"maintenance: %s matches no endpoint and no known node: correct it, or remove it", t))
		}
	}
	return all
}
