package merge

import (
	"maps"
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
	*services.Service                   // with the overrides
	base              *services.Service // as written
	file              string
	exported          bool
	partial           bool      // it lacks what a conflict has cost it
	since             time.Time // when its name became active
	soundUnder        *rules    // the rules that found no problem or warning in it, if any
}

// offer is what a document comes to under some rules. It never changes.
type offer struct {
	document    *services.Document
	rules       *rules
	definitions []*definition
	endpoints   int
	// invalid names the other services that the document has.
	invalid    []services.Name
	problems   []conditions.Condition
	conditions []conditions.Condition // the problems and the warnings
}

// makeOffers gives every file its document and its offer. An offer is worked out
// only for a document or rules that are new, so an unchanged file costs nothing.
func (d *Decision) makeOffers() {
	d.joinExports()
	var clusters []*services.Document
	for _, f := range d.Files {
		if f.document != nil {
			clusters = append(clusters, &services.Document{Cluster: f.document.Cluster})
		}
	}
	d.cluster, d.rules = services.Concat(clusters...).Cluster, d.from.rules
	if d.settings != d.from.settings || d.rules == nil || !sameRanges(d.cluster, d.from.cluster) {
		d.rules = d.rulesFor(d.cluster, d.rules)
	}
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for _, f := range d.Files {
		fits := func(o *offer) bool { return o.document == f.document && o.rules == d.rules }
		switch {
		case f.document == nil || f.gone():
			f.offer = noFile.offer
		case fits(f.before.offer):
			f.offer = f.before.offer
		case !fits(f.offer):
			group.Go(func() error {
				f.offer = d.newOffer(f.Path, f.document, f.Good.IsExport(), d.rules)
				return nil
			})
		}
	}
	_ = group.Wait()
}

// joinExports gives every file its document. The endpoints of a service in one
// export may stand in another.
func (d *Decision) joinExports() {
	var exports []*kube.Objects
	earlier := map[*kube.Objects]*services.Document{}
	changed := false
	for _, f := range d.Files {
		f.document = nil
		if f.objects != nil {
			exports, f.document = append(exports, f.objects), f.before.document
		} else if f.Good != nil && !f.muted {
			f.document = f.Good.Document
		}
		if f.before.objects != nil && f.before.document != nil {
			earlier[f.before.objects] = f.before.document
		}
		changed = changed || f.objects != f.before.objects || f.objects != nil && f.document == nil
	}
	if !changed {
		return
	}
	documents := kube.Rejoin(exports, earlier)
	for _, f := range d.Files {
		if f.objects != nil {
			f.document, documents = documents[0], documents[1:]
		}
	}
}

func sameRanges(a, b services.Cluster) bool {
	return slices.Equal(a.ServiceCIDRs, b.ServiceCIDRs) && slices.Equal(a.AddedCIDRs, b.AddedCIDRs)
}

func (d *Decision) newOffer(path string, document *services.Document, isExport bool, r *rules) *offer {
	o := &offer{document: document, rules: r, definitions: make([]*definition, 0, len(document.Services))}
	allWarnings := slices.Clip(document.Warnings)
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
			ruleCount += next.Rules()
			if ruleCount > services.MaxRules {
				o.problems = append(o.problems, next.PastMaxRules(ruleCount))
				for _, rest := range document.Services[i:] {
					o.invalid = append(o.invalid, rest.Name)
				}
				break
			}
			if holder, problem := own.Add(next.Service); holder != nil {
				problems = append(problems, problem)
			}
		}
		allWarnings = append(allWarnings, warnings...)
		if len(problems) == 0 {
			o.definitions = append(o.definitions, next)
			o.endpoints += len(next.Endpoints)
			continue
		}
		o.invalid = append(o.invalid, base.Name)
		// What an override breaks is the operator's to fix, and so a problem.
		if asWritten, _ := next.base.ValidateIn(r.ranges, r.protected); isExport && len(asWritten) > 0 {
			allWarnings = append(allWarnings, problems...)
		} else {
			o.problems = append(o.problems, problems...)
		}
	}
	if isExport {
		o.invalid = append(o.invalid, droppedWithWarning(document)...)
		o.problems = append(o.problems, r.misfit(path, o)...)
	}
	o.conditions = inOrder(path, asProblems(o.problems), asWarnings(allWarnings))
	return o
}

// define returns the active definition if it is the same, so that later stages see no change.
func (d *Decision) define(base *services.Service, path string, exported bool, r *rules) (next *definition, problems, warnings []conditions.Condition) {
	old, since := d.from.active[base.Name], d.in.Now
	if old != nil {
		since = old.since
	}
	same := old != nil && !old.partial && old.file == path && old.exported == exported && identical(old.base, base)
	if same && old.soundUnder == r {
		return old, nil, nil
	}
	if same {
		base = old.base
	}
	service, problems, warnings := r.apply(base)
	if same && identical(old.Service, service) {
		return old, problems, warnings
	}
	next = &definition{Service: service, base: base, file: path, exported: exported, since: since}
	if len(problems)+len(warnings) == 0 {
		next.soundUnder = r
	}
	return next, problems, warnings
}

// identical counts lines too, as status and messages quote them. A service that has
// only moved in its file gets a new pointer, and is no change between two catalogs.
func identical(a, b *services.Service) bool {
	return a == b || sameOrigin(a.Origin, b.Origin) && a.Equal(b)
}

func sameOrigin(a, b services.Origin) bool {
	return a.File == b.File && a.Line == b.Line && slices.Equal(a.Keys, b.Keys) && slices.EqualFunc(a.Overrides, b.Overrides, sameOrigin)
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
