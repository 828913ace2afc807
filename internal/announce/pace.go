package announce

import (
	"cmp"
	"slices"
	"time"
)

const (
	// frameGap is the time between frames, but for first announcements and answers. Cisco's ARP
	// inspection shuts a port above 15 a second, and those and the kernel's own frames count too.
	frameGap = 2 * tick
	// watchPeriod is how often a holder asks whether another machine has its address too.
	watchPeriod = 10 * time.Second
)

// repeats are the least pauses between announcements. The last goes on for ever.
var repeats = [...]time.Duration{
	tick, 2 * tick, idleTick, 2 * idleTick, 2 * time.Second, 4 * time.Second, 8 * time.Second, time.Minute,
}

// pace is when the node may next send, and whose turn it is.
type pace struct {
	next, last time.Time
	turn       int
	watched    time.Time
}

// spend counts a frame. A burst of first announcements is followed by a second of quiet.
func (p *pace) spend(now time.Time) {
	wait := max(p.next.Sub(now), 0) + frameGap
	p.next, p.last = now.Add(min(wait, time.Second)), now
}

// sendDue sends all first announcements, and then at most one frame of those that are due.
func (n *node) sendDue(answered bool, now time.Time) {
	for _, a := range n.sorted {
		if a.term > 0 && a.fresh {
			n.announce(a, now)
			n.pace.spend(now)
		}
		n.busy = n.busy || a.free() && !a.overdue(now) || a.occupant != nil && !a.occupant.alive()
	}

	// Each kind of frame takes its turn, so that a thousand of one kind delay no other.
	kinds := []func(time.Time) func(){n.nextToPeer, n.nextWitness, n.nextOfRound, n.nextCheck, n.nextWatch, n.nextRepeat}
	if answered && now.Sub(n.pace.last) < time.Second {
		kinds = kinds[:4] // The rest can make room for answers to clients.
	}
	earliest := n.pace.next
	if a := n.peerToAsk(now); a != nil && a.delaysFailOver() {
		// A fail-over waits for this one, so it goes first, and may be one frame ahead.
		n.pace.turn, earliest = 0, earliest.Add(-frameGap)
	} else if slices.ContainsFunc(n.sorted, n.awaitsWitness) && n.nextWitness(now) != nil {
		n.pace.turn, earliest = 1, earliest.Add(-frameGap)
	}
	for i := range kinds {
		turn := (n.pace.turn + i) % len(kinds)
		send := kinds[turn](now)
		if send == nil {
			continue
		}
		n.busy = true
		if !now.Before(earliest) {
			send()
			n.pace.spend(now)
			n.pace.turn = turn + 1
		}
		return
	}
}

// first returns the address that is due and has the lowest rank. Among equals, it was asked for longest ago.
func (n *node) first(due func(*address) bool, rank func(*address) int) (best *address) {
	for _, a := range n.sorted {
		if a.link == nil || !due(a) {
			continue
		}
		if best == nil || cmp.Or(rank(a)-rank(best), a.asked.Compare(best.asked)) < 0 {
			best = a
		}
	}
	return best
}

// peerToAsk returns the address by which to ask a missing peer next. Its addresses take turns. Silence
// may only mean that it gave up that one, so the next question is for the one that it last answered for.
func (n *node) peerToAsk(now time.Time) *address {
	return n.first(func(a *address) bool {
		u := a.occupant
		return u != nil && u.peer.IsValid() && (u.due(now) || a.urgent() && u.proved.After(a.asked))
	}, func(a *address) int {
		switch u := a.occupant; {
		case u.alive() && u.misses == 1 && a.proved.Equal(u.proved):
			return 0
		case a.delaysFailOver():
			return 1
		}
		return 2
	})
}

// delaysFailOver means that a fail-over depends on the next questions to the address's occupant.
func (a *address) delaysFailOver() bool {
	return a.vacant && (!a.occupant.alive() || a.occupant.misses > 0)
}

// awaitsWitness means that a fail-over depends on the next answers of a witness that is known to be there.
func (n *node) awaitsWitness(a *address) bool {
	if !a.free() || !a.holder.IsValid() {
		return false
	}
	e := n.ears[a.link.Index]
	return !e.isSure() && e.misses == 0
}

func (n *node) nextToPeer(now time.Time) func() { return n.question(n.peerToAsk(now), now) }

// nextCheck asks whether a stranger has an address, or still has it.
func (n *node) nextCheck(now time.Time) func() {
	return n.question(n.first(func(a *address) bool {
		if a.occupant != nil {
			return !a.occupant.peer.IsValid() && a.occupant.due(now)
		}
		return (a.free() || a.unchecked) && a.due(now)
	}, func(a *address) int {
		switch {
		case a.occupant != nil && !a.occupant.alive(), a.neighbour && a.asked.IsZero():
			return 0
		case a.occupant == nil && a.next && a.misses < probesToTake:
			return 1
		}
		return 2
	}), now)
}

// nextWatch looks for a second holder, with one question at a time for all addresses.
func (n *node) nextWatch(now time.Time) func() {
	missing := len(n.missing()) > 0
	a := n.first(func(a *address) bool {
		return a.term > 0 && a.occupant == nil && (missing || now.Sub(a.asked) >= watchPeriod)
	}, func(*address) int { return 0 })
	if a == nil || now.Sub(n.pace.watched) < askPeriod {
		return nil
	}
	return func() {
		n.pace.watched = now
		n.question(a, now)()
	}
}

func (n *node) nextRepeat(now time.Time) func() {
	next := n.first(func(a *address) bool {
		// When its link heals, a node that is cut off must not draw clients from the true holder.
		return a.term > 0 && !now.Before(a.announceAt) && !n.hides(a) &&
			(!n.ears[a.link.Index].isDeaf() || a.announced < 2)
	}, func(a *address) int { return int(a.announceAt.Sub(now).Milliseconds()) })
	if next == nil {
		return nil
	}
	return func() { n.announce(next, now) }
}

// question returns what asks for an address: its occupant if it has one, or else everyone.
func (n *node) question(a *address, now time.Time) func() {
	if a == nil {
		return nil
	}
	return func() {
		q := query{link: a.link, addr: a.addr}
		if u := a.occupant; u != nil {
			q.to, q.probe = u.mac, u.mac != "" && n.needsProbe(u)
			u.sent(now)
		}
		a.sent(now)
		n.lan.ask(q)
	}
}

func (n *node) announce(a *address, now time.Time) {
	n.lan.announce(a.link, a.addr, a.announced)
	a.announceAt = now.Add(repeats[min(a.announced, len(repeats)-1)])
	a.announced++
	a.fresh = false
}
