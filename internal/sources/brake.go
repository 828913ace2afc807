package sources

import (
	"cmp"
	"fmt"

	"stillproxy/services"
)

// freeLosses is how many services one change may always take away.
const freeLosses = 10

// planWithBrake plans again without the files to blame, if they would take
// away too many services.
func (l *ledger) planWithBrake(v view, settings *content, layout layout, refused []services.Problem) *plan {
	free := l.plan(v, settings, layout, refused, nil)
	// Services that are added while a change is held must not dilute it.
	of := cmp.Or(l.heldOf, len(l.inForce))
	if !free.losesTooMany(of) {
		return free
	}
	free.undo()
	blamed := free.blame()
	p := l.plan(v, settings, layout, refused, blamed)
	p.heldOf, p.overruns = of, p.losesTooMany(of)
	p.hold = services.Problem{
		File: free.lost[0].file,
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
