// Package source turns files into a catalog. Package files notices and reads
// them, merge decides what is active, and store keeps that across restarts.
package source

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/config"
	"stillproxy/internal/control"
	"stillproxy/internal/source/files"
	"stillproxy/internal/source/merge"
	"stillproxy/internal/source/store"
	"stillproxy/services"
)

// Options says what to read.
type Options struct {
	ConfigPath string // empty means config.DefaultPath
	// ConfigRequired makes a missing settings file a problem.
	ConfigRequired bool
	// Sources replaces the configured sources and the settings file's services.
	Sources []string
	Flags   config.Flags
	// AsFile is read as if it stood at AsDest.
	AsDest, AsFile string
	// NoSettings reads no settings file, so that the defaults hold.
	NoSettings bool
	// NoOverrides leaves the services as their sources define them.
	NoOverrides bool
	// LastGood makes Load fall back on the state directory as a starting daemon
	// does, the mass-removal guard included. Nothing is written.
	LastGood bool
	// Gateways returns the addresses that no new service range may cover, with
	// words for each. With nil, any range is taken.
	Gateways func() (map[netip.Addr]string, error)
	// Progress is told how far the read of an export has come. Calls never overlap.
	Progress func(file string, done, total int64)
}

// CutsOff says how the ranges would cut this host off, or returns "". Addresses
// within the served ranges do not count.
func (o *Options) CutsOff(ranges, served []netip.Prefix) string {
	return merge.Gateways(o.Gateways).CutsOff(ranges, served)
}

// Result is what is active after a read. It never changes.
type Result struct {
	Settings *config.Settings // never nil
	// Catalog is never nil, and has the overrides applied. An unchanged service
	// keeps its pointer from one Result to the next.
	Catalog *services.Catalog
	// ServiceCIDRs is the setting, or else what the sources record.
	ServiceCIDRs       []netip.Prefix
	Problems, Warnings []conditions.Condition
	Sources            []control.Source
	// Skipped lists the entries of source directories that are not read.
	Skipped []string
	// Held means that the mass-removal guard blocks a change.
	Held bool
	// Nothing means that nothing is valid or remembered, as there are problems or
	// no files at all: the kernel must be left as it is.
	Nothing bool
	// KeepUnknown means that some file is invalid and its earlier content is not
	// known. Services that the kernel holds and Catalog lacks may be that file's,
	// and must stay.
	KeepUnknown bool
	// KeepNamed says the same of single invalid services in valid exports.
	KeepNamed []services.Name
	// Emptied names an export that is empty, and whose earlier content is not known.
	// Those services then stay if there are merge.FewestEmptied of them.
	Emptied string
	// RolledBack holds, by path, the number of the change that a file is rolled back from.
	RolledBack map[string]int
	// SourceRevision is the lowest etcd revision over the active exports that have one, or 0.
	SourceRevision int64
	// Noticed is when the change was first seen, Took the time spent reading.
	Noticed time.Time
	Took    time.Duration

	outcome  merge.Outcome
	storable bool // by Remember
}

// ResultOf puts a merge's outcome in the form that the daemon and commands take.
func ResultOf(o *merge.Outcome) *Result {
	r := &Result{
		Settings: o.Settings, Catalog: o.Catalog, ServiceCIDRs: o.ServiceCIDRs, Problems: o.Problems, Warnings: o.Warnings,
		Sources: make([]control.Source, 0, len(o.Files)), Skipped: o.Skipped, Held: o.BlockedOf > 0, outcome: *o,
	}
	for _, f := range o.Files {
		if f.Unknown && f.Good == nil {
			r.KeepUnknown = true
		} else if f.MayBeEmptied() {
			r.Emptied = cmp.Or(r.Emptied, f.Path)
		} else if f.Unknown {
			r.KeepNamed = append(r.KeepNamed, f.Unserved(o.Catalog)...)
		}
		if f.Revision > 0 {
			r.SourceRevision = min(f.Revision, cmp.Or(r.SourceRevision, f.Revision))
		}
		if f.Listed() {
			source := control.Source{Path: f.Path, Format: f.Format, Services: f.Services(), Rejected: f.State == merge.Rejected || f.State == merge.Blocked}
			if f.Latest != nil {
				source.Modified = f.Latest.Modified
			}
			r.Sources = append(r.Sources, source)
		}
	}
	return r
}

// FileChange is a file that was saved with other content, or whose state has changed.
type FileChange struct {
	Path, Format string
	State        merge.FileState
	// Before and After are its last good content, or nil.
	Before, After *files.Content
}

// FileChangesSince returns what became of the files since an earlier Result, which may be nil.
func (r *Result) FileChangesSince(earlier *Result) (changes []FileChange) {
	var list []*merge.File
	if earlier != nil {
		list = earlier.outcome.Files
	}
	before := make(map[string]*merge.File, len(list))
	for _, f := range list {
		before[f.Path] = f
	}
	for _, f := range r.outcome.Files {
		was := cmp.Or(before[f.Path], &merge.File{})
		delete(before, f.Path)
		if was.Good != f.Good || was.State != f.State || f.State == merge.Rejected && was.Latest != f.Latest {
			changes = append(changes, FileChange{f.Path, f.Format, f.State, was.Good, f.Good})
		}
	}
	for _, was := range list {
		if before[was.Path] != nil && (was.Good != nil || was.State != merge.Deleted) {
			changes = append(changes, FileChange{was.Path, was.Format, merge.Deleted, was.Good, nil})
		}
	}
	return changes
}

// Remember stores what Load read as the last good content, for a daemon to fall
// back on. It does nothing unless the configured sources were read.
func (r *Result) Remember() (err error) {
	if r.storable {
		_, err = store.At(r.Settings.StateDir).Remember(&r.outcome)
	}
	return err
}

// sameAs reports whether two results say the same.
func (r *Result) sameAs(other *Result) bool {
	return r.Settings == other.Settings && r.Catalog == other.Catalog && r.Held == other.Held && r.Nothing == other.Nothing &&
		r.KeepUnknown == other.KeepUnknown && r.Emptied == other.Emptied && slices.Equal(r.KeepNamed, other.KeepNamed) && r.SourceRevision == other.SourceRevision &&
		slices.Equal(r.ServiceCIDRs, other.ServiceCIDRs) && slices.Equal(r.Sources, other.Sources) && slices.Equal(r.Skipped, other.Skipped) &&
		slices.Equal(r.Problems, other.Problems) && slices.Equal(r.Warnings, other.Warnings)
}

// Faults sorts the messages for a command that acts on the sources once. To it
// an old export, a rollback or a dropped range is only a warning: the services still work.
func (r *Result) Faults() (problems, warnings []conditions.Condition) {
	for _, p := range r.Problems {
		if p.Kind == conditions.StaleExport || p.Kind == RolledBack || slices.Contains(r.outcome.Unrouted, p) {
			warnings = append(warnings, p)
		} else {
			problems = append(problems, p)
		}
	}
	return problems, append(warnings, r.Warnings...)
}
