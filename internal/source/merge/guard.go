package merge

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/services"
	"stillproxy/services/kube"
)

const (
	// freeLosses is how many services may always go.
	freeLosses = 10
	// FewestEmptied is the size from which a node may not lose all its services, nor an export all its endpoints.
	FewestEmptied = 3
	// firmAfter is how long a block may be no more than a directory being filled again.
	firmAfter = time.Second
)

// builtIn are the services that even a new cluster has.
var builtIn = []services.Name{kube.APIService, {Namespace: "kube-system", Name: "kube-dns"}}

// guarded returns the losses that the guard judges: all but those that a cluster has made itself.
func (d *Decision) guarded(lost []*definition) []*definition {
	if len(lost) == 0 {
		return nil
	}
	// By path, the services that are not the cluster's. Only a file that the cluster's next export replaces has an entry.
	others := map[string]map[services.Name]bool{}
	for f := range d.drafts() {
		if !slices.ContainsFunc(d.Files, func(next *File) bool { return next.follows(f) }) {
			continue
		}
		lineage := f.Settled.Lineage()
		others[f.Path] = setOf(lineage.Others)
		// What a block has kept is of no known cluster, unless an older publisher's revision has passed it.
		if f.before.blockedAs != "" && (!lineage.Older || f.Good.Revision <= f.Revision) {
			for _, old := range f.before.kept {
				others[f.Path][old.base.Name] = true
			}
		}
	}
	return slices.DeleteFunc(slices.Clone(lost), func(old *definition) bool {
		next := d.find(old.base.Name)
		overridden := d.settings != d.from.settings && next != nil && covers(next.base, old.base)
		// A service file in etcd has its key in its origin.
		return others[old.file] != nil && !others[old.file][old.base.Name] && old.base.Origin.File == old.file && !overridden
	})
}

// follows reports whether f holds the next export of the cluster that earlier held.
// It may have another name, as dated exports do, if earlier is deleted.
func (f *File) follows(earlier *File) bool {
	if !earlier.Settled.IsExport() || f.gone() || f.Good == earlier.Settled || f != earlier && !earlier.gone() {
		return false
	}
	next, before := f.Good.Lineage(), earlier.Settled.Lineage()
	return next.Mismatch(before) == "" && (f == earlier || !next.Older && !before.Older)
}

// guard is the mass-removal guard. It blocks the files that lose too much, and returns their paths.
func (d *Decision) guard(lost []*definition) map[string]bool {
	share := d.Settings.MaxRemoval
	if d.in.Force || share >= 1 {
		return nil
	}
	// Services that are added while a change is blocked must not dilute it.
	base := cmp.Or(d.from.BlockedOf, len(d.from.active))
	tooMany := func(kinds ...bool) bool {
		count, of := d.worstLoss(lost, base, kinds...)
		return count > freeLosses && float64(count) > share*float64(of)
	}
	lostFrom := map[string][]*definition{}
	for _, old := range lost {
		lostFrom[old.file] = append(lostFrom[old.file], old)
	}
	emptied := func(f *File) bool { return f.emptiedOf(lostFrom[f.Path]) }
	noneLeft := len(lost) >= FewestEmptied && d.leavesNone() && !slices.ContainsFunc(d.Files, emptied)
	// A wrong export must not block a removal by hand, nor the other way round.
	alone := map[bool]bool{true: tooMany(true), false: tooMany(false)}
	together := !alone[true] && !alone[false] && (noneLeft || tooMany(true, false))

	var culprits []*File
	paths, joined := map[string]bool{}, false
	for f := range d.drafts() {
		own := lostFrom[f.Path]
		if own != nil && (together || alone[own[0].exported] || emptied(f) || d.staysBlocked(f, len(own))) {
			culprits, paths[f.Path], joined = append(culprits, f), true, joined || f.objects != nil
		}
	}
	if culprits == nil {
		return nil
	}
	if d.BlockedOf, d.firmAt = base, d.from.firmAt; d.in.Reload {
		d.firmAt = time.Time{}
	} else if d.from.BlockedOf == 0 {
		d.firmAt = d.in.Now.Add(firmAfter)
	}
	count, of := d.worstLoss(lost, base, true, false)
	why := ""
	if f := culprits[0]; f.Good.IsExport() && !f.gone() && f.Good != f.Settled && !f.follows(f) {
		why = ", and the export may be another cluster's, older or partial (" + f.Good.Lineage().Mismatch(f.Settled.Lineage()) + ")"
	}
	d.blocks = []conditions.Condition{{File: culprits[0].Path, Code: RemovalBlocked, Message: fmt.Sprintf(
		"the mass-removal guard blocked a change, as %d of %d services would lose an address or their last usable endpoint%s: "+
			"put the files back or, if it is meant, run `stillproxy reload --force`", count, of, why)}}

	for f := range d.drafts() {
		// An export without services holds the endpoints of another's.
		if paths[f.Path] || joined && f.settledObjects != nil && f.Good != f.Settled && len(f.before.offer.definitions) == 0 {
			f.block()
		}
	}
	return paths
}

// block takes a file back to its last good content. The next export of its cluster goes
// ahead, though: what is blocked is then a service file within it, whose services are kept.
func (f *File) block() {
	f.blockedAs = f.version()
	if !f.follows(f) {
		f.Good, f.objects = f.Settled, f.settledObjects
	}
	if f.State != Rejected {
		f.State = Blocked
	}
}

// leavesNone reports whether the placement has no service.
func (p *placement) leavesNone() bool {
	for _, next := range p.changes {
		if next != nil {
			return false
		}
	}
	return len(p.changes) == len(p.from.active)
}

// emptiedOf reports whether the losses leave an export with no service, or with no usable endpoint.
func (f *File) emptiedOf(lost []*definition) bool {
	if len(lost) < FewestEmptied || !lost[0].exported || f.gone() {
		return false
	}
	hadNone := !slices.ContainsFunc(lost, func(old *definition) bool { return usable(old.service) })
	return !slices.ContainsFunc(f.offer.definitions, func(next *definition) bool {
		return !slices.Contains(builtIn, next.base.Name) && (hadNone || usable(next.service))
	})
}

// worstLoss returns the largest share of the services that were served at one
// moment, now or within the window, and that would be gone. Services that come
// and go one after another thus never add up. exported lists the kinds that count.
func (d *Decision) worstLoss(lost []*definition, base int, exported ...bool) (count, of int) {
	consider := func(moment time.Time, served int, removedSince []removal) {
		n := 0
		add := func(old *definition) {
			if slices.Contains(exported, old.exported) && !old.since.After(moment) {
				n++
			}
		}
		for _, old := range lost {
			add(old)
		}
		for _, r := range removedSince {
			add(r.definition)
		}
		if count <= freeLosses && n > count || n > freeLosses && cmp.Or(n*of-count*served, n-count) > 0 {
			count, of = n, served
		}
	}
	consider(d.in.Now, base, nil)
	for i, r := range d.removals {
		if i == 0 || !d.removals[i-1].at.Equal(r.at) {
			consider(r.at, r.of, d.removals[i:])
		}
	}
	return count, of
}

// staysBlocked reports whether a blocked file is as it was. Were it let through as
// soon as the loss is small enough, putting files back one by one would take down
// the services of the rest.
func (d *Decision) staysBlocked(f *File, lost int) bool {
	switch {
	case f.before.blockedAs != f.version() || !d.in.Reload && d.in.Now.Before(d.from.firmAt):
		return false
	case f.gone():
		return lost == f.before.Services() // or it has come back under another name
	}
	return f.objects == nil || f.isNew() || f.document == f.before.document // or another export has changed its endpoints
}
