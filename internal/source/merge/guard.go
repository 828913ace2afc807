package merge

import (
	"cmp"
	"slices"
	"time"

	"stillproxy/services"
	"stillproxy/services/kube"
)

const (
	// freeLosses is how many services may always go.
	freeLosses = 10
	// fewestEmptied is the size from which a node may not lose all its services, nor an export all its endpoints.
	fewestEmptied = 3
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
	for _, f := range d.Files {
		if !f.settled.Good.IsExport() || !slices.ContainsFunc(d.Files, f.isFollowedBy) {
			continue
		}
		lineage := f.settled.Good.Lineage()
		others[f.Path] = setOf(lineage.Others)
		// What a block has kept is of no known cluster, unless an older publisher's revision has passed it.
		if f.before.blockedAs != "" && (!lineage.Older || f.Good.Revision <= f.Revision) {
			for _, old := range f.before.kept {
				others[f.Path][old.Name] = true
			}
		}
	}
	return slices.DeleteFunc(slices.Clone(lost), func(old *definition) bool {
		next := d.find(old.Name)
		overridden := d.settings != d.from.settings && next != nil && covers(next.base, old.base)
		// A service file in etcd has its key in its origin. Stored objects have the name as valid UTF-8.
		ofCluster := slices.Equal([]rune(old.base.Origin.File), []rune(old.file))
		return others[old.file] != nil && !others[old.file][old.Name] && ofCluster && !overridden
	})
}

// isFollowedBy reports whether next holds the next export of the cluster that f held.
// It may have another name, as dated exports do, if f is deleted.
func (f *File) isFollowedBy(next *File) bool {
	earlier := f.settled.Good
	if !earlier.IsExport() || next.gone() || next.Good == earlier || next != f && !f.gone() {
		return false
	}
	was, now := earlier.Lineage(), next.Good.Lineage()
	return now.Mismatch(was) == "" && (next == f || !now.Older && !was.Older)
}

// guard is the mass-removal guard. It blocks the files that lose too much, and returns their paths.
func (d *Decision) guard(lost []*definition) map[string]bool {
	share := d.Settings.MaxRemoval
	if d.in.Force || share >= 1 {
		return nil
	}
	// Services that are added while a change is blocked must not dilute it.
	base := cmp.Or(d.from.BlockedOf, len(d.from.active))
	tooMany := func(exported ...bool) bool {
		count, of := d.worstLoss(lost, base, exported...)
		return count > freeLosses && float64(count) > share*float64(of)
	}
	lostFrom := map[string][]*definition{}
	for _, old := range lost {
		lostFrom[old.file] = append(lostFrom[old.file], old)
	}
	emptied := func(f *File) bool { return f.emptiedOf(lostFrom[f.Path]) }
	noneLeft := len(lost) >= fewestEmptied && d.leavesNone() && !slices.ContainsFunc(d.Files, emptied)
	// A wrong export must not block a removal by hand, nor the other way round.
	alone := map[bool]bool{true: tooMany(true), false: tooMany(false)}
	together := !alone[true] && !alone[false] && (noneLeft || tooMany(true, false))

	var first *File
	paths, anExport := map[string]bool{}, false
	for _, f := range d.Files {
		own := lostFrom[f.Path]
		if own != nil && (together || alone[own[0].exported] || emptied(f) || d.staysBlocked(f, len(own))) {
			first, paths[f.Path] = cmp.Or(first, f), true
			anExport = anExport || f.objects != nil
		}
	}
	if first == nil {
		return nil
	}
	d.BlockedOf = base
	switch {
	case d.in.Reload:
	case d.from.BlockedOf == 0:
		d.firmAt = d.in.Now.Add(firmAfter)
	default:
		d.firmAt = d.from.firmAt
	}
	count, of := d.worstLoss(lost, base, true, false)
	why := ""
	if first.Good.IsExport() && !first.gone() && first.Version != first.settled && !first.isFollowedBy(first) {
		why = ", and the export may be another cluster's, older or partial (" + first.Good.Lineage().Mismatch(first.settled.Good.Lineage()) + ")"
	}
	d.Conditions = append(d.Conditions, RemovalBlocked.In(first.Path,
		"the mass-removal guard blocked a change, as %d of %d services would lose an address or their last usable endpoint%s: "+
			"put the files back or, if it is meant, run `stillproxy reload --force`", count, of, why))

	for _, f := range d.Files {
		// An export without services holds the endpoints of another's.
		hasEndpoints := anExport && f.settled.objects != nil && f.Version != f.settled && len(f.before.offer.definitions) == 0
		if paths[f.Path] || hasEndpoints {
			f.block()
		}
	}
	return paths
}

