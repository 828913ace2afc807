package source

import (
	"slices"
	"time"

	"stillproxy/services"
)

// placement is how a plan settles who holds each name and address. It looks
// only at files that have changed, or that have something left to settle.
type placement struct {
	changes   map[services.Name]*definition // nil for a service that goes
	lingering map[*definition]time.Time
	// lost lists what is in force, and goes or is left with no usable endpoint.
	lost []*definition
	// strained lists the faults that new rules find in what stays in force.
	strained []services.Problem

	journal []claimStep
}

type claimStep struct {
	service *services.Service
	added   bool
}

// candidate is an offered definition that is not in force.
type candidate struct {
	*definition
	slot *slot
	// old is the definition in force that it replaces, and that stays if it fails.
	old     *definition
	placed  bool
	holder  *services.Service
	problem services.Problem
}

// place puts each offer in force as far as it conflicts with nothing that is.
// With holding set, no file takes away a service or its last endpoint.
func (p *plan) place(holding bool) {
	p.changes, p.lingering = map[services.Name]*definition{}, map[*definition]time.Time{}
	candidates, displaced, spokenFor := p.differences()
	heirs, newcomers := p.findHeirs(candidates, displaced, spokenFor)

	seen := p.noteLosses(displaced, heirs, spokenFor)

	var kept, leavers []*definition
	for _, old := range displaced {
		switch name := old.base.Name; {
		case heirs[name] != nil && p.putOff(heirs[name], seen[old], holding):
			heirs[name].old, kept = nil, append(kept, old)
		case heirs[name] != nil:
			p.release(old)
		case spokenFor[name] || holding:
			kept = append(kept, old)
		default:
			p.release(old)
			leavers = append(leavers, old)
		}
	}
	for _, c := range p.placeHeirs(candidates, heirs) {
		kept = append(kept, c.old)
	}
	for _, old := range kept {
		p.keep(old)
	}

	// What a file that is being saved still holds is not for a rival that had lost to it before.
	saving := slices.ContainsFunc(p.slots, p.justGone)
	var rivals []*candidate
	for _, c := range newcomers {
		if saving && c.lostBefore() {
			rivals = append(rivals, c)
		} else {
			p.claim(c)
		}
	}
	for _, old := range leavers {
		p.linger(old, seen[old])
	}
	for _, c := range rivals {
		p.claim(c)
	}
	p.conclude(candidates, leavers)
}

// differences returns what is offered and not in force, what is in force and
// not offered, and the names that are offered only in an invalid form.
func (p *plan) differences() (candidates []*candidate, displaced []*definition, invalid map[services.Name]bool) {
	invalid = map[services.Name]bool{}
	for _, s := range p.slots {
		if s.offer == s.before.offer && s.before.settled && !s.gone {
			s.placed = s.before.placed
			continue
		}
		stays := make(map[*definition]bool, len(s.before.placed))
		if !s.gone {
			s.placed = make([]*definition, 0, len(s.offer.definitions))
			for _, d := range s.offer.definitions {
				if p.ledger.inForce[d.base.Name] == d {
					s.placed, stays[d] = append(s.placed, d), true
				} else {
					candidates = append(candidates, &candidate{definition: d, slot: s})
				}
			}
			for _, name := range s.offer.invalid {
				invalid[name] = true
			}
		}
		for _, d := range s.before.placed {
			if !stays[d] {
				displaced = append(displaced, d)
			}
		}
	}
	return candidates, displaced, invalid
}

// findHeirs picks the candidate that replaces each displaced definition: the one
// from the same file, or else the first. It adds the names whose heir must wait to spokenFor.
func (p *plan) findHeirs(
	candidates []*candidate, displaced []*definition, spokenFor map[services.Name]bool,
) (heirs map[services.Name]*candidate, newcomers []*candidate) {
	open := make(map[services.Name]*definition, len(displaced))
	for _, old := range displaced {
		open[old.base.Name] = old
	}
	// A file that has a service in an invalid form has not given it up.
	for _, s := range p.slots {
		for _, name := range s.offer.invalid {
			if old := open[name]; old != nil && old.file == s.path && !s.gone {
				delete(open, name)
			}
		}
	}
	heirs = map[services.Name]*candidate{}
	for _, c := range candidates {
		old := open[c.base.Name]
		if old == nil {
			continue
		}
		if c.lostBefore() && p.justGone(p.byPath[old.file]) {
			spokenFor[c.base.Name] = true
		} else if first := heirs[c.base.Name]; first == nil || first.file != old.file && c.file == old.file {
			heirs[c.base.Name] = c
		}
	}
	for _, c := range candidates {
		if heirs[c.base.Name] == c {
			c.old = open[c.base.Name]
		} else {
			newcomers = append(newcomers, c)
		}
	}
	return heirs, newcomers
}

