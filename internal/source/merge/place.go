package merge

import (
	"slices"

	"stillproxy/internal/conditions"
	"stillproxy/services"
)

// candidate is an offered definition that is not active.
type candidate struct {
	*definition
	// holder is the service that it has lost to, with the problem; nil if none.
	holder  *services.Service
	problem conditions.Condition
	// frozen means that it lost to a file that is being saved, and gets no new try.
	frozen   bool
	placed   bool
	replaces *definition // what stays if it fails
}

// differences is what a decision has to settle, in the order of the files.
type differences struct {
	offered   []candidate
	displaced []*definition // active, and no longer offered
}

// placement is who holds each name and address after a decision.
type placement struct {
	from       *State
	claims     *services.Claims
	changes    map[services.Name]*definition // nil for a service that goes
	candidates []candidate
	ruleCount  int // of the services that will be active; see makeRoom
	kept       []*definition
	// strained lists the errors that new rules find in what stays active.
	strained []conditions.Condition
	// overruns means that new overrides would take away what the guard keeps.
	overruns bool
	losses   int
}

func (d *Decision) differences() (diff differences) {
	saving := map[string]bool{}
	for f := range d.drafts() {
		if d.justGone(f) {
			saving[f.Path] = true
		}
	}
	active := d.from.active
	for f := range d.drafts() {
		if f.offer == f.before.offer {
			for _, c := range f.before.waiting {
				c.frozen = c.holder != nil && active[c.holder.Name] != nil && saving[active[c.holder.Name].file]
				diff.offered = append(diff.offered, c)
			}
			diff.displaced = append(diff.displaced, f.before.kept...)
			continue
		}
		stays := make(map[*definition]bool, len(f.offer.definitions))
		for _, next := range f.offer.definitions {
			if active[next.base.Name] == next {
				stays[next] = true
			} else {
				diff.offered = append(diff.offered, candidate{definition: next})
			}
		}
		for _, old := range slices.Concat(f.before.offer.definitions, f.before.kept) {
			if !stays[old] && active[old.base.Name] == old {
				diff.displaced = append(diff.displaced, old)
			}
		}
	}
	return diff
}

func (s *State) newPlacement(size int) *placement {
	return &placement{from: s, claims: s.claims.Draft(), changes: make(map[services.Name]*definition, size)}
}

// place makes each offered definition active as far as it conflicts with nothing
// that is. The services in stay keep their definitions.
func (d *Decision) place(diff differences, stay map[services.Name]removalState) *placement {
	p := d.from.newPlacement(len(diff.offered))
	p.candidates = slices.Clone(diff.offered)
	// A service's replacement is the candidate from the same file, or else the first.
	replacements := make(map[services.Name]*candidate, len(diff.displaced))
	for i := range p.candidates {
		c := &p.candidates[i]
		if old := d.from.active[c.base.Name]; old != nil {
			if first := replacements[c.base.Name]; first == nil || first.file != old.file && c.file == old.file {
				replacements[c.base.Name] = c
			}
		}
	}
	// A file that has a service in an invalid form has not given it up.
	invalid, ownInvalid := map[services.Name]bool{}, map[services.Name]bool{}
	for i := 0; i < len(d.Files) && len(diff.displaced) > 0; i++ {
		for _, name := range d.Files[i].offer.invalid {
			if old := d.from.active[name]; old != nil {
				invalid[name], ownInvalid[name] = true, ownInvalid[name] || old.file == d.Files[i].Path
			}
		}
	}
	for _, old := range diff.displaced {
		name := old.base.Name
		c := replacements[name]
		if stay[name] != served || ownInvalid[name] || c == nil && invalid[name] {
			p.kept = append(p.kept, old)
			continue
		}
		p.claims.Remove(old.service)
		if p.changes[name] = nil; c != nil {
			c.replaces = old
		}
	}
	p.makeRoom()
	for _, c := range p.replace(replacements) {
		p.kept = append(p.kept, c.replaces)
		delete(p.changes, c.base.Name)
	}
	for i, old := range p.kept {
		if d.rules != d.from.rules {
			p.kept[i] = d.redefine(p, old, stay[old.base.Name])
		}
	}
	for i := range p.candidates {
		if c := &p.candidates[i]; c.placed || c.replaces == nil && p.claim(c) {
			p.changes[c.base.Name] = c.definition
		}
	}
	d.placeParts(p)
	return p
}

