package merge

import (
	"cmp"
	"fmt"
	"iter"
	"path/filepath"
	"slices"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/source/files"
	"stillproxy/services"
	"stillproxy/services/kube"
)

// FileState says what became of a file's latest content.
type FileState uint8

// The states of a file.
const (
	Accepted FileState = iota
	Rejected           // its last good content is used instead
	Blocked            // by the mass-removal guard; its last good content is used instead
	Deleted            // no longer among the sources; its services are about to go
)

// File is the standing of one path. It never changes once its decision is made.
type File struct {
	Path  string
	State FileState
	Good  *files.Content // the last good content; nil if there is none
	// Latest is what the file held when it was last read. It is nil for a deleted
	// file, and for one that is not read yet.
	Latest *files.Reading
	Format string
	// Revision is etcd's, of the last content whose removals have all been made, or zero.
	Revision int64
	Settled  *files.Content

	entry   files.Entry
	before  *File                  // set while a decision works on this copy
	errors  []conditions.Condition // why it is rejected
	partial *services.Document     // what is sound in a rejected file
	objects *kube.Objects          // Good's, with the last good definitions of invalid ones
	// settled and settledObjects are the last Good and objects with no removal pending. A block goes back to them.
	settledObjects *kube.Objects
	document       *services.Document
	offer          *offer

	// The file's active services are its offer, without waiting and with kept.
	waiting []candidate
	kept    []*definition

	goneAt             time.Time
	blockedAs          string // the version that is blocked
	wentBack           []conditions.Condition
	problems, warnings []conditions.Condition
}

var noFile = &File{offer: &offer{}}

// Services returns how many of the active services the file defines.
func (f *File) Services() int { return len(f.offer.definitions) - len(f.waiting) + len(f.kept) }

// Listed reports whether there is anything to show of the file.
func (f *File) Listed() bool { return f.Latest != nil && !f.entry.Muted || f.Services() > 0 }

func (f *File) gone() bool { return f.State == Deleted }

func (f *File) isNew() bool { return f.before != nil && f.Good != nil && f.Good != f.before.Good }

// version tells the change that a file asks for from any other.
func (f *File) version() string {
	if f.gone() || f.Good == nil {
		return "deleted"
	}
	return cmp.Or(f.Good.Identity, "changed")
}

func (f *File) reject(problems ...conditions.Condition) {
	f.State, f.Good, f.objects = Rejected, f.before.Good, f.before.objects
	f.errors = append(f.errors, problems...)
}

// draft returns a copy of a file for a decision to work on.
func draft(before *File, e files.Entry) *File {
	f := *before
	f.before, f.Path, f.entry, f.Latest = before, e.Path, e, e.Reading
	f.State, f.errors, f.partial, f.goneAt, f.blockedAs = Accepted, nil, nil, time.Time{}, ""
	return &f
}

// edit returns file i as a draft. Only an accepted file is not one already.
func (d *Decision) edit(i int) *File {
	if f := d.Files[i]; f.before == nil {
		d.Files[i] = draft(f, f.entry)
	}
	return d.Files[i]
}

func (d *Decision) drafts() iter.Seq[*File] {
	return func(yield func(*File) bool) {
		for _, f := range d.Files {
			if f.before != nil && !yield(f) {
				return
			}
		}
	}
}

// gatherFiles lists the files of the layout, and then those that have left it.
func (d *Decision) gatherFiles() {
	entries, earlier := d.layout.Entries, d.from.Files
	d.Files = make([]*File, 0, len(entries))
	var left map[string]*File // the earlier files not met yet, once the order differs
	next := 0
	take := func(path string) *File {
		if left == nil && next < len(earlier) && earlier[next].Path == path {
			next++
			return earlier[next-1]
		}
		if left == nil {
			left = make(map[string]*File, len(earlier)-next)
			for _, f := range earlier[next:] {
				left[f.Path] = f
			}
		}
		defer delete(left, path)
		return cmp.Or(left[path], noFile)
	}
	var unreachable map[string]*files.Reading
	for i, e := range entries {
		if e.Unreachable {
			if unreachable == nil {
				unreachable = map[string]*files.Reading{}
			}
			unreachable[e.Path] = e.Reading
			optional := d.Settings.DefaultSources && !d.from.options.SourcesGiven && (e.Reading == nil || e.Reading.State == files.Missing)
			if optional && !slices.ContainsFunc(earlier, func(f *File) bool {
				return filepath.Dir(f.Path) == e.Path && (f.Good != nil || f.Services() > 0)
			}) {
				e = files.Entry{Path: e.Path}
			}
		}
		f := take(e.Path)
		if i == 0 || f.entry != e || f.State != Accepted || len(f.waiting)+len(f.kept) > 0 {
			f = draft(f, e)
			d.choose(f, i == 0)
		}
		d.Files = append(d.Files, f)
	}
	for _, before := range earlier[next:] {
		if left != nil && left[before.Path] == nil || before.Good == nil && before.Services() == 0 {
			continue
		}
		f := draft(before, files.Entry{Path: before.Path})
		if r, outOfSight := unreachable[filepath.Dir(f.Path)]; !outOfSight {
			// For a moment it may be missing only because it is being saved.
			if f.State, f.goneAt = Deleted, cmp.Or(before.goneAt, d.in.Now); !d.justGone(f) {
				f.Good, f.objects = nil, nil
			}
		} else if r != nil {
			f.State = Rejected
		}
		d.Files = append(d.Files, f)
	}
}

