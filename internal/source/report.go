package source

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"stillproxy/internal/daemon/api"
	"stillproxy/services"
)

// report words a plan that has been put in force, and says when time alone will
// next change the outcome.
func (p *plan) report() (r *Result, wake time.Time) {
	r = &Result{
		Settings: p.settings.settings, Catalog: p.ledger.catalog, ServiceCIDRs: p.rules.ranges,
		Problems: slices.Clone(p.layout.problems), Warnings: slices.Clone(p.layout.warnings), Skipped: p.layout.skipped, Held: p.heldOf > 0,
	}
	if p.view.thorough {
		p.examineRejected()
	}
	for _, s := range p.slots {
		due := p.checkAge(s)
		if s.gone && (s.good != nil || len(s.placed) > 0) {
			due = p.nextLook(s.goneAt)
		}
		wake = earliest(wake, due)
		if !s.gone {
			s.problems, s.warnings = slices.Concat(s.problems, s.offer.problems), slices.Concat(s.warnings, s.offer.warnings)
		}
		if s.muted && s.good != nil && s.good.document != nil {
			s.warnings = append(s.warnings, s.good.document.Warnings...)
		}
		r.Problems, r.Warnings = append(r.Problems, s.sorted(s.problems)...), append(r.Warnings, s.sorted(s.warnings)...)
		if s.reading != nil && !s.muted || len(s.placed) > 0 {
			r.Sources = append(r.Sources, s.source())
		}
	}
	for _, seen := range p.lingering {
		wake = earliest(wake, p.nextLook(seen))
	}
	if p.hold.Message != "" && !slices.Contains(r.Problems, p.hold) {
		r.Problems = slices.Insert(r.Problems, 0, p.hold)
	}
	r.Warnings = append(r.Warnings, p.idleOverrides()...)
	return r, wake
}

// sorted puts a file's messages in the order of its lines, without repeats.
func (s *slot) sorted(list []services.Problem) []services.Problem {
	if len(list) < 2 {
		return list
	}
	seen := make(map[services.Problem]bool, len(list))
	list = slices.DeleteFunc(list, func(p services.Problem) bool {
		repeat := seen[p]
		seen[p] = true
		return repeat
	})
	place := func(p services.Problem) int {
		if p.File != s.path {
			return math.MaxInt
		}
		return p.Line
	}
	slices.SortStableFunc(list, func(a, b services.Problem) int { return cmp.Compare(place(a), place(b)) })
	return list
}

func (s *slot) source() api.Source {
	source := api.Source{Path: s.path, Services: len(s.placed), Rejected: s.rejected || !s.isExport() && len(s.offer.problems) > 0}
	c := cmp.Or(s.good, s.before.good)
	if s.reading != nil {
		source.Modified, c = s.reading.modified, cmp.Or(c, s.reading.content)
	}
	if c != nil {
		source.Format = c.format
	}
	return source
}

// checkAge adds a problem for a stale export, or returns when it will be one.
func (p *plan) checkAge(s *slot) time.Time {
	limit := p.settings.settings.StaleAfter
	if limit <= 0 || !s.isExport() || s.rejected || s.reading == nil {
		return time.Time{}
	}
	if due := s.reading.modified.Add(limit); due.After(p.view.now) {
		return due
	}
	stale := services.Problem{File: s.path, Kind: services.StaleExport, Message: fmt.Sprintf(
		"the export is stale: it was written at %s, and stale_after is %s: check the job that makes it", s.reading.modified.Format(time.RFC3339), limit)}
	s.problems = append(s.problems, stale)
	return time.Time{}
}

// examineRejected reports what else is wrong with files that are invalid, so
// that one run shows it all.
func (p *plan) examineRejected() {
	defer p.undoTo(len(p.journal))
	for _, s := range p.slots {
		if s.partial == nil || s.muted {
			continue
		}
		ranges := services.SortedRanges(slices.Concat(p.cluster.ServiceCIDRs, s.partial.Cluster.ServiceCIDRs))
		o := p.ledger.newOffer(s.path, s.partial, false, p.ledger.rulesFor(p.settings.settings, ranges))
		s.problems, s.warnings = slices.Concat(s.problems, o.problems), slices.Concat(s.warnings, o.warnings)
		for _, d := range o.definitions {
			if holder, problem := p.add(d.service); holder != nil && holder.Origin.File != s.path {
				s.problems = append(s.problems, problem)
			}
		}
	}
}

// idleOverrides warns of names that may be misspelt. While a file is rejected,
// or only some sources are read, the service may just be out of sight.
func (p *plan) idleOverrides() (warnings []services.Problem) {
	if p.ledger.options.Sources != nil || slices.ContainsFunc(p.slots, func(s *slot) bool { return s.rejected }) {
		return nil
	}
	for _, pattern := range slices.Sorted(maps.Keys(p.rules.exact)) {
		if name, err := services.ParseName(pattern); err == nil && p.ledger.inForce[name] == nil {
			at := p.rules.exact[pattern].Values.Origin
			warnings = append(warnings, services.Problem{
				File: at.File, Line: at.Line,
				Message: "the override for " + pattern + " matches no service: check the name and namespace, or remove it",
			})
		}
	}
	return warnings
}

// sameAs reports whether two results say the same.
func (r *Result) sameAs(other *Result) bool {
	return r.Settings == other.Settings && r.Catalog == other.Catalog && r.Held == other.Held && r.Nothing == other.Nothing &&
		slices.Equal(r.ServiceCIDRs, other.ServiceCIDRs) && slices.Equal(r.Sources, other.Sources) && slices.Equal(r.Skipped, other.Skipped) &&
		slices.Equal(r.Problems, other.Problems) && slices.Equal(r.Warnings, other.Warnings)
}
