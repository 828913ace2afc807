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
	"stillproxy/internal/source/files"
	"stillproxy/internal/source/merge"
	"stillproxy/internal/source/store"
	"stillproxy/services"
)

// The codes of this package. Those of merge and services occur too.
var (
	// RolledBack lasts as long as a rollback.
	RolledBack = conditions.Define("rolled-back", conditions.Stale)

	stateLost    = conditions.Define("state-lost", conditions.Stale)
	stateDamaged = conditions.Define("state-damaged", conditions.Note)
	noFileEvents = conditions.Define("no-file-events", conditions.Note)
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
	// LastGood makes Load fall back on the receipt or the state directory as a starting
	// daemon does, the mass-removal guard included. Nothing is written.
	LastGood bool
	// Gateways returns the addresses that no new service range may cover, with
	// words for each. With nil, any range is taken.
	Gateways merge.Gateways
	// InKernel, unless nil, names the services that have rules. It is asked at
	// a start for which the last good content is lost.
	InKernel func() []services.Name
	// Progress is told how far the read of an export has come. Calls never overlap.
	Progress func(file string, done, total int64)
	// Writer saves the last good content for Watch. With nil, nothing is saved.
	Writer *store.Writer
}

// CutsOff says how the ranges would cut this host off, or returns "". Addresses
// within the served ranges do not count.
func (o *Options) CutsOff(ranges, served []netip.Prefix) string {
	return o.Gateways.CutsOff(ranges, served)
}

// Result is what is active after a read. It never changes.
type Result struct {
	Settings *config.Settings // never nil
	// Catalog is never nil, and has the overrides applied. An unchanged service
	// keeps its pointer from one Result to the next.
	Catalog *services.Catalog
	// ServiceCIDRs is the setting, or else what the sources record.
	ServiceCIDRs []netip.Prefix
	Conditions   []conditions.Condition
	Sources      []Source
	// Skipped lists the entries of source directories that are not read.
	Skipped []string
	// Removing means that a removal still waits, as the service may be on its way to another file.
	Removing bool
	// Nothing means that the kernel must be left as it is. Nothing is remembered, and either
	// no service is valid, or the kernel has some that may be those of an invalid or missing file.
	Nothing bool
	// RolledBack holds, by path, the number of the change that a file is rolled back from.
	RolledBack map[string]int
	// SourceRevision is the lowest etcd revision over the active exports that have one, or 0.
	SourceRevision int64
	// Took is the time spent reading.
	Took time.Duration

	outcome  *merge.Outcome
	rollback *store.Rollback
	run      store.Run
}

// Source is one file that is read.
type Source struct {
	Path     string    `json:"path"`
	Format   string    `json:"format"`
	Modified time.Time `json:"modified,omitzero"`
	Services int       `json:"services"`
	// Rejected means that the file's last good content, if any, is active.
	Rejected bool `json:"rejected"`
}

// IsExport reports whether the file is written by a program, and so can be stale.
func (s *Source) IsExport() bool { return files.IsExportFormat(s.Format) }

// ResultOf puts a merge's outcome in the form that the daemon and commands take.
func ResultOf(o *merge.Outcome) *Result {
	r := &Result{
		Settings: o.Settings, Catalog: o.Catalog, ServiceCIDRs: o.ServiceCIDRs, Conditions: slices.Clip(o.Conditions),
		Sources: make([]Source, 0, len(o.Files)), Skipped: o.Skipped, Removing: o.Removing, outcome: o,
	}
	for _, f := range o.Files {
		if f.Revision > 0 {
			r.SourceRevision = min(f.Revision, cmp.Or(r.SourceRevision, f.Revision))
		}
		if !f.Listed() {
			continue
		}
		source := Source{Path: f.Path, Format: f.Format, Services: f.Services(), Rejected: f.State == merge.Rejected || f.State == merge.Blocked}
		if f.Latest != nil {
			source.Modified = f.Latest.Modified
		}
		r.Sources = append(r.Sources, source)
	}
	return r
}

// files is empty for a Result that no merge has made, or a nil one.
func (r *Result) files() []*merge.File {
	if r == nil || r.outcome == nil {
		return nil
	}
	return r.outcome.Files
}

// SettingsPath returns the path of the settings file.
func (r *Result) SettingsPath() string { return string(r.run.ConfigPath) }

// FileChange is a file that was saved with other content, or whose state has changed.
type FileChange struct {
	Path   string
	State  merge.FileState
	Export bool
	// Before and After are its last good content, or nil.
	Before, After *files.Content
}

// FileChangesSince returns what became of the files since an earlier Result, which may be nil.
func (r *Result) FileChangesSince(earlier *Result) (changes []FileChange) {
	before := map[string]*merge.File{}
	for _, f := range earlier.files() {
		before[f.Path] = f
	}
	for _, f := range r.files() {
		was := cmp.Or(before[f.Path], &merge.File{})
		delete(before, f.Path)
		if was.Good != f.Good || was.State != f.State || f.State == merge.Rejected && was.Latest != f.Latest {
			changes = append(changes, FileChange{f.Path, f.State, files.IsExportFormat(f.Format), was.Good, f.Good})
		}
	}
	for _, was := range earlier.files() {
		if before[was.Path] != nil && (was.Good != nil || was.Latest != nil) {
			changes = append(changes, FileChange{was.Path, merge.Deleted, files.IsExportFormat(was.Format), was.Good, nil})
		}
	}
	return changes
}

// Remember stores what Load read as the last good content, for a daemon to fall
// back on. It does nothing unless the configured sources were read.
func (r *Result) Remember() error { return r.saveIn(&store.Dir{Path: r.Settings.StateDir}) }

func (r *Result) saveIn(stateDir *store.Dir) error {
	if r.Nothing || r.run.SourcesGiven {
		return nil
	}
	return stateDir.Save(r.outcome, r.rollback, store.Run{})
}

// sameAs reports whether two results say the same.
func (r *Result) sameAs(other *Result) bool {
	return r.Settings == other.Settings && r.Catalog == other.Catalog && r.Nothing == other.Nothing && r.Removing == other.Removing &&
		r.SourceRevision == other.SourceRevision && slices.Equal(r.ServiceCIDRs, other.ServiceCIDRs) &&
		slices.Equal(r.Sources, other.Sources) && slices.Equal(r.Skipped, other.Skipped) &&
		slices.Equal(r.Conditions, other.Conditions) && r.FileChangesSince(other) == nil
}

// Faults sorts the conditions for a command that acts on the sources once. To it
// an old export, a rollback or a dropped range is only a warning: the services still work.
func (r *Result) Faults() (problems, warnings []conditions.Condition) {
	for _, c := range r.Conditions {
		if c.Code.Effect() == conditions.Note || c.Code == merge.StaleExport || c.Code == RolledBack || c.Code == merge.RangeNotRouted {
			warnings = append(warnings, c)
		} else {
			problems = append(problems, c)
		}
	}
	return problems, warnings
}
