package announce

import (
	"net/netip"
	"slices"
	"time"
)

const (
	// probesToTake questions, at least a tick apart, must go unanswered before an address counts as free.
	probesToTake = 3
	// proofLife is how long a sign of life outweighs unanswered questions.
	proofLife = 2 * time.Second
)

// questions records how asking for an address, or asking a machine, has gone.
type questions struct {
	asked  time.Time
	misses int       // questions since the last answer
	proved time.Time // the last answer that cannot have come from a switch's cache
}

func (q *questions) sent(now time.Time) {
	q.asked = now
	q.misses++
}

// urgent means that the last question got no answer, and that it is too early to give up.
func (q *questions) urgent() bool { return q.misses > 0 && q.misses < probesToTake }

func (q *questions) due(now time.Time) bool {
	if q.urgent() || q.misses == 0 && q.proved.IsZero() {
		return !q.pending(now)
	}
	return now.Sub(q.asked) >= askPeriod
}

// pending means that an answer may still be on its way.
func (q *questions) pending(now time.Time) bool { return now.Sub(q.asked) < tick }

func (q *questions) failed(now time.Time) bool {
	return q.misses >= probesToTake && !q.pending(now) && now.Sub(q.proved) > proofLife
}

// occupant is a machine that may be using an address without a claim to it: a
// stranger, or a peer that is missing from the group. A switch with ARP
// suppression answers for machines that are long dead, so an occupant is asked at its
// own MAC address, and counts as alive only once it has answered that.
//
// All of a peer's addresses on a link share one occupant, so one answer keeps them
// all, and one silence frees them all.
type occupant struct {
	peer netip.Addr // not valid for a stranger
	mac  string     // empty until a broadcast is answered
	questions
}

func (u *occupant) alive() bool { return u != nil && !u.proved.IsZero() }

// occupantOn returns the occupant that stands for a missing peer on a link.
func (p *peer) occupantOn(l *link) *occupant {
	if p.occupants[l.Index] == nil {
		p.occupants[l.Index] = &occupant{peer: p.addr}
	}
	return p.occupants[l.Index]
}

// identify returns the occupant with a MAC address, or nil for a peer whose claim says what it holds.
func (n *node) identify(a *address, mac string) *occupant {
	for _, p := range n.peers {
		if p.mac != mac && !slices.Contains(p.macs, mac) {
			continue
		}
		if p.claim != nil {
			return nil
		}
		return p.occupantOn(a.link)
	}
	if a.occupant != nil && a.occupant.mac == mac {
		return a.occupant
	}
	return &occupant{mac: mac}
}

// needsProbe reports whether an occupant is, or may be, a peer. Then only the answer to a probe
// counts. A stranger need only answer an ordinary unicast question, as not every device answers probes.
func (n *node) needsProbe(u *occupant) bool {
	for _, p := range n.peers {
		if p.addr == u.peer || p.claim == nil && p.mac == "" && len(p.macs) == 0 {
			return true
		}
	}
	return false
}

// followOccupants works out who else uses each address, from what was heard and what went unanswered.
func (n *node) followOccupants(seen map[netip.Addr][]sighting, now time.Time) {
	for _, a := range n.sorted {
		if a.link == nil {
			a.occupant = nil
			continue
		}
		if u := a.occupant; u != nil && u.peer.IsValid() {
			if p := n.peers[u.peer]; p == nil || p.claim != nil {
				a.occupant = nil
			}
		} else if u != nil {
			a.occupant = n.identify(a, u.mac) // A stranger may turn out to be a peer.
		}
		for _, s := range seen[a.addr] {
			n.noteSighting(a, s, now)
		}
	}
	n.inUse = 0
	for _, a := range n.sorted {
		if a.occupant != nil && (a.occupant.failed(now) || a.failed(now)) {
			a.occupant, a.questions = nil, questions{misses: probesToTake, asked: now.Add(-tick)}
		}
		if a.occupant.alive() {
			n.inUse++
		}
	}
	for _, p := range n.peers {
		for index, u := range p.occupants {
			if u.failed(now) {
				delete(p.occupants, index)
			}
		}
	}
}

func (n *node) noteSighting(a *address, s sighting, now time.Time) {
	u := n.identify(a, s.mac)
	if u == nil {
		return
	}
	proof := s.firstHand || u.misses > 0 && !n.needsProbe(u)
	if !proof && a.occupant.alive() {
		return
	}
	if u != a.occupant {
		a.occupant, a.misses = u, 0
	}
	if proof || u.mac == "" {
		u.mac, u.misses, a.misses = s.mac, 0, 0
	}
	if proof {
		u.proved, a.proved = now, now
	}
}