func (c *candidate) lostBefore() bool { return c.slot.offer == c.slot.before.offer }

// placeHeirs starts with the old definitions released, so that services can swap
// addresses. It returns the heirs that failed, whose old definitions stand again.
func (p *plan) placeHeirs(candidates []*candidate, heirs map[services.Name]*candidate) (failed []*candidate) {
	for _, c := range candidates {
		if c.old == nil || p.claim(c) {
			continue
		}
		// Old definitions never conflict with each other, so whatever is in the way is an heir.
		for fallen := []*candidate{c}; len(fallen) > 0; {
			last := fallen[len(fallen)-1]
			holder, _ := p.add(last.old.service)
			if holder == nil {
				failed, fallen = append(failed, last), fallen[:len(fallen)-1]
				continue
			}
			evicted := heirs[holder.Name]
			p.release(evicted.definition)
			evicted.placed = false
			fallen = append(fallen, evicted)
		}
	}
	// An heir may have failed only because of another that has been evicted since.
	for count := -1; count != len(failed); {
		count = len(failed)
		failed = slices.DeleteFunc(failed, func(c *candidate) bool {
			if p.release(c.old); !p.claim(c) {
				_, _ = p.add(c.old.service)
			}
			return c.placed
		})
	}
	return failed
}

// keep leaves a definition in force that no file offers now, under the overrides of the plan.
func (p *plan) keep(old *definition) {
	d := old
	if p.rules != p.ledger.rules {
		laid, problems, _ := p.ledger.define(old.base, old.file, p.rules)
		if len(problems) == 0 && laid != old {
			p.release(old)
			if holder, problem := p.add(laid.service); holder == nil {
				d, p.changes[old.base.Name] = laid, laid
			} else {
				problems = append(problems, problem)
				_, _ = p.add(old.service)
			}
		}
		p.strained = append(p.strained, problems...)
	}
	s := p.byPath[d.file]
	s.placed = append(s.placed, d)
}

func (p *plan) conclude(candidates []*candidate, leavers []*definition) {
	offered := map[services.Name]bool{}
	for _, c := range candidates {
		if len(leavers) > 0 {
			offered[c.base.Name] = true
		}
		switch s := c.slot; {
		case c.placed:
			s.placed, p.changes[c.base.Name] = append(s.placed, c.definition), c.definition
			if c.old != nil && c.empties() {
				p.lost = append(p.lost, c.old)
			}
		case c.holder == nil: // it has been put off
		case s.isExport() && c.holder.Origin.File == s.path:
			s.warnings = append(s.warnings, c.problem)
		default:
			s.problems = append(s.problems, c.problem)
		}
	}
	for _, old := range leavers {
		if !offered[old.base.Name] {
			p.lost = append(p.lost, old)
		}
	}
	for _, s := range p.slots {
		s.settled = !s.gone && len(s.placed) == len(s.offer.definitions) && len(s.offer.invalid) == 0
	}
	for _, c := range candidates {
		c.slot.settled = c.slot.settled && c.placed
	}
}

func (p *plan) claim(c *candidate) bool {
	c.holder, c.problem = p.add(c.service)
	c.placed = c.holder == nil
	return c.placed
}

func (p *plan) add(s *services.Service) (*services.Service, services.Problem) {
	holder, problem := p.ledger.claims.Add(s)
	if holder == nil {
		p.journal = append(p.journal, claimStep{s, true})
	}
	return holder, problem
}

func (p *plan) release(d *definition) {
	p.ledger.claims.Remove(d.service)
	p.journal = append(p.journal, claimStep{d.service, false})
}

// undo takes back the plan's claims.
func (p *plan) undo() { p.undoTo(0) }

func (p *plan) undoTo(mark int) {
	for _, step := range slices.Backward(p.journal[mark:]) {
		if step.added {
			p.ledger.claims.Remove(step.service)
		} else {
			_, _ = p.ledger.claims.Add(step.service)
		}
	}
	p.journal = p.journal[:mark]
}
