package merge

import (
	"cmp"
	"slices"

	"stillproxy/internal/conditions"
	"stillproxy/services"
)

// candidate is an offered definition that is not active.
type candidate struct {
	*definition
	// holder is the service that it has lost to, with the problem. A candidate
	// that comes to a placement with one gets no try.
	holder  *services.Service
	problem conditions.Condition
}

// noRoom stands as the holder of a candidate that waits because of services.MaxRules.
var noRoom = new(services.Service)

// placement is who holds each name and address after a decision.
type placement struct {
	from    *State
	claims  *services.Claims
	changes map[services.Name]*definition // nil for a service that goes
	// displaced are the definitions that were active, and that no file offers now.
	displaced []*definition
	losers    []candidate
	kept      []*definition // active, though no file offers them
	ruleCount int
	// strained lists the errors that new rules find in what stays active.
	strained []conditions.Condition
	// overruns means that new overrides would take away what the guard keeps.
	overruns bool
}

// differences returns what there is to settle, in the order of the files.
func (d *Decision) differences() (offered []candidate, displaced []*definition) {
	saving, most := map[string]bool{}, 0
	for _, f := range d.Files {
		if d.justGone(f) {
			saving[f.Path] = true
		}
		most += len(f.offer.definitions)
	}
	offered = make([]candidate, 0, max(0, most-len(d.from.active)))
	active := d.from.active
	for _, f := range d.Files {
		if f.offer == f.before.offer {
			for _, c := range f.before.waiting {
				// A file that is being saved gives its rivals no opening.
				if holder := active[c.holder.Name]; holder == nil || !saving[holder.file] {
					c.holder = nil
				}
				offered = append(offered, c)
			}
			displaced = append(displaced, f.before.kept...)
			continue
		}
		stays := make(map[*definition]bool, len(f.offer.definitions))
		for _, next := range f.offer.definitions {
			if active[next.Name] == next {
				stays[next] = true
			} else {
				offered = append(offered, candidate{definition: next})
			}
		}
		for _, old := range slices.Concat(f.before.offer.definitions, f.before.kept) {
			if !stays[old] && active[old.Name] == old {
				displaced = append(displaced, old)
			}
		}
	}
	return offered, displaced
}

// place makes each offered definition active as far as the conflict rule lets it.
// The services in stay keep their definitions.
func (d *Decision) place(stay map[services.Name]removalState) {
	offered, displaced := d.differences()
	d.beginPlacement(len(offered))
	d.displaced = displaced
	all := make([]services.Contender, len(offered))
	// A service's replacement is the candidate from the same file, or else the first.
	replacements := map[services.Name]*services.Contender{}
	for i, c := range offered {
		if c.holder == nil {
			all[i].Wanted = c.Service
		}
		if c.exported {
			all[i].Kind = services.FromExport
		}
		if old := d.from.active[c.Name]; old != nil && (replacements[c.Name] == nil || c.file == old.file) {
			replacements[c.Name] = &all[i]
		}
	}
	// A file that has a service in an invalid form has not given it up. Only
	// a service that it has itself is kept from the replacement of another file.
	for _, f := range d.Files {
		for _, name := range f.offer.invalid {
			if old := d.from.active[name]; old != nil && (old.file == f.Path || replacements[name] == nil) {
				replacements[name] = nil
			}
		}
	}
	for _, old := range displaced {
		replacement, named := replacements[old.Name]
		if stay[old.Name] != served || named && replacement == nil {
			d.kept = append(d.kept, old)
			continue
		}
		d.claims.Remove(old.Service)
		d.changes[old.Name] = nil
		if replacement != nil {
			replacement.Active = old.Service
		} else {
			d.ruleCount -= old.Rules()
		}
	}
	d.makeRoom(offered, all)
	d.claims.Resolve(all)
	for i, c := range offered {
		d.adopt(c, &all[i])
	}
	for i, old := range d.kept {
		if d.rules != d.from.rules && !old.partial {
			d.kept[i] = d.redefine(old, stay[old.Name])
		}
	}
}

func (d *Decision) beginPlacement(size int) {
	d.placement = &placement{
		from: d.from, claims: d.from.claims.Draft(),
		changes: make(map[services.Name]*definition, size), ruleCount: d.from.Catalog.Size().Rules,
	}
}

// adopt notes what the conflict rule has made of a candidate.
func (p *placement) adopt(c candidate, result *services.Contender) {
	if result.Holder != nil {
		c.holder, c.problem = result.Holder, result.Problem
	}
	if c.holder != nil {
		p.losers = append(p.losers, c)
	}
	switch result.Served {
	case nil:
	case result.Wanted:
		p.changes[c.Name] = c.definition
	case result.Active:
		p.kept = append(p.kept, p.from.active[c.Name])
		delete(p.changes, c.Name)
	default:
		// A part is kept, and its whole goes on waiting.
		part := *c.definition
		part.Service, part.base, part.partial = result.Served, result.Served, true
		p.kept = append(p.kept, &part)
		p.changes[c.Name] = &part
	}
}

// makeRoom holds back the candidates that would take the active services past
// services.MaxRules. What grows least goes first, so that a huge service costs only itself.
func (p *placement) makeRoom(offered []candidate, all []services.Contender) {
	var order []int
	growth := make([]int, len(all))
	for i, c := range offered {
		// One whose name is taken will lose anyway, and needs no room.
		if c.holder != nil || p.find(c.Name) != nil {
			continue
		}
		order, growth[i] = append(order, i), c.Rules()
		if all[i].Active != nil {
			growth[i] -= all[i].Active.Rules()
		}
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(growth[a], growth[b]) })
	for _, i := range order {
		if c := &offered[i]; !p.grow(growth[i]) {
			c.holder, c.problem = noRoom, c.PastMaxRules(p.ruleCount+growth[i])
			all[i].Wanted = nil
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

// redefine returns a definition that no file offers now, under new rules.
func (d *Decision) redefine(old *definition, state removalState) *definition {
	next, problems, _ := d.define(old.base, old.file, old.exported, d.rules)
	if state == blocked && (len(problems) > 0 || !covers(next.Service, old.Service)) {
		d.overruns = true
		return old
	}
	if growth := next.Rules() - old.Rules(); len(problems) == 0 && !d.grow(growth) {
		problems = append(problems, next.PastMaxRules(d.ruleCount+growth))
	}
	if len(problems) == 0 && next != old {
		d.claims.Remove(old.Service)
		one := []services.Contender{{Wanted: next.Service, Active: old.Service}}
		d.claims.Resolve(one)
		if one[0].Holder == nil {
			d.changes[old.Name] = next
			return next
		}
		problems = append(problems, one[0].Problem)
	}
	if state == served {
		d.strained = append(d.strained, problems...)
	}
	return old
}

// find returns the named service as the placement has it, or nil.
func (p *placement) find(name services.Name) *definition {
	if next, changed := p.changes[name]; changed {
		return next
	}
	return p.from.active[name]
}
