package source

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"stillproxy/internal/source/store"
	"stillproxy/services"
	"stillproxy/services/kube"
)

// plan is a decision that has not been taken yet. Making it changes only the
// ledger's claims, which undo puts back.
type plan struct {
	ledger   *ledger
	view     view
	layout   layout
	settings *content

	slots   []*slot
	byPath  map[string]*slot
	cluster services.Cluster
	rules   *rules

	placement
	lastLoss time.Time

	heldOf   int // not zero when the brake holds
	firmAt   time.Time
	hold     services.Problem
	overruns bool // holding files is not enough: the settings do the harm
}

// slot is a file within a plan.
type slot struct {
	file
	before  *file // never nil
	reading *reading

	muted, unreachable bool
	gone               bool // it is no longer among the sources
	held               bool // by the brake
	rejected           bool // its latest content is not used
	problems, warnings []services.Problem
	document           *services.Document
	// partial is what is sound in a rejected file.
	partial *services.Document
}

var noFile = &file{offer: &offer{}, settled: true}

// plan works out what would be in force under the settings. The files in held,
// and the settings file if it is refused, keep their last good content.
func (l *ledger) plan(v view, settings *content, layout layout, refused []services.Problem, held map[string]bool) *plan {
	p := &plan{ledger: l, view: v, layout: layout, settings: settings, byPath: map[string]*slot{}, lastLoss: l.lastLoss}
	p.addSlots()
	for _, s := range p.slots {
		p.choose(s, held[s.path])
	}
	if len(refused) > 0 {
		p.slots[0].reject(refused)
	}
	// Rejecting a file may change the service range, and with it what is valid.
	for again := true; again; {
		p.joinExports()
		p.gatherCluster()
		p.rules = l.rulesFor(settings.settings, p.cluster.ServiceCIDRs)
		p.judge()
		again = p.rejectInvalid() || p.rejectPastLimits()
	}
	p.place(held != nil)
	return p
}

func (p *plan) addSlots() {
	known := make(map[string]*file, len(p.ledger.files))
	for _, f := range p.ledger.files {
		known[f.path] = f
	}
	add := func(s *slot, path string) {
		if p.byPath[path] == nil {
			s.path, s.before = path, cmp.Or(known[path], noFile)
			p.slots, p.byPath[path] = append(p.slots, s), s
		}
	}
	var outOfSight []*file
	for _, e := range p.layout.entries {
		if e.unreachable {
			before := len(outOfSight)
			for _, f := range p.ledger.files {
				if filepath.Dir(f.path) == e.path && f.path != p.ledger.options.ConfigPath {
					outOfSight = append(outOfSight, f)
				}
			}
			optional := p.settings.settings.DefaultSources && p.ledger.options.Sources == nil
			if optional && len(outOfSight) == before && (e.reading == nil || e.reading.missing) {
				continue
			}
		}
		add(&slot{reading: e.reading, muted: e.muted, unreachable: e.unreachable}, e.path)
	}
	for _, f := range outOfSight {
		add(&slot{rejected: p.byPath[filepath.Dir(f.path)].reading != nil}, f.path)
	}
	for _, f := range p.ledger.files {
		if p.byPath[f.path] == nil && f.goneAt.IsZero() {
			p.lastLoss = p.view.now
		}
		add(&slot{gone: true}, f.path)
	}
}

// choose gives a slot its latest content if that could be read, and else its last good one.
func (p *plan) choose(s *slot, held bool) {
	s.good = s.before.good
	r := s.reading
	switch {
	case s.gone:
		s.goneAt = cmp.Or(s.before.goneAt, p.view.now)
		if held {
			s.gone, s.held, s.rejected = false, true, true
		} else if !p.waits(s.goneAt, s.good) {
			s.good = nil
		}
	case r == nil:
	case s == p.slots[0] && p.ledger.needsNoSettingsFile(r):
		s.good, s.reading = p.ledger.defaults, nil
		s.problems = s.good.problems // of the flags
	case r.content == nil:
		s.reject([]services.Problem{{File: s.path, Message: r.fault}})
	case len(r.content.problems) > 0:
		s.reject(r.content.problems)
		s.partial = r.content.document
	case held && r.content != s.good:
		s.held, s.rejected = true, true
	default:
		s.good = r.content
		if s.good.objects != nil && !s.good.completed {
			var previous *kube.Objects
			if s.before.good != nil {
				previous = s.before.good.objects
			}
			s.good.objects.KeepLastGood(previous)
			s.good.completed = true
		}
	}
}

