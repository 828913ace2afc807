package merge

import (
	"cmp"
	"maps"
	"reflect"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"stillproxy/internal/conditions"
	"stillproxy/services"
	"stillproxy/services/kube"
)

// definition is a service as one file defines it. It never changes.
type definition struct {
	base     *services.Service // as written
	service  *services.Service // with the overrides
	file     string
	exported bool
	since    time.Time // when its name became active
}

// offer is what a document comes to under some rules. It never changes.
type offer struct {
	document    *services.Document
	rules       *rules
	definitions []*definition
	endpoints   int
	// invalid names the other services that the document has.
	invalid            []services.Name
	problems, warnings []conditions.Condition
}

// makeOffers gives every file its document and its offer, and works out only those not known yet.
func (d *Decision) makeOffers() {
	d.joinExports()
	d.cluster, d.rules = d.from.cluster, d.from.rules
	for f := range d.drafts() {
		if !sameCluster(clusterOf(f.document), clusterOf(f.before.document)) {
			d.cluster = gatherCluster(d.Files)
			break
		}
	}
	if d.settings != d.from.settings || d.rules == nil || !sameRanges(d.cluster, d.from.cluster) {
		d.rules = d.rulesFor(d.cluster, d.rules)
	}
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	var last func() error // runs here, so that a lone change starts no goroutine
	for i, f := range d.Files {
		if f.before == nil && d.rules == d.from.rules {
			continue
		}
		f = d.edit(i)
		fits := func(o *offer) bool { return o.document == f.document && o.rules == d.rules }
		switch {
		case f.document == nil || f.gone():
			f.offer = noFile.offer
		case fits(f.before.offer):
			f.offer = f.before.offer
		case !fits(f.offer):
			if last != nil {
				group.Go(last)
			}
			last = func() error { f.offer = d.newOffer(f.Path, f.document, f.Good.IsExport(), d.rules); return nil }
		}
	}
	if last != nil {
		_, _ = last(), group.Wait()
	}
}

// joinExports gives every file its document. The endpoints of a service in one
// export may stand in another.
func (d *Decision) joinExports() {
	changed := false
	for f := range d.drafts() {
		switch f.document = nil; {
		case f.objects != nil:
			f.document = f.before.document
		case f.Good != nil && !f.entry.Muted:
			f.document = f.Good.Document
		}
		changed = changed || f.objects != f.before.objects || d.rules != nil && f.objects != nil
	}
	if !changed {
		return
	}
	earlier := map[*kube.Objects]*services.Document{}
	for _, f := range d.from.Files {
		if f.objects != nil {
			earlier[f.objects] = f.document
		}
	}
	var places []int
	var exports []*kube.Objects
	for i, f := range d.Files {
		if f.objects != nil {
			places, exports = append(places, i), append(exports, f.objects)
		}
	}
	for i, document := range kube.Rejoin(exports, earlier) {
		if document != d.Files[places[i]].document {
			d.edit(places[i]).document = document
		}
	}
}

func clusterOf(document *services.Document) services.Cluster {
	if document == nil {
		return services.Cluster{}
	}
	return document.Cluster
}

func gatherCluster(list []*File) (all services.Cluster) {
	for _, f := range list {
		c := clusterOf(f.document)
		all.ServiceCIDRs, all.AddedCIDRs, all.Nodes = append(all.ServiceCIDRs, c.ServiceCIDRs...), append(all.AddedCIDRs, c.AddedCIDRs...), append(all.Nodes, c.Nodes...)
	}
	slices.SortFunc(all.Nodes, func(a, b services.Node) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), a.Address.Compare(b.Address))
	})
	return services.Cluster{ServiceCIDRs: services.SortedRanges(all.ServiceCIDRs), AddedCIDRs: services.SortedRanges(all.AddedCIDRs), Nodes: slices.Compact(all.Nodes)}
}

func sameRanges(a, b services.Cluster) bool {
	return slices.Equal(a.ServiceCIDRs, b.ServiceCIDRs) && slices.Equal(a.AddedCIDRs, b.AddedCIDRs)
}

func sameCluster(a, b services.Cluster) bool {
	return sameRanges(a, b) && slices.Equal(a.Nodes, b.Nodes)
}