// placeParts serves an export's losers at what is free of their external addresses and
// node ports, as Kubernetes allows such a clash. A part is kept, and its whole goes on waiting.
func (d *Decision) placeParts(p *placement) {
	places := map[services.Name]int{}
	for i, old := range p.kept {
		places[old.base.Name] = i
	}
	for i := range p.candidates {
		c := &p.candidates[i]
		name := c.base.Name
		old := p.find(name)
		if c.placed || c.frozen || !c.exported || old != nil && c.replaces == nil {
			continue
		}
		if old != nil {
			p.claims.Remove(old.service)
		}
		part := d.claimPart(p, c)
		switch {
		case part == nil && old != nil:
			_, _ = p.claims.Add(old.service)
		case part == nil:
		case old != nil:
			p.kept[places[name]] = part
		default:
			p.kept = append(p.kept, part)
		}
		if part != nil && part != old {
			p.changes[name] = part
		}
	}
}

// claimPart returns nil unless the candidate can have all its ports at its cluster IPs.
func (d *Decision) claimPart(p *placement, c *candidate) *definition {
	rest := p.claims.Unclaimed(c.base)
	if rest == nil || len(rest.ClusterIPs) < len(c.base.ClusterIPs) || len(rest.Ports) < len(c.base.Ports) {
		return nil
	}
	part, problems, _ := d.define(rest, c.file, true, d.rules)
	if len(problems) > 0 {
		return nil
	}
	if holder, _ := p.claims.Add(part.service); holder != nil {
		return nil
	}
	c.problem.Message += "; it is served at its other addresses and ports"
	return part
}

// replace starts with the old definitions released, so that services can swap
// addresses. It returns the candidates that failed, whose old definitions stand again.
func (p *placement) replace(replacements map[services.Name]*candidate) (failed []*candidate) {
	for i := range p.candidates {
		c := &p.candidates[i]
		if c.replaces == nil || p.claim(c) {
			continue
		}
		// Old definitions never conflict with each other, so whatever is in the way is a replacement.
		for fallen := []*candidate{c}; len(fallen) > 0; {
			last := fallen[len(fallen)-1]
			holder, _ := p.claims.Add(last.replaces.service)
			if holder == nil {
				failed, fallen = append(failed, last), fallen[:len(fallen)-1]
				continue
			}
			evicted := replacements[holder.Name]
			p.claims.Remove(evicted.service)
			evicted.placed, fallen = false, append(fallen, evicted)
		}
	}
	// One may have failed only because of another that has been evicted since.
	for count := -1; count != len(failed); {
		count = len(failed)
		failed = slices.DeleteFunc(failed, func(c *candidate) bool {
			if p.claims.Remove(c.replaces.service); !p.claim(c) {
				_, _ = p.claims.Add(c.replaces.service)
			}
			return c.placed
		})
	}
	return failed
}

func (p *placement) claim(c *candidate) bool {
	if !c.frozen {
		c.holder, c.problem = p.claims.Add(c.service)
		c.placed = c.holder == nil
	}
	return c.placed
}

// redefine returns a definition that no file offers now, under new rules.
func (d *Decision) redefine(p *placement, old *definition, state removalState) *definition {
	next, problems, _ := d.define(old.base, old.file, old.exported, d.rules)
	if state == blocked && (len(problems) > 0 || !covers(next.service, old.service)) {
		p.overruns = true
		return old
	}
	if growth := next.service.Rules() - old.service.Rules(); len(problems) == 0 && !p.grow(growth) {
		problems = append(problems, next.service.PastMaxRules(p.ruleCount+growth))
	}
	if len(problems) == 0 && next != old {
		p.claims.Remove(old.service)
		holder, problem := p.claims.Add(next.service)
		if holder == nil {
			p.changes[old.base.Name] = next
			return next
		}
		_, _ = p.claims.Add(old.service)
		problems = append(problems, problem)
	}
	if state == served {
		p.strained = append(p.strained, problems...)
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