func (s *slot) reject(problems []services.Problem) {
	s.good, s.rejected = s.before.good, true
	s.problems = append(s.problems, problems...)
}

func (s *slot) isNew() bool { return s.good != nil && s.good != s.before.good }

func (s *slot) isExport() bool {
	c := cmp.Or(s.good, s.before.good)
	return c != nil && c.kind == store.Export
}

// joinExports gives every slot its document. The endpoints of a service in one
// export may stand in another.
func (p *plan) joinExports() {
	var exports []*slot
	var objects []*kube.Objects
	for _, s := range p.slots {
		switch s.document = nil; {
		case s.good == nil || s.muted:
		case s.good.objects != nil:
			exports, objects = append(exports, s), append(objects, s.good.objects)
		default:
			s.document = s.good.document
		}
	}
	for i, document := range p.ledger.memos.join(objects) {
		exports[i].document = document
	}
}

func (p *plan) gatherCluster() {
	var all services.Cluster
	for _, s := range p.slots {
		if s.document != nil {
			all.ServiceCIDRs = append(all.ServiceCIDRs, s.document.Cluster.ServiceCIDRs...)
			all.AddedCIDRs = append(all.AddedCIDRs, s.document.Cluster.AddedCIDRs...)
			all.Nodes = append(all.Nodes, s.document.Cluster.Nodes...)
		}
	}
	slices.SortFunc(all.Nodes, func(a, b services.Node) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), a.Address.Compare(b.Address))
	})
	p.cluster = services.Cluster{ServiceCIDRs: services.SortedRanges(all.ServiceCIDRs), AddedCIDRs: services.SortedRanges(all.AddedCIDRs), Nodes: slices.Compact(all.Nodes)}
}

// rejectInvalid rejects the changed TOML files that hold an invalid service.
// Those that record a service range go first, as it may be what faults the others.
func (p *plan) rejectInvalid() (rejected bool) {
	for _, withRange := range []bool{true, false} {
		for _, s := range p.slots {
			if s.isNew() && !s.isExport() && len(s.offer.problems) > 0 && withRange == (len(s.document.Cluster.ServiceCIDRs) > 0) {
				s.partial = s.document
				s.reject(s.offer.problems)
				rejected = true
			}
		}
		if rejected {
			break
		}
	}
	return rejected
}

// rejectPastLimits rejects the changed files whose growth does not fit.
func (p *plan) rejectPastLimits() (rejected bool) {
	growth := func(s *slot) (serviceCount, endpointCount int) {
		if !s.isNew() {
			return 0, 0
		}
		return max(0, len(s.offer.definitions)-len(s.before.offer.definitions)), max(0, s.offer.endpoints-s.before.offer.endpoints)
	}
	var serviceCount, endpointCount int
	for _, s := range p.slots {
		if more, moreEndpoints := growth(s); !s.gone {
			serviceCount += len(s.offer.definitions) - more
			endpointCount += s.offer.endpoints - moreEndpoints
		}
	}
	for _, s := range p.slots {
		var past string
		switch more, moreEndpoints := growth(s); {
		case more > 0 && serviceCount+more > services.MaxServices:
			past = fmt.Sprintf("%d services, past the limit of %d", serviceCount+more, services.MaxServices)
		case moreEndpoints > 0 && endpointCount+moreEndpoints > services.MaxEndpoints:
			past = fmt.Sprintf("%d endpoints, past the limit of %d", endpointCount+moreEndpoints, services.MaxEndpoints)
		default:
			serviceCount, endpointCount = serviceCount+more, endpointCount+moreEndpoints
			continue
		}
		s.reject([]services.Problem{{File: s.path, Message: "with this file the sources hold " + past + ": remove some"}})
		rejected = true
	}
	if !rejected && endpointCount > services.MaxEndpoints {
		return p.rejectAddedEndpoints(endpointCount)
	}
	return rejected
}

// rejectAddedEndpoints is for endpoints that came to a file from outside it:
// from an override, or from another export.
func (p *plan) rejectAddedEndpoints(count int) (rejected bool) {
	message := fmt.Sprintf("with this file the sources hold %d endpoints, past the limit of %d: remove some", count, services.MaxEndpoints)
	for _, s := range slices.Backward(p.slots) {
		if s.isNew() && (s.isExport() || s == p.slots[0]) {
			s.reject([]services.Problem{{File: s.path, Message: message}})
			return true
		}
	}
	return false
}
