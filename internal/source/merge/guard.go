package merge

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"stillproxy/services"
)

const (
	// freeLosses is how many services may always go.
	freeLosses = 10
	// FewestEmptied is the size from which an export may not lose all its services, or all its endpoints.
	FewestEmptied = 3
	// firmAfter is how long a block may be no more than a directory being filled again.
	firmAfter = time.Second
)

// builtIn are the services that even a new cluster has.
var builtIn = []services.Name{{Namespace: "default", Name: "kubernetes"}, {Namespace: "kube-system", Name: "kube-dns"}}

// guard is the mass-removal guard. It returns the files whose removals it blocks.
func (d *Decision) guard(lost []*definition) map[string]bool {
	share := d.Settings.MaxRemoval
	if d.in.Force || share >= 1 {
		return nil
	}
	// Services that are added while a change is blocked must not dilute it.
	base := cmp.Or(d.from.BlockedOf, len(d.from.active))
	loss := func(counts func(*definition) bool) (count, of int, tooMany bool) {
		count, of = d.worstLoss(lost, base, counts)
		return count, of, count > freeLosses && float64(count) > share*float64(of)
	}
	count, of, tooMany := loss(func(*definition) bool { return true })
	// A wrong export must not block a removal by hand, nor the other way round.
	var exportsAlone, othersAlone bool
	if tooMany {
		_, _, exportsAlone = loss(func(old *definition) bool { return old.exported })
		_, _, othersAlone = loss(func(old *definition) bool { return !old.exported })
	}
	toBlame := map[bool]bool{true: tooMany && (exportsAlone || !othersAlone), false: tooMany && (othersAlone || !exportsAlone)}

	lostFrom := map[string][]*definition{}
	for _, old := range lost {
		lostFrom[old.file] = append(lostFrom[old.file], old)
	}
	blockedFiles, first, blockedCount := map[string]bool{}, "", 0
	for f := range d.drafts() {
		if own := lostFrom[f.Path]; own != nil && (toBlame[own[0].exported] || f.emptiedOf(own) || d.staysBlocked(f, len(own))) {
			blockedFiles[f.Path], first, blockedCount = true, cmp.Or(first, f.Path), blockedCount+len(own)
		}
	}
	limit := fmt.Sprintf("within a minute (max_removal is %g)", share)
	if !tooMany {
		if count, of = blockedCount, base; slices.ContainsFunc(d.Files, func(f *File) bool { return f.emptiedOf(lostFrom[f.Path]) }) {
			limit = "and an export would be left with nothing that answers"
		}
	}
	if first == "" {
		return nil
	}
	if d.BlockedOf, d.firmAt = base, d.from.firmAt; d.in.Reload {
		d.firmAt = time.Time{}
	} else if d.from.BlockedOf == 0 {
		d.firmAt = d.in.Now.Add(firmAfter)
	}
	d.blocks = []services.Problem{{File: first, Kind: services.HeldChange, Message: fmt.Sprintf(
		"the mass-removal guard blocked a change, as %d of %d services would lose an address or their last usable endpoint %s: "+
			"put the files back or, if it is meant, run `stillproxy reload --force`", count, of, limit)}}
	return blockedFiles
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

// emptyExport reports whether the guard would block f, had it held services before. While
// another export has some, f may be just that one's endpoints or nodes.
func (d *Decision) emptyExport(f *File) bool {
	return f.Good.IsExport() && d.Settings.MaxRemoval < 1 && !slices.ContainsFunc(d.Files, func(other *File) bool {
		return other.Good.IsExport() && (len(other.offer.invalid) > 0 ||
			slices.ContainsFunc(other.offer.definitions, func(next *definition) bool { return !slices.Contains(builtIn, next.base.Name) }))
	})
}

// MayBeEmptied reports whether f is an empty export of which only the kernel can tell what it held.
func (f *File) MayBeEmptied() bool { return f.Unknown && f.Good != nil && len(f.offer.invalid) == 0 }

// worstLoss returns the largest share of the services that were served at one
// moment, now or within the window, and that would be gone. Services that come
// and go one after another thus never add up.
func (d *Decision) worstLoss(lost []*definition, base int, counts func(*definition) bool) (count, of int) {
	consider := func(moment time.Time, served int, removedSince []removal) {
		n := 0
		add := func(old *definition) {
			if counts(old) && !old.since.After(moment) {
				n++
			}
		}
		for _, old := range lost {
			add(old)
		}
		for _, r := range removedSince {
			add(r.definition)
		}
		if count <= freeLosses || n > freeLosses && cmp.Or(n*of-count*served, n-count) > 0 {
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
	return f.objects == nil || f.document == f.before.document // or another export has changed its endpoints
}
