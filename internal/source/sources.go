// Package source turns files into a catalog: it lists, watches and reads
// them, and decides what is in force when some are invalid, in conflict or gone.
package source

import (
	"net/netip"
	"slices"
	"time"

	"stillproxy/internal/config"
	"stillproxy/internal/daemon/api"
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
	// does, the brake included. Nothing is written.
	LastGood bool
	// Gateways returns the addresses that no new service range may cover, with
	// words for each. With nil, any range is taken.
	Gateways func() (map[netip.Addr]string, error)
	// Progress is told how far the read of an export has come. Calls never overlap.
	Progress func(file string, done, total int64)
}

// Result is what is in force after a read. It never changes.
type Result struct {
	Settings *config.Settings // never nil
	// Catalog is never nil, and has the overrides applied. An unchanged service
	// keeps its pointer from one Result to the next.
	Catalog *services.Catalog
	// ServiceCIDRs is the setting, or else what the sources record.
	ServiceCIDRs       []netip.Prefix
	Problems, Warnings []services.Problem
	Sources            []api.Source
	// Skipped lists the entries of source directories that are not read.
	Skipped []string
	// Held means that the brake holds a change.
	Held bool
	// Nothing means that nothing is valid or remembered, as there are problems or
	// no files at all: the kernel must be left as it is.
	Nothing bool
	// KeepUnknown means that some file is invalid and its earlier content is not
	// known. Services that the kernel holds and Catalog lacks may be that file's,
	// and must stay.
	KeepUnknown bool
	// SourceRevision is the lowest etcd revision over the active exports that have one, or 0.
	SourceRevision int64
	// Noticed is when the change was first seen, Took the time spent reading.
	Noticed time.Time
	Took    time.Duration

	record  *record            // for Remember
	dropped []services.Problem // those of Problems that cost only a recorded range
}

// Faults sorts the messages for a command that acts on the sources once. To it
// an old export or a dropped range is only a warning: the services still work.
func (r *Result) Faults() (problems, warnings []services.Problem) {
	for _, p := range r.Problems {
		if p.Kind == services.StaleExport || slices.Contains(r.dropped, p) {
			warnings = append(warnings, p)
		} else {
			problems = append(problems, p)
		}
	}
	return problems, append(warnings, r.Warnings...)
}
