package merge

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/source/files"
	"stillproxy/services"
)

// clockSlack is how far ahead the clock of an export's maker may be.
const clockSlack = time.Minute

// conclude turns the placement into a catalog, and words the outcome.
func (d *Decision) conclude() *Decision {
	d.buildCatalog()
	if d.in.Reload {
		d.examineRejected()
	}
	d.Conditions = append(d.Conditions, d.layout.Conditions...)
	rejected := false
	for _, f := range d.Files {
		d.finish(f)
		d.checkAge(f)
		rejected = rejected || f.State == Rejected
	}
	// While a file is rejected, or only some sources are read, a service may just be out of sight.
	if !rejected && !d.from.options.SourcesGiven {
		d.checkOverrides()
	}
	d.chooseRanges()
	return d
}

func (d *Decision) buildCatalog() {
	var set []*services.Service
	var remove []services.Name
	for name, next := range d.changes {
		if next != nil {
			set = append(set, next.Service)
		} else {
			remove = append(remove, name)
		}
	}
	d.Catalog = d.from.Catalog
	if d.Catalog == nil || len(d.changes) > 0 {
		d.Catalog = d.Catalog.With(set, remove)
	}
	if was := d.Catalog.Cluster(); !sameRanges(was, d.cluster) || !slices.Equal(was.Nodes, d.cluster.Nodes) {
		d.Catalog = d.Catalog.WithCluster(d.cluster)
	}
}

// finish ends the decision on a file, and reports its conditions.
func (d *Decision) finish(f *File) {
	if f.isNew() {
		f.wentBack = d.checkRevision(f)
	}
	if c := cmp.Or(f.Good, f.Latest.Any()); c != nil {
		f.Format = c.Format
	}
	if (f.State == Accepted || f.State == RolledBack) && !f.Good.IsExport() && len(f.offer.problems) > 0 {
		f.State = Rejected // by rules that came after it
	}
	if d.justGone(f) {
		d.wakeAt(f.goneAt.Add(files.MoveTime))
		d.Removing = true
	}
	list := slices.Concat(asProblems(f.why), f.wentBack, d.notes[f.Path])
	if f.muted && f.Good != nil && f.Good.Document != nil {
		list = append(list, asWarnings(f.Good.Document.Warnings)...)
	}
	if len(list) > 0 {
		list = inOrder(f.Path, list, f.offer.conditions)
	} else {
		list = f.offer.conditions
	}
	d.Conditions = append(d.Conditions, list...)
	f.before = nil
}

func (d *Decision) wakeAt(t time.Time) { d.Wake = files.Earliest(d.Wake, t) }

// asProblems gives a code to the errors that lack one.
func asProblems(list []conditions.Condition) []conditions.Condition {
	list = slices.Clone(list)
	for i := range list {
		list[i].Code = cmp.Or(list[i].Code, services.Invalid)
	}
	return list
}

// asWarnings is for errors that cost an export only one of its objects, and for warnings stored without a code.
func asWarnings(list []conditions.Condition) []conditions.Condition {
	list = slices.Clone(list)
	for i, c := range list {
		if c.Code.Effect() != conditions.Note {
			list[i].Code = services.Skipped
		}
	}
	return list
}

// inOrder puts a file's conditions in the order of its lines, without repeats.
func inOrder(path string, lists ...[]conditions.Condition) []conditions.Condition {
	seen := map[conditions.Condition]bool{}
	list := slices.DeleteFunc(slices.Concat(lists...), func(c conditions.Condition) bool {
		repeat := seen[c]
		seen[c] = true
		return repeat
	})
	place := func(c conditions.Condition) int {
		if c.File != path {
			return math.MaxInt
		}
		return c.Line
	}
	slices.SortStableFunc(list, func(a, b conditions.Condition) int { return cmp.Compare(place(a), place(b)) })
	return list
}

// checkRevision warns of an export that is older than the one before.
func (d *Decision) checkRevision(f *File) []conditions.Condition {
	was, now := f.before.Good, f.Good
	if was == nil || now.Revision == 0 || now.Revision >= was.Revision {
		return nil
	}
	differs := func(next *definition) bool {
		old := d.from.active[next.Name]
		return old == nil || !old.base.Equal(next.base)
	}
	// Some formats record only their newest object, which may have been deleted.
	if now.Lineage().Revision == 0 && !slices.ContainsFunc(f.offer.definitions, differs) {
		return nil
	}
	return []conditions.Condition{services.Suspicious.In(f.Path,
		"its revision went back from %d to %d, and it is applied: unless etcd was restored, check that this is not an older export",
		was.Revision, now.Revision)}
}

// checkAge reports a stale export, or notes when that will change.
func (d *Decision) checkAge(f *File) {
	limit := d.Settings.StaleAfter
	if limit <= 0 || !f.Good.IsExport() || f.State == Rejected || f.State == RolledBack || f.Latest == nil {
		return
	}
	written := f.Latest.Modified
	message := "the export is stale: it was written at %s, and stale_after is %s: check the job that makes it"
	if credible := written.Add(-clockSlack); credible.After(d.in.Now) {
		d.wakeAt(credible)
		message = "the export may be stale: it is dated %s, in the future, and stale_after is %s: " +
			"correct the clock of this host, or of the one that makes it"
	} else if due := written.Add(limit); due.After(d.in.Now) {
		d.wakeAt(due)
		return
	}
	d.Conditions = append(d.Conditions, StaleExport.In(f.Path, message, written.Format(time.RFC3339), limit))
}

// examineRejected reports what else is wrong with files that are invalid, so
// that one run shows it all.
func (d *Decision) examineRejected() {
	claims := d.claims.Draft()
	for _, f := range d.Files {
		if f.partial == nil || f.muted {
			continue
		}
		cluster := services.Concat(&services.Document{Cluster: d.cluster}, f.partial).Cluster
		o := d.newOffer(f.Path, f.partial, false, d.rulesFor(cluster, nil))
		d.note(f.Path, o.conditions...)
		for _, next := range o.definitions {
			if holder, problem := claims.Add(next.Service); holder != nil && holder.Origin.File != f.Path {
				d.note(f.Path, problem)
			}
		}
	}
}

func (d *Decision) note(path string, list ...conditions.Condition) {
	d.notes[path] = append(d.notes[path], list...)
}

// checkOverrides warns of names that may be misspelt.
func (d *Decision) checkOverrides() {
	for _, o := range d.rules.overrides {
		if strings.Contains(o.Pattern, "*") {
			continue
		}
		if name, err := services.ParseName(o.Pattern); err == nil && d.find(name) == nil {
			at := o.Values.Origin
			c := services.Suspicious.In(at.File, "the override for %s matches no service: check the name and namespace, or remove it", o.Pattern)
			c.Line = at.Line
			d.Conditions = append(d.Conditions, c)
		}
	}
}