func (d *Decision) newOffer(path string, document *services.Document, isExport bool, r *rules) *offer {
	o := &offer{document: document, rules: r, definitions: make([]*definition, 0, len(document.Services)), warnings: slices.Clip(document.Warnings)}
	// Conflicts within an export are settled like those between files, so that
	// the active definition wins. Otherwise they make the file invalid.
	var own services.Claims
	ruleCount := 0
	for i, base := range document.Services {
		next, problems, warnings := d.define(base, path, isExport, r)
		if next.base != base {
			document.Services[i] = next.base // it is equal, and one copy is enough
		}
		if len(problems) > 0 && isExport {
			if rest, skipped := r.trim(base); rest != base {
				next, problems, warnings = d.define(rest, path, isExport, r)
				warnings = append(warnings, skipped...)
			}
		}
		if len(problems) == 0 && !isExport {
			// A service file that is too large by itself is refused before its claims take the memory.
			ruleCount += next.service.Rules()
			if ruleCount > services.MaxRules {
				o.problems = append(o.problems, next.service.PastMaxRules(ruleCount))
				for _, rest := range document.Services[i:] {
					o.invalid = append(o.invalid, rest.Name)
				}
				break
			}
			if holder, problem := own.Add(next.service); holder != nil {
				problems = append(problems, problem)
			}
		}
		o.warnings = append(o.warnings, warnings...)
		if len(problems) == 0 {
			o.definitions = append(o.definitions, next)
			o.endpoints += len(next.service.Endpoints)
			continue
		}
		o.invalid = append(o.invalid, base.Name)
		// What an override breaks is the operator's to fix, and so a problem.
		if asWritten, _ := next.base.ValidateIn(r.ranges, r.protected); isExport && len(asWritten) > 0 {
			o.warnings = append(o.warnings, problems...)
		} else {
			o.problems = append(o.problems, problems...)
		}
	}
	if isExport {
		o.invalid = append(o.invalid, droppedWithWarning(document)...)
		o.problems = append(o.problems, r.misfit(path, o)...)
	}
	return o
}

// define returns the active definition if it is the same, so that later stages see no change.
func (d *Decision) define(base *services.Service, path string, exported bool, r *rules) (next *definition, problems, warnings []conditions.Condition) {
	old, since := d.from.active[base.Name], d.in.Now
	if old != nil {
		since = old.since
	}
	same := old != nil && old.file == path && old.exported == exported && identical(old.base, base)
	if same {
		base = old.base
	}
	service, problems, warnings := r.apply(base)
	if same && identical(old.service, service) {
		return old, problems, warnings
	}
	return &definition{base, service, path, exported, since}, problems, warnings
}

// identical counts lines too, as status and messages quote them. A service that has
// only moved in its file gets a new pointer, and is no change between two catalogs.
func identical(a, b *services.Service) bool {
	return a == b || sameOrigin(a.Origin, b.Origin) && sameMeaning(a, b)
}

func sameOrigin(a, b services.Origin) bool {
	return a.File == b.File && a.Line == b.Line && slices.Equal(a.Keys, b.Keys) && slices.EqualFunc(a.Overrides, b.Overrides, sameOrigin)
}

// sameMeaning is spelt out, as reflection would take most of the time of a change.
func sameMeaning(a, b *services.Service) bool {
	return a.Name == b.Name && a.Headless == b.Headless && a.ExternalName == b.ExternalName && a.HealthCheckNodePort == b.HealthCheckNodePort &&
		a.ExternalPolicy == b.ExternalPolicy && a.InternalPolicy == b.InternalPolicy && a.Affinity == b.Affinity && a.AffinityTimeout == b.AffinityTimeout &&
		slices.Equal(a.ClusterIPs, b.ClusterIPs) && slices.Equal(a.ExternalIPs, b.ExternalIPs) && slices.Equal(a.LoadBalancerIPs, b.LoadBalancerIPs) &&
		slices.Equal(a.LoadBalancerSourceRanges, b.LoadBalancerSourceRanges) && slices.Equal(a.AllowFrom, b.AllowFrom) && slices.Equal(a.Ports, b.Ports) &&
		reflect.DeepEqual(a.HealthCheck, b.HealthCheck) && slices.EqualFunc(a.Endpoints, b.Endpoints, func(a, b services.Endpoint) bool {
		return a.Address == b.Address && a.Host == b.Host && a.Node == b.Node && a.Hostname == b.Hostname && a.Port == b.Port && a.Weight == b.Weight &&
			a.Backup == b.Backup && a.State == b.State && a.Maintenance == b.Maintenance && (a.Ports == nil) == (b.Ports == nil) && maps.Equal(a.Ports, b.Ports) &&
			(a.Hints == b.Hints || reflect.DeepEqual(a.Hints, b.Hints))
	})
}

// droppedWithWarning returns the services that an export has, but that were
// found invalid when they were joined with their endpoints.
func droppedWithWarning(document *services.Document) []services.Name {
	named := map[services.Name]bool{}
	for _, w := range document.Warnings {
		if name, err := services.ParseName(w.Service); err == nil {
			named[name] = true
		}
	}
	if len(named) == 0 {
		return nil
	}
	for _, s := range document.Services {
		delete(named, s.Name)
	}
	return slices.SortedFunc(maps.Keys(named), services.Name.Compare)
}
