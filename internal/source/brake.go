package source

import (
	"cmp"
	"fmt"
	"time"

	"stillproxy/services"
)

const (
	// freeLosses is how many services one change may always take away.
	freeLosses = 10
	// firmAfter is how long a hold may be no more than a directory being filled anew.
	firmAfter = time.Second
	// deleted stands for the identity of a file that is gone.
	deleted = "deleted"
)

// planWithBrake plans again without the files to blame, if they would take
// away too many services.
func (l *ledger) planWithBrake(v view, settings *content, layout layout, refused []services.Problem) *plan {
	free := l.plan(v, settings, layout, refused, nil)
	// Services that are added while a change is held must not dilute it.
	of := cmp.Or(l.heldOf, len(l.inForce))
	blamed := free.stillHeld()
	if free.losesTooMany(of) {
		blamed = free.blame()
	}
	if len(blamed) == 0 {
		return free
	}
	free.undo()
	p := l.plan(v, settings, layout, refused, blamed)
	for path := range blamed {
		if s := p.byPath[path]; s != nil {
			s.heldAs = free.byPath[path].latest()
		}
	}
	if !v.prompt {
		if p.firmAt = l.firmAt; l.heldOf == 0 {
			p.firmAt = v.now.Add(firmAfter)
		}
	}
	p.heldOf, p.overruns = of, p.losesTooMany(of)
	p.hold = services.Problem{
		File: free.lost[0].file, Kind: services.HeldChange,
		Message: fmt.Sprintf("a change is held, as it would remove %d of %d services or leave them with no usable endpoint (max_removal is %g): "+
			"put the files back or, if it is meant, run `stillproxy reload --force`", len(free.lost), len(l.inForce), settings.settings.MaxRemoval),
	}
	if p.overruns {
		p.hold.File = l.options.ConfigPath
	}
	return p
}

func (p *plan) losesTooMany(of int) bool {
	share := p.settings.settings.MaxRemoval
	return !p.view.force && share < 1 && len(p.lost) > freeLosses && float64(len(p.lost)) > share*float64(of)
}

// stillHeld returns the held files that have not changed since, and would still
// take services away. Were they let through as soon as the loss is small enough,
// putting files back one by one would take down the services of the rest. An
// export's loss may come from another export, so only its deletion counts.
func (p *plan) stillHeld() map[string]bool {
	if p.view.force || p.settings.settings.MaxRemoval >= 1 || !p.view.prompt && p.view.now.Before(p.ledger.firmAt) {
		return nil
	}
	held := map[string]bool{}
	for _, old := range p.lost {
		if s := p.byPath[old.file]; s.before.heldAs != "" && s.before.heldAs == s.latest() && (s.gone || !s.isExport()) {
			held[s.path] = true
		}
	}
	// A file that has come back under another name has changed too.
	for name, heir := range p.changes {
		if old := p.ledger.inForce[name]; heir != nil && old != nil && p.byPath[old.file].gone {
			delete(held, old.file)
		}
	}
	return held
}

// latest tells the change that a file asks for from any other.
func (s *slot) latest() string {
	switch {
	case s.gone:
		return deleted
	case s.reading == nil || s.reading.content == nil || len(s.reading.content.problems) > 0:
		return s.before.heldAs
	}
	return s.reading.content.identity
}

// blame returns the files whose change takes services away. Exports are joined,
// so they answer for each other.
func (p *plan) blame() map[string]bool {
	blamed, exports := map[string]bool{}, false
	for _, old := range p.lost {
		paths := []string{old.file}
		if heir := p.changes[old.base.Name]; heir != nil {
			paths = append(paths, heir.file)
		}
		for _, path := range paths {
			blamed[path] = true
			exports = exports || p.byPath[path].isExport()
		}
	}
	for _, s := range p.slots {
		if exports && s.isExport() {
			blamed[s.path] = true
		}
	}
	return blamed
}
