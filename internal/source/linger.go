package source

import (
	"cmp"
	"time"

	"stillproxy/internal/source/store"
	"stillproxy/services"
)

// A service that would go, or lose its last usable endpoint, lingers for a
// moment. It may be on its way to another file, or be the first of many, which
// the brake must see together.
const (
	moveTime = 300 * time.Millisecond
	// longestDelay is how much longer it lingers at most, while others follow it.
	longestDelay = 3 * time.Second
)

// waits reports whether a loss from the content, first seen at the given time,
// must wait. It also does while a file that had changed by then is still being
// read, though a slow export holds up a service file only for a while.
func (p *plan) waits(seen time.Time, from *content) bool {
	v := p.view
	switch due := p.due(seen); {
	case v.prompt:
		return false
	case v.now.Before(due):
		return true
	case v.owedSince.IsZero() || v.owedSince.After(seen.Add(moveTime)):
		return false
	}
	return from != nil && from.kind == store.Export || v.now.Before(lastChance(seen))
}

func (p *plan) due(seen time.Time) time.Time {
	if p.lastLoss.After(seen) {
		return earliest(p.lastLoss.Add(moveTime), lastChance(seen))
	}
	return seen.Add(moveTime)
}

func lastChance(seen time.Time) time.Time { return seen.Add(moveTime + longestDelay) }

// nextLook returns when time alone may end the wait.
func (p *plan) nextLook(seen time.Time) time.Time {
	for _, at := range []time.Time{p.due(seen), lastChance(seen)} {
		if at.After(p.view.now) {
			return at
		}
	}
	return time.Time{}
}

// justGone reports whether a file may be missing only because it is being saved.
func (p *plan) justGone(s *slot) bool {
	return s.gone && !p.view.prompt && p.view.now.Before(s.goneAt.Add(moveTime))
}

// noteLosses records when each definition was first seen to go or be emptied.
func (p *plan) noteLosses(displaced []*definition, heirs map[services.Name]*candidate, spokenFor map[services.Name]bool) map[*definition]time.Time {
	seen := map[*definition]time.Time{}
	for _, old := range displaced {
		if heir := heirs[old.base.Name]; heir == nil && !spokenFor[old.base.Name] || heir != nil && heir.empties() {
			seen[old] = cmp.Or(p.ledger.lingering[old], p.view.now)
			if seen[old].After(p.lastLoss) {
				p.lastLoss = seen[old]
			}
		}
	}
	return seen
}

// putOff reports whether an heir must wait, as its file leaves the service with no endpoint.
func (p *plan) putOff(c *candidate, seen time.Time, holding bool) bool {
	switch {
	case seen.IsZero() || c.base == c.old.base:
		return false
	case holding:
	case p.waits(seen, c.slot.good):
		p.lingering[c.old], p.lost = seen, append(p.lost, c.old)
	default:
		return false
	}
	return true
}

// linger lets a service that no file has stay, unless its time is up or its
// addresses have been taken.
func (p *plan) linger(old *definition, seen time.Time) {
	if s := p.byPath[old.file]; p.waits(seen, s.before.good) {
		if holder, _ := p.add(old.service); holder == nil {
			p.lingering[old], s.placed = seen, append(s.placed, old)
			return
		}
	}
	p.changes[old.base.Name] = nil
}

func (c *candidate) empties() bool { return hasUsable(c.old.service) && !hasUsable(c.service) }

func hasUsable(s *services.Service) bool {
	return s.ExternalName != "" || len(s.Usable(nil, func(*services.Endpoint) bool { return true })) > 0
}