// block takes a file back to its settled version. The next export of its cluster goes
// ahead, though: what is blocked is then a service file within it, whose services are kept.
func (f *File) block() {
	f.blockedAs = f.request()
	if !f.isFollowedBy(f) {
		f.Version = f.settled
	}
	if f.State != Rejected {
		f.State = Blocked
	}
}

// request tells the change that a file asks for from any other.
func (f *File) request() string {
	if f.gone() || f.Good == nil {
		return "deleted"
	}
	return cmp.Or(f.Good.Identity, "changed")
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
	if len(lost) < fewestEmptied || !lost[0].exported || f.gone() {
		return false
	}
	return !f.offersAny(slices.ContainsFunc(lost, func(old *definition) bool { return usable(old.Service) }))
}

// offersAny reports whether the file has a service apart from those that are built in.
func (f *File) offersAny(withEndpoint bool) bool {
	return slices.ContainsFunc(f.offer.definitions, func(next *definition) bool {
		return !slices.Contains(builtIn, next.Name) && (!withEndpoint || usable(next.Service))
	})
}

// worstLoss returns the largest share of the services that were served at one
// moment, now or within the window, and that would be gone. Services that come
// and go one after another thus never add up. exported lists the kinds that count.
func (d *Decision) worstLoss(lost []*definition, base int, exported ...bool) (count, of int) {
	gone := make([]*definition, 0, len(d.removals)+len(lost))
	for _, r := range d.removals {
		gone = append(gone, r.definition)
	}
	gone = append(gone, lost...)
	consider := func(moment time.Time, served int, goneSince []*definition) {
		n := 0
		for _, old := range goneSince {
			if slices.Contains(exported, old.exported) && !old.since.After(moment) {
				n++
			}
		}
		largerShare := cmp.Or(n*of-count*served, n-count) > 0
		if count <= freeLosses && n > count || n > freeLosses && largerShare {
			count, of = n, served
		}
	}
	consider(d.in.Now, base, lost)
	for i, r := range d.removals {
		if i == 0 || !d.removals[i-1].at.Equal(r.at) {
			consider(r.at, r.of, gone[i:])
		}
	}
	return count, of
}

// staysBlocked reports whether a blocked file is as it was. Were it let through as
// soon as the loss is small enough, putting files back one by one would take down
// the services of the rest.
func (d *Decision) staysBlocked(f *File, lost int) bool {
	switch {
	case f.before.blockedAs != f.request() || !d.in.Reload && d.in.Now.Before(d.from.firmAt):
		return false
	case f.gone():
		return lost == f.before.Services() // or it has come back under another name
	}
	return f.objects == nil || f.isNew() || f.document == f.before.document // or another export has changed its endpoints
}

// MayHaveHad stands in for the guard at a start without last good content. Of the services that
// the kernel has, it counts those that no file defines, if there is a file that may have held
// them and is invalid, missing or emptied. Otherwise the count is zero.
func (o *Outcome) MayHaveHad(inKernel []services.Name) (path string, count int) {
	unknown := setOf(slices.DeleteFunc(slices.Clone(inKernel), func(name services.Name) bool { return o.Catalog.Find(name) != nil }))
	if len(unknown) == 0 {
		return "", 0
	}
	export, exportsAny := "", false
	for _, f := range o.Files {
		if f.Good == nil && !f.gone() || slices.ContainsFunc(f.offer.invalid, func(name services.Name) bool { return unknown[name] }) {
			return f.Path, len(unknown)
		}
		if f.Good.IsExport() {
			export, exportsAny = f.Path, exportsAny || f.offersAny(false)
		}
	}
	emptied := o.Catalog.Size().Services == 0 || export != "" && !exportsAny
	if !emptied || len(unknown) < fewestEmptied || o.Settings.MaxRemoval >= 1 {
		return "", 0
	}
	return cmp.Or(export, o.Files[0].Path), len(unknown)
}