func (d *Decision) justGone(f *File) bool {
	return f.gone() && !d.in.Reload && d.in.Now.Before(f.goneAt.Add(files.MoveTime))
}

// choose gives a file its latest content if that could be read, and else leaves its last good one.
func (d *Decision) choose(f *File, isSettings bool) {
	switch r := f.Latest; {
	case r == nil:
	case isSettings && d.from.needsNoSettingsFile(r):
		f.Good, f.Latest = d.from.options.Defaults, nil
		f.errors = f.Good.Problems // of the flags
	case r.Content == nil:
		f.reject(conditions.Condition{File: f.Path, Message: r.Error})
	case len(r.Content.Problems) > 0:
		f.reject(r.Content.Problems...)
		f.partial = r.Content.Document
	case r.Content != f.Good:
		if f.Good, f.objects = r.Content, nil; f.Good.Objects != nil {
			f.objects = new(*f.Good.Objects)
			f.objects.KeepLastGood(f.before.objects)
		}
	}
}

// rejectInvalid rejects the changed files, other than exports, that hold an invalid service.
// Those that record a service range go first, as it may be what makes the others invalid.
func (d *Decision) rejectInvalid() (rejected bool) {
	for _, withRange := range []bool{true, false} {
		for f := range d.drafts() {
			if f.isNew() && !f.Good.IsExport() && len(f.offer.problems) > 0 && withRange == (len(f.document.Cluster.ServiceCIDRs) > 0) {
				f.partial, rejected = f.document, true
				f.reject(f.offer.problems...)
			}
		}
		if rejected {
			break
		}
	}
	return rejected
}

// rejectPastLimits rejects the changed files whose growth does not fit.
func (d *Decision) rejectPastLimits() (rejected bool) {
	growth := func(f *File) (serviceCount, endpointCount int) {
		if !f.isNew() {
			return 0, 0
		}
		return max(0, len(f.offer.definitions)-len(f.before.offer.definitions)), max(0, f.offer.endpoints-f.before.offer.endpoints)
	}
	refuse := func(f *File, count int, what string, limit int) {
		f.reject(conditions.Condition{File: f.Path, Message: fmt.Sprintf("with this file the sources hold %d %s, past the limit of %d: remove some", count, what, limit)})
		rejected = true
	}
	var serviceCount, endpointCount int
	for _, f := range d.Files {
		more, moreEndpoints := growth(f)
		serviceCount += len(f.offer.definitions) - more
		endpointCount += f.offer.endpoints - moreEndpoints
	}
	for f := range d.drafts() {
		switch more, moreEndpoints := growth(f); {
		case more > 0 && serviceCount+more > services.MaxServices:
			refuse(f, serviceCount+more, "services", services.MaxServices)
		case moreEndpoints > 0 && endpointCount+moreEndpoints > services.MaxEndpoints:
			refuse(f, endpointCount+moreEndpoints, "endpoints", services.MaxEndpoints)
		default:
			serviceCount, endpointCount = serviceCount+more, endpointCount+moreEndpoints
		}
	}
	// Endpoints may come to a file from outside it: from an override, or from another export.
	for i := len(d.Files) - 1; i >= 0 && !rejected && endpointCount > services.MaxEndpoints; i-- {
		if f := d.Files[i]; f.isNew() && (f.objects != nil || i == 0) {
			refuse(f, endpointCount, "endpoints", services.MaxEndpoints)
		}
	}
	return rejected
}
