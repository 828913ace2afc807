package merge

import (
	"cmp"
	"slices"

	"stillproxy/services"
)

// noRoom stands as the holder of a candidate that waits because of services.MaxRules.
var noRoom = new(services.Service)

// makeRoom holds back the candidates that would take the active services past
// services.MaxRules. What grows least goes first, so that a huge service costs only itself.
// It comes after the displaced definitions are released, and before any candidate is placed.
func (p *placement) makeRoom() {
	p.ruleCount = p.from.Catalog.Size().Rules
	for name := range p.changes {
		p.ruleCount -= p.from.active[name].service.Rules()
	}
	type request struct {
		*candidate
		growth int
	}
	requests := make([]request, 0, len(p.candidates))
	for i := range p.candidates {
		c := &p.candidates[i]
		held := 0
		if c.replaces != nil {
			held = c.replaces.service.Rules()
		}
		p.ruleCount += held
		// One whose name is taken will lose anyway, and needs no room.
		if !c.frozen && p.find(c.base.Name) == nil {
			requests = append(requests, request{c, c.service.Rules() - held})
		}
	}
	slices.SortStableFunc(requests, func(a, b request) int { return cmp.Compare(a.growth, b.growth) })
	for _, r := range requests {
		if !p.grow(r.growth) {
			r.frozen, r.holder, r.problem = true, noRoom, r.service.PastMaxRules(p.ruleCount+r.growth)
		}
	}
}

// grow counts more rules, or fewer, and reports whether there was room for them.
func (p *placement) grow(by int) bool {
	fits := by <= 0 || p.ruleCount+by <= services.MaxRules
	if fits {
		p.ruleCount += by
	}
	return fits
}
