package source

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"time"

	"stillproxy/services"
)

// ledger holds what is in force, and has all the rules by which that changes.
// It knows no disk and no clock: decide is told of both.
//
// A decision is made in steps, each in a file of its own. plan.go picks each
// file's content, new or last good; offer.go validates it; place.go settles
// conflicts; linger.go delays removals; brake.go refuses too many; report.go
// words the outcome.
type ledger struct {
	options  *Options
	defaults *content

	settings *content // in force; invalid only if there has never been a valid one
	rules    *rules
	files    []*file
	inForce  map[services.Name]*definition
	claims   services.Claims
	catalog  *services.Catalog
	heldOf   int       // while the brake holds, the number of services when it began to
	firmAt   time.Time // when the hold stops being provisional
	serving  bool      // something has been in force, so an empty catalog is meant

	served       []netip.Prefix // the active service ranges
	flagProblems []services.Problem

	lingering map[*definition]time.Time // since when each waits to go, or to be emptied
	lastLoss  time.Time                 // when the latest of them was seen

	memos memos
}

// definition is a service as one file defines it. It never changes.
type definition struct {
	base    *services.Service // as written
	service *services.Service // with the overrides
	file    string
}

// file is the standing of one path after a decision. It never changes afterwards.
type file struct {
	path    string
	good    *content // the last good content; nil if there is none
	offer   *offer   // what good comes to; never nil
	placed  []*definition
	settled bool      // exactly the offer is in force
	goneAt  time.Time // when it was first missed
	heldAs  string    // the identity of the change that the brake holds
}

func newLedger(o *Options, defaults *content) *ledger {
	return &ledger{options: o, defaults: defaults, inForce: map[services.Name]*definition{}}
}

// decide puts in force what the view allows. It also returns when to decide
// again though nothing has changed, which is zero for never.
func (l *ledger) decide(v view) (*Result, time.Time) {
	defer l.memos.sweep()
	next := l.offeredSettings(v.next.entries[0].reading)
	var refusal refusal
	if next != nil && next != l.settings {
		refusal.problems = l.unsafeSettings(next)
	}
	if next != nil && next != l.settings && refusal.problems == nil {
		p := l.planWithBrake(v, next, v.next, nil)
		if refusal = p.objections(); len(refusal.problems) == 0 {
			return l.commit(p)
		}
		p.undo()
	}
	p := l.planWithBrake(v, l.settings, v.current, refusal.problems)
	if p.heldOf == 0 {
		p.heldOf = refusal.heldOf
	}
	return l.commit(p)
}

// offeredSettings returns the settings that the file asks for, if they are valid.
func (l *ledger) offeredSettings(r *reading) *content {
	switch {
	case r == nil:
		return nil
	case l.needsNoSettingsFile(r):
		return l.defaults
	case r.content == nil || len(r.content.problems) > 0:
		return nil
	}
	return r.content
}

func (l *ledger) needsNoSettingsFile(r *reading) bool {
	return r.missing && !l.options.ConfigRequired && l.settings == l.defaults
}

// startingSettings is for a start with none remembered: what can be read of an
// invalid file is closer to the operator's wish than the defaults.
func (l *ledger) startingSettings(r *reading) *content {
	if r != nil && r.content != nil {
		return l.withoutUnsafeRanges(r.content)
	}
	return l.defaults
}

// refusal is why new settings are not put in force.
type refusal struct {
	problems []services.Problem
	heldOf   int
}

// objections looks at a plan made under new settings for harm that they do.
func (p *plan) objections() refusal {
	own := p.slots[0]
	say := func(format string, args ...any) []services.Problem {
		return []services.Problem{{File: own.path, Message: fmt.Sprintf(format, args...)}}
	}
	switch {
	case own.held || p.overruns:
		return refusal{[]services.Problem{p.hold}, p.heldOf}
	case own.good != p.settings:
		return refusal{problems: own.problems}
	case len(p.strained) > 0:
		const shown = 10
		problems := say("these settings are not used, as they would make services in force invalid: mend the settings, or change those services with them")
		return refusal{problems: append(problems, p.strained[:min(len(p.strained), shown)]...)}
	}
	if before := p.ledger.settings.settings.Sources; len(p.lost) > 0 {
		for _, s := range p.slots[1:] {
			isNew := !slices.Contains(before, s.path) && !slices.Contains(before, filepath.Dir(s.path))
			if isNew && (s.unreachable || len(s.problems) > 0 && s.good == nil) {
				problems := say("these settings are not used, as services would go while the new source %s is missing or invalid: mend it, or its name", s.path)
				return refusal{problems: append(problems, s.problems...)}
			}
		}
	}
	return refusal{}
}

func (l *ledger) commit(p *plan) (*Result, time.Time) {
	l.settings, l.rules, l.heldOf, l.lingering, l.lastLoss = p.settings, p.rules, p.heldOf, p.lingering, p.lastLoss
	l.firmAt, l.files = p.firmAt, nil
	for _, s := range p.slots {
		if s.good != nil || len(s.placed) > 0 {
			kept := s.file
			l.files = append(l.files, &kept)
		}
	}
	for name, d := range p.changes {
		if l.inForce[name] = d; d == nil {
			delete(l.inForce, name)
		}
	}
	if l.catalog == nil || len(p.changes) > 0 || !sameCluster(p.cluster, l.catalog.Cluster()) {
		l.catalog = services.NewCatalog(changed(l.catalog.Services(), p.changes), p.cluster, l.catalog)
	}
	r, wake := p.report()
	p.dropUnsafeRanges(r)
	r.Nothing = !l.serving && len(l.inForce) == 0 && (len(r.Problems) > 0 || len(r.Sources)+len(r.ServiceCIDRs) == 0)
	l.serving = !r.Nothing
	return r, wake
}

// changed returns a sorted list with the changes made, at the cost of a copy
// rather than of a sort.
func changed(list []*services.Service, changes map[services.Name]*definition) []*services.Service {
	names := make([]services.Name, 0, len(changes))
	for name := range changes {
		names = append(names, name)
	}
	slices.SortFunc(names, services.Name.Compare)
	result := make([]*services.Service, 0, len(list)+len(names))
	for _, name := range names {
		i, found := slices.BinarySearchFunc(list, name, func(s *services.Service, n services.Name) int { return s.Name.Compare(n) })
		result = append(result, list[:i]...)
		if list = list[i:]; found {
			list = list[1:]
		}
		if d := changes[name]; d != nil {
			result = append(result, d.service)
		}
	}
	return append(result, list...)
}

func sameCluster(a, b services.Cluster) bool {
	return slices.Equal(a.ServiceCIDRs, b.ServiceCIDRs) && slices.Equal(a.Nodes, b.Nodes)
}
