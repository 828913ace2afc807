package merge

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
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
	d.report(slices.Concat(d.blocks, d.layout.Problems), d.layout.Warnings)
	if d.in.Reload {
		d.examineRejected()
	}
	rejected := false
	for _, f := range d.Files {
		if f.before != nil {
			d.finish(f)
		}
		rejected = rejected || f.State == Rejected
		d.report(slices.Concat(f.problems, d.checkAge(f)), f.warnings)
	}
	// While a file is rejected, or only some sources are read, a service may just be out of sight.
	if !rejected && !d.from.options.SourcesGiven {
		d.report(nil, d.idleOverrides())
	}
	d.chooseRanges()
	return d
}

// report adds conditions. Whatever a parser called them, it matters here whether they are problems or warnings.
func (d *Decision) report(problems, warnings []conditions.Condition) {
	for _, c := range problems {
		if c.Code == "" || c.Code.Effect() == conditions.Note {
			c.Code = services.Invalid
		}
		d.Conditions = append(d.Conditions, c)
	}
	for _, c := range warnings {
		switch c.Code {
		case "":
			c.Code = services.Suspicious
		case services.Invalid:
			c.Code = services.Skipped
		case services.Conflict:
			c.Code = services.ExportConflict
		}
		d.Conditions = append(d.Conditions, c)
	}
}

func (d *Decision) buildCatalog() {
	var set []*services.Service
	var remove []services.Name
	for name, next := range d.changes {
		if next != nil {
			set = append(set, next.service)
		} else {
			remove = append(remove, name)
		}
	}
	d.Catalog = d.from.Catalog
	if d.Catalog == nil {
		d.Catalog = services.NewCatalog(set, d.cluster, nil)
	} else if len(d.changes) > 0 {
		d.Catalog = d.Catalog.With(set, remove)
	}
	if !sameCluster(d.cluster, d.Catalog.Cluster()) {
		d.Catalog = d.Catalog.WithCluster(d.cluster)
	}
}

// finish turns a draft into a file that never changes.
func (d *Decision) finish(f *File) {
	if f.isNew() {
		f.wentBack = d.checkRevision(f)
	}
	if c := f.Good; c != nil {
		f.Format = c.Format
	} else if f.Latest != nil && f.Latest.Content != nil {
		f.Format = f.Latest.Content.Format
	}
	if f.State == Accepted && !f.Good.IsExport() && len(f.offer.problems) > 0 {
		f.State = Rejected // by rules that came after it
	}
	if d.justGone(f) {
		d.Wake = files.Earliest(d.Wake, f.goneAt.Add(files.MoveTime))
	}
	if f.entry.Muted && f.Good != nil && f.Good.Document != nil {
		f.warnings = append(f.warnings, f.Good.Document.Warnings...)
	}
	f.problems = f.sorted(slices.Concat(f.errors, f.problems, f.offer.problems))
	f.warnings = f.sorted(slices.Concat(f.wentBack, f.warnings, f.offer.warnings))
	f.before = nil
}

// MayHaveHad is for a start without last good content. Of the services that the kernel has, it
// counts those that no file defines, if there is a file that may have held them and is invalid,
// missing or emptied. Otherwise the count is zero.
func (o *Outcome) MayHaveHad(inKernel []services.Name) (path string, count int) {
	unknown := setOf(inKernel)
	maps.DeleteFunc(unknown, func(name services.Name, _ bool) bool { return o.Catalog.Find(name) != nil })
	if len(unknown) == 0 {
		return "", 0
	}
	export, exported := "", false
	for _, f := range o.Files {
		if f.Good == nil && !f.gone() || slices.ContainsFunc(f.offer.invalid, func(name services.Name) bool { return unknown[name] }) {
			return f.Path, len(unknown)
		}
		if f.Good.IsExport() {
			export = f.Path
			exported = exported || slices.ContainsFunc(f.offer.definitions, func(d *definition) bool { return !slices.Contains(builtIn, d.base.Name) })
		}
	}
	emptied := o.Catalog.Size().Services == 0 || export != "" && !exported
	if !emptied || len(unknown) < FewestEmptied || o.Settings.MaxRemoval >= 1 {
		return "", 0
	}
	return cmp.Or(export, o.Files[0].Path), len(unknown)
}

