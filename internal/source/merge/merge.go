// Package merge decides which services are active when files are invalid, in
// conflict or gone. It knows no disk and no clock, and Decide changes nothing.
//
// Each decision looks at every file, and takes these steps. file.go picks the
// version that the file uses; offer.go validates it, unless that has been done;
// place.go puts what differs through the conflict rule; removals.go queues
// removals, and guard.go blocks too many; report.go words the outcome.
package merge

import (
	"cmp"
	"net/netip"
	"path/filepath"
	"slices"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/config"
	"stillproxy/internal/source/files"
	"stillproxy/services"
)

// The codes of this package. Those of package services occur too.
var (
	// RemovalBlocked is a change that the mass-removal guard blocks.
	RemovalBlocked = conditions.Define("blocked", conditions.Stale)
	// StaleExport is an export that is older than stale_after.
	StaleExport = conditions.Define("stale-export", conditions.Stale)
	// RangeNotRouted is a recorded service range that would cut the host off.
	RangeNotRouted = conditions.Define("range-not-routed", conditions.Stale)
)

// Options are fixed for the life of a State. source.Options explains them.
type Options struct {
	ConfigRequired, NoOverrides bool
	// SourcesGiven means that a command's arguments replace the configured sources.
	SourcesGiven bool
	// Defaults is used instead of a settings file that need not exist.
	Defaults *files.Content
	Gateways Gateways
}

// Input is all that a decision is told of the world.
type Input struct {
	files.View
	// Earlier holds, by path, the content that files are rolled back to. It is nil for one that was not there.
	Earlier map[string]*files.Content
	Now     time.Time
	// Reload means that someone waits for the answer: removals are not delayed,
	// and rejected files are searched for further errors.
	Reload bool
	// Force turns the mass-removal guard off.
	Force bool
}

// Outcome is what a decision makes active. It never changes.
type Outcome struct {
	Settings *config.Settings
	Catalog  *services.Catalog
	// Files starts with the settings file. One that has not changed keeps its Good pointer.
	Files        []*File
	ServiceCIDRs []netip.Prefix
	Skipped      []string

	Conditions []conditions.Condition
	// BlockedOf is not zero while the guard blocks: the number of services when it began to.
	BlockedOf int
	// Removing means that a removal is pending.
	Removing bool
	// Wake is when to decide again though no file has changed, or zero.
	Wake time.Time

	settings *files.Content // invalid only if there has never been a valid one
	rules    *rules
	cluster  services.Cluster
	removals []removal
	firmAt   time.Time // until then a block may be no more than a directory being filled again
}

// State is the last outcome, with an index of its services.
type State struct {
	*Outcome
	options Options
	active  map[services.Name]*definition
	claims  services.Claims
}

// New returns a state with no services. served are the ranges of the last run, if any.
func New(o Options, settings *files.Content, served []netip.Prefix) *State {
	return &State{
		Outcome: &Outcome{Settings: settings.Settings, settings: settings, ServiceCIDRs: served},
		options: o, active: map[services.Name]*definition{},
	}
}

// Decision is an outcome that is not yet the state's.
type Decision struct {
	*Outcome
	from   *State
	in     Input
	layout files.Layout
	*placement
	losses int                               // how many services would go, if nothing held them back
	notes  map[string][]conditions.Condition // by path: what placing its services has found
}

// Decide works out what follows from the state and the files. New settings are
// used if they do no harm; otherwise the files are merged under the old ones.
func Decide(s *State, in Input) *Decision {
	var refusal []conditions.Condition
	blockedOf := 0
	own := in.Next.Entries[0]
	next := cmp.Or(in.Earlier[own.Path], s.offeredSettings(own.Reading))
	if next != nil && next != s.settings {
		refusal = s.options.Gateways.refuse(own.Path, next, s.ServiceCIDRs)
		if refusal == nil {
			d := s.decide(in, next, in.Next, nil)
			refusal = d.objections()
			if refusal == nil {
				return d.conclude()
			}
			if refusal[0].Code == RemovalBlocked {
				blockedOf = d.BlockedOf
			}
		}
	}
	d := s.decide(in, s.settings, in.Current, refusal)
	d.BlockedOf = max(d.BlockedOf, blockedOf)
	return d.conclude()
}

// Commit makes a decision the state's. Other decisions from that state are then void.
func (s *State) Commit(d *Decision) *Outcome {
	s.active = services.Overlay(s.active, d.changes, func(next *definition) bool { return next == nil })
	d.claims.Commit()
	s.Outcome = d.Outcome
	return s.Outcome
}

func (s *State) begin(in Input, settings *files.Content, layout files.Layout) *Decision {
	return &Decision{
		Outcome: &Outcome{Settings: settings.Settings, settings: settings, Skipped: layout.Skipped},
		from:    s, in: in, layout: layout, notes: map[string][]conditions.Condition{},
	}
}

func (s *State) decide(in Input, settings *files.Content, layout files.Layout, refusal []conditions.Condition) *Decision {
	d := s.begin(in, settings, layout)
	d.gatherFiles()
	if refusal != nil {
		d.Files[0].reject(refusal...)
	}
	// Rejecting a file may change the service range, and with it what is valid.
	for again := true; again; {
		d.makeOffers()
		again = d.rejectInvalid(true) || d.rejectInvalid(false) ||
			d.rejectPastLimit("endpoints", services.MaxEndpoints, func(o *offer) int { return o.endpoints }) ||
			d.rejectPastLimit("services", services.MaxServices, func(o *offer) int { return len(o.definitions) })
	}
	d.settle()
	return d
}

// offeredSettings returns the settings that the file asks for, if they are valid.
func (s *State) offeredSettings(r *files.Reading) *files.Content {
	if s.needsNoSettingsFile(r) {
		return s.options.Defaults
	}
	return r.Valid()
}

func (s *State) needsNoSettingsFile(r *files.Reading) bool {
	return r != nil && r.State == files.Missing && !s.options.ConfigRequired && s.settings == s.options.Defaults
}

// objections looks at a decision under new settings for harm that they do.
func (d *Decision) objections() []conditions.Condition {
	own := d.Files[0]
	say := func(rest []conditions.Condition, format string, args ...any) []conditions.Condition {
		const shown = 10
		first := services.Invalid.In(own.Path, "these settings are not used, as "+format, args...)
		return append([]conditions.Condition{first}, rest[:min(len(rest), shown)]...)
	}
	switch {
	case own.Good != d.settings && own.blockedAs == "":
		return own.why
	case len(d.strained) > 0:
		return say(d.strained, "they would make active services invalid: fix the settings, or change those services with them")
	case d.overruns || own.blockedAs != "":
		block := d.Conditions[0] // only the guard has reported so far
		block.File = own.Path
		return []conditions.Condition{block}
	}
	before := d.from.Settings.Sources
	for _, f := range d.Files[1:] {
		isNew := !slices.Contains(before, f.Path) && !slices.Contains(before, filepath.Dir(f.Path))
		if d.losses > 0 && isNew && (f.unreachable || len(f.why) > 0 && f.Good == nil) {
			return say(f.why, "services would go while the new source %s is missing or invalid: fix it, or its name", f.Path)
		}
	}
	return nil
}
