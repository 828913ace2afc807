package merge

import (
	"cmp"
	"path/filepath"
	"slices"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/source/files"
	"stillproxy/services"
	"stillproxy/services/kube"
)

// FileState says which version a file uses, and why.
type FileState uint8

// The states of a file.
const (
	Accepted   FileState = iota // its latest content
	Rejected                    // its last good content, as the latest is invalid or cannot be read
	Blocked                     // its last good content, by the mass-removal guard
	RolledBack                  // an earlier content, by the operator's rollback
	Deleted                     // none; its services are about to go
)

// Version is content that a file can use.
type Version struct {
	Good    *files.Content // nil if there is none
	objects *kube.Objects  // Good's, with the last good definitions of invalid ones
}

// File is the standing of one path. It never changes once its decision is made.
type File struct {
	Path string
	// The file uses Version for the reason that State names, and why explains.
	Version
	State FileState
	why   []conditions.Condition
	// Latest is what the file held when it was last read. It is nil for a deleted
	// file, and for one that is not read yet.
	Latest *files.Reading
	Format string
	// Revision is etcd's, of the last content whose removals have all been made, or zero.
	Revision int64

	before             *File // as the last decision left it; nil once this one is made
	muted, unreachable bool  // as in files.Entry
	// settled is the last version with no removal pending. A block goes back to it.
	settled   Version
	blockedAs string // what request gave when it was blocked
	goneAt    time.Time
	partial   *services.Document // what is sound in a rejected file
	wentBack  []conditions.Condition

	// The file's active services are its offer, without waiting and with kept.
	document *services.Document
	offer    *offer
	waiting  []candidate
	kept     []*definition
}

var noFile = &File{offer: &offer{}}

// Services returns how many of the active services the file defines.
func (f *File) Services() int { return len(f.offer.definitions) - len(f.waiting) + len(f.kept) }

// Listed reports whether there is anything to show of the file.
func (f *File) Listed() bool {
	return f.Latest != nil && !f.muted || f.Services() > 0 || f.State == RolledBack
}

func (f *File) gone() bool { return f.State == Deleted }

func (f *File) isNew() bool { return f.Good != nil && f.Good != f.before.Good }

func (f *File) isEmpty() bool { return f.Good == nil && f.Services() == 0 }

func (f *File) reject(why ...conditions.Condition) {
	f.State, f.Version = Rejected, f.before.Version
	f.why = append(f.why, why...)
}

// addFile starts the decision on a file from where the last one left it. before may be nil.
func (d *Decision) addFile(before *File, e files.Entry) *File {
	before = cmp.Or(before, noFile)
	f := *before
	f.before, f.Path, f.Latest = before, e.Path, e.Reading
	f.muted, f.unreachable = e.Muted, e.Unreachable
	f.State, f.why, f.partial = Accepted, nil, nil
	f.goneAt, f.blockedAs = time.Time{}, ""
	d.Files = append(d.Files, &f)
	return &f
}

// gatherFiles lists the files of the layout, and then those that have left it.
func (d *Decision) gatherFiles() {
	earlier := make(map[string]*File, len(d.from.Files))
	for _, f := range d.from.Files {
		earlier[f.Path] = f
	}
	unread := map[string]bool{} // any of these may have been a directory
	for i, e := range d.entries() {
		if e.Reading.Valid() == nil {
			unread[e.Path] = true
		}
		if e.Unreachable && d.needNotExist(e) {
			e = files.Entry{Path: e.Path}
		}
		d.choose(d.addFile(earlier[e.Path], e), i == 0)
		delete(earlier, e.Path)
	}
	for _, before := range d.from.Files {
		if earlier[before.Path] == nil || before.isEmpty() {
			continue
		}
		f := d.addFile(before, files.Entry{Path: before.Path})
		switch {
		case unread[filepath.Dir(f.Path)]:
			f.reject() // its directory has the problem
		case slices.Contains(d.layout.Directories, f.Path):
			f.reject(services.Invalid.In(f.Path, "it is a directory, not a regular file: remove it, and put the file back"))
		default:
			f.State, f.goneAt = Deleted, cmp.Or(before.goneAt, d.in.Now)
			if !d.justGone(f) {
				f.Version = Version{}
			}
		}
	}
}

// needNotExist reports whether a source is the default directory, is missing, and has never held anything.
func (d *Decision) needNotExist(e files.Entry) bool {
	missing := e.Reading == nil || e.Reading.State == files.Missing
	return missing && d.Settings.DefaultSources && !d.from.options.SourcesGiven &&
		!slices.ContainsFunc(d.from.Files, func(f *File) bool { return filepath.Dir(f.Path) == e.Path && !f.isEmpty() })
}

// justGone reports whether a file may be missing only because it is being saved.
func (d *Decision) justGone(f *File) bool {
	return f.gone() && !d.in.Reload && d.in.Now.Before(f.goneAt.Add(files.MoveTime))
}

// choose gives a file the content of its rollback, or its latest if that could be read,
// and else leaves its last good one.
func (d *Decision) choose(f *File, isSettings bool) {
	switch r := f.Latest; {
	case d.in.Earlier[f.Path] != nil:
		f.State = RolledBack
		f.use(d.in.Earlier[f.Path])
	case r == nil:
	case isSettings && d.from.needsNoSettingsFile(r):
		f.Good, f.Latest = d.from.options.Defaults, nil
		f.why = f.Good.Problems // of the flags
	case r.Content == nil:
		f.reject(services.Invalid.In(f.Path, "%s", r.Error))
	case len(r.Content.Problems) > 0:
		f.reject(r.Content.Problems...)
		f.partial = r.Content.Document
	default:
		f.use(r.Content)
	}
}

func (f *File) use(c *files.Content) {
	if c == f.Good {
		return
	}
	f.Version = Version{Good: c}
	if c.Objects != nil {
		f.objects = new(*c.Objects)
		f.objects.KeepLastGood(f.before.objects)
	}
}

// rejectInvalid rejects the changed files, other than exports, that hold an invalid service.
// Those that record a service range go first, as it may be what makes the others invalid.
func (d *Decision) rejectInvalid(withRange bool) (rejected bool) {
	for _, f := range d.Files {
		invalid := f.isNew() && !f.Good.IsExport() && len(f.offer.problems) > 0
		if invalid && (!withRange || len(f.document.Cluster.ServiceCIDRs) > 0) {
			f.partial, rejected = f.document, true
			f.reject(f.offer.problems...)
		}
	}
	return rejected
}

// rejectPastLimit rejects the changed files whose growth does not fit.
func (d *Decision) rejectPastLimit(what string, limit int, size func(*offer) int) (rejected bool) {
	growth := func(f *File) int {
		if !f.isNew() {
			return 0
		}
		return max(0, size(f.offer)-size(f.before.offer))
	}
	refuse := func(f *File, count int) {
		f.reject(services.Invalid.In(f.Path, "with this file the sources hold %d %s, past the limit of %d: remove some", count, what, limit))
		rejected = true
	}
	count := 0
	for _, f := range d.Files {
		count += size(f.offer) - growth(f)
	}
	for _, f := range d.Files {
		if more := growth(f); more > 0 && count+more > limit {
			refuse(f, count+more)
		} else {
			count += more
		}
	}
	// Endpoints may come to a file from outside it: from an override, or from another export.
	for i, f := range slices.Backward(d.Files) {
		if !rejected && count > limit && f.isNew() && (f.objects != nil || i == 0) {
			refuse(f, count)
		}
	}
	return rejected
}
