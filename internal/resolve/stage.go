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
	"stillproxy/internal/plan"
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
	Catalog *services.Catalog
	// Memory has the answers. Only the first update uses its earlier endpoints.
	Memory
	Maintenance []config.Machine
	// Here is this node.
	Here          *services.Locality
	ServiceRanges []netip.Prefix
	// Previous is the last run's catalog, if it is known. Only the first update uses it.
	Previous *services.Catalog
}

// Stage keeps the served catalog up to date, at the cost of each change. The
// zero value is ready for use.
type Stage struct {
	in      Input
	targets []Target
	index   index // of those
	served  *services.Catalog
	altered map[services.Name]*altered
	// addedRules is what all host names add to the rules of the definitions.
	addedRules int
}

// altered is a service that is not served as it is defined.
type altered struct {
	*services.Service
	hosts      []string
	earlier    []services.Endpoint // see Memory
	conditions []conditions.Condition
	matched    []int // the entries of maintenance that it has endpoints of
	kept       bool  // it uses some of those while no endpoint fails
	addedRules int   // by its host names
	cutShort   bool  // there was no room for all their addresses
}

// Update returns the catalog to serve. It is the defined one itself where there
// is no host name and no maintenance.
func (st *Stage) Update(in Input) *services.Catalog {
	was, base := st.in, st.served
	st.in = in
	if st.altered == nil {
		st.altered = map[services.Name]*altered{}
		was.Catalog = in.Previous
	} else {
		in.Earlier = nil
	}
	// since is the catalog whose services need no second look, unless their answers have changed.
	since := was.Catalog
	if st.followMaintenance() || base == nil || !slices.Equal(in.ServiceRanges, was.ServiceRanges) {
		since, base = nil, in.Catalog
	}
	touched := in.Catalog.TouchedSince(since)
	for name, a := range st.altered {
		newAnswer := slices.ContainsFunc(a.hosts, func(host string) bool { return !in.Answers.same(was.Answers, host) })
		if since == nil || newAnswer || a.cutShort && in.Catalog != since {
			touched = append(touched, name)
		}
	}
	if len(touched) == 0 && in.Catalog == since {
		return st.served
	}

	var set []*services.Service
	var remove []services.Name
	slices.SortFunc(touched, services.Name.Compare)
	for _, name := range slices.Compact(touched) {
		earlier := in.Earlier[name]
		if a := st.altered[name]; a != nil {
			earlier = a.earlier
			st.addedRules -= a.addedRules
			delete(st.altered, name)
		}
		if s := was.Catalog.Find(name); s != nil && earlier == nil {
			earlier = s.Endpoints
		}
		if s := in.Catalog.Find(name); s != nil {
			set = append(set, st.alter(s, earlier))
		} else {
			remove = append(remove, name)
		}
	}
	st.served = in.Catalog
	if len(st.altered) > 0 {
		st.served = base.With(set, remove).WithCluster(in.Catalog.Cluster())
	}
	return st.served
}

// followMaintenance looks up the machines of that setting, and reports whether they have changed.
func (st *Stage) followMaintenance() bool {
	before := st.targets
	known := map[config.Machine]Target{}
	for _, t := range before {
		known[t.Machine] = t
	}
	st.targets, st.index = targetsOf(st.in.Maintenance, st.in.Catalog.Cluster(), st.in.Here)
	for i, t := range st.targets {
		st.targets[i].Seen, st.targets[i].SeenAsNode = slices.Clip(known[t.Machine].Seen), known[t.Machine].SeenAsNode
	}
	return !slices.EqualFunc(before, st.targets, Target.equal)
}

// entriesOf returns the entries of maintenance that an endpoint is on.
func (st *Stage) entriesOf(e *services.Endpoint) []int {
	entries := slices.Concat(st.index.candidates(e.Node, e.Address), st.index.byLabel[firstLabel(e.Host)])
	return slices.DeleteFunc(entries, func(i int) bool { return !st.targets[i].Has(e) })
}

// alter returns a service as it is served, and records it if that is not as it is defined.
func (st *Stage) alter(s *services.Service, earlier []services.Endpoint) *services.Service {
	hosts := hostsOf(s.Endpoints)
	marked := func(e services.Endpoint) bool { return len(st.entriesOf(&e)) > 0 }
	if len(hosts) == 0 && (len(st.targets) == 0 || !slices.ContainsFunc(s.Endpoints, marked)) {
		return s
	}
	a := &altered{Service: new(*s), hosts: hosts}
	if len(hosts) > 0 {
		a.expand(st.limitRules(a, earlier), earlier, st.in.ServiceRanges)
	}
	a.Endpoints = slices.Clone(a.Endpoints)
	for i := range a.Endpoints {
		e := &a.Endpoints[i]
		e.Maintenance = false
		for _, j := range st.entriesOf(e) {
			t := &st.targets[j]
			e.Maintenance = true
			a.matched = append(a.matched, j)
			t.SeenAsNode = t.SeenAsNode || t.named(e.Node)
			if t.Name != "" && e.Address.IsValid() && !slices.Contains(t.Seen, e.Address) {
				t.Seen = append(t.Seen, e.Address)
			}
		}
	}
	a.kept = a.keeps(nil)
	st.altered[s.Name] = a
	return a.Service
}

// keeps reports whether endpoints in maintenance are in use.
func (a *altered) keeps(failing services.ProbeSet) bool {
	return len(a.matched) > 0 && slices.ContainsFunc(plan.InUse(a.Service, failing, nil), func(e *services.Endpoint) bool { return e.Maintenance })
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
		for _, host := range a.hosts {
			if _, known := st.in.Answers[host]; !known {
				return true
			}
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