// checkRevision warns of an export that is older than the one before.
func (d *Decision) checkRevision(f *File) []conditions.Condition {
	was, now := f.before.Good, f.Good
	if was == nil || now.Revision == 0 || now.Revision >= was.Revision {
		return nil
	}
	// Some formats record only their newest object, which may have been deleted.
	if now.Lineage().Revision == 0 {
		if !slices.ContainsFunc(f.offer.definitions, func(next *definition) bool {
			old := d.from.active[next.base.Name]
			return old == nil || !sameMeaning(old.base, next.base)
		}) {
			return nil
		}
	}
	return []conditions.Condition{{File: f.Path, Message: fmt.Sprintf(
		"its revision went back from %d to %d, and it is applied: unless etcd was restored, check that this is not an older export", was.Revision, now.Revision)}}
}

// sorted puts a file's messages in the order of its lines, without repeats.
func (f *File) sorted(list []conditions.Condition) []conditions.Condition {
	if len(list) < 2 {
		return list
	}
	seen := make(map[conditions.Condition]bool, len(list))
	list = slices.DeleteFunc(list, func(p conditions.Condition) bool {
		repeat := seen[p]
		seen[p] = true
		return repeat
	})
	place := func(p conditions.Condition) int {
		if p.File != f.Path {
			return math.MaxInt
		}
		return p.Line
	}
	slices.SortStableFunc(list, func(a, b conditions.Condition) int { return cmp.Compare(place(a), place(b)) })
	return list
}

// checkAge returns the problem of a stale export, or notes when that will change.
func (d *Decision) checkAge(f *File) []conditions.Condition {
	limit := d.Settings.StaleAfter
	if limit <= 0 || !f.Good.IsExport() || f.State == Rejected || f.Latest == nil {
		return nil
	}
	written := f.Latest.Modified
	message := "the export is stale: it was written at %s, and stale_after is %s: check the job that makes it"
	if credible := written.Add(-clockSlack); credible.After(d.in.Now) {
		d.Wake = files.Earliest(d.Wake, credible)
		message = "the export may be stale: it is dated %s, in the future, and stale_after is %s: correct the clock of this host, or of the one that makes it"
	} else if due := written.Add(limit); due.After(d.in.Now) {
		d.Wake = files.Earliest(d.Wake, due)
		return nil
	}
	return []conditions.Condition{{File: f.Path, Code: StaleExport, Message: fmt.Sprintf(message, written.Format(time.RFC3339), limit)}}
}

// examineRejected reports what else is wrong with files that are invalid, so
// that one run shows it all.
func (d *Decision) examineRejected() {
	claims := d.claims.Draft()
	for f := range d.drafts() {
		if f.partial == nil || f.entry.Muted {
			continue
		}
		cluster := gatherCluster([]*File{{document: &services.Document{Cluster: d.cluster}}, {document: f.partial}})
		o := d.newOffer(f.Path, f.partial, false, d.rulesFor(cluster, nil))
		f.problems, f.warnings = append(f.problems, o.problems...), append(f.warnings, o.warnings...)
		for _, next := range o.definitions {
			if holder, problem := claims.Add(next.service); holder != nil && holder.Origin.File != f.Path {
				f.problems = append(f.problems, problem)
			}
		}
	}
}

// idleOverrides warns of names that may be misspelt.
func (d *Decision) idleOverrides() (warnings []conditions.Condition) {
	for _, pattern := range slices.Sorted(maps.Keys(d.rules.exact)) {
		if name, err := services.ParseName(pattern); err == nil && d.find(name) == nil {
			at := d.rules.exact[pattern].Values.Origin
			warnings = append(warnings, conditions.Condition{
				File: at.File, Line: at.Line,
				Message: "the override for " + pattern + " matches no service: check the name and namespace, or remove it",
			})
		}
	}
	return warnings
}
