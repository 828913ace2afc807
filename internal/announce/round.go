package announce

import (
	"net/netip"
	"slices"
	"time"
)

// maxNeighbours is how many neighbours must be silent before a node takes itself for cut off.
const maxNeighbours = 4

// round is one pass of questions to the missing peers, which learns their MAC addresses. A
// node that has no peer left also asks its neighbours, to tell whether it is the one that is cut off.
type round struct {
	left        []query
	asked       time.Time // when the last question went out
	heard       bool      // any other machine, since the round began
	silentSince time.Time // zero unless a whole round went unanswered, and nothing was heard since
}

func (n *node) missing() (addrs []netip.Addr) {
	for addr, p := range n.peers {
		if p.claim == nil {
			addrs = append(addrs, addr)
		}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return addrs
}

// followRound notes how the round is going, and begins the next when it is time.
func (n *node) followRound(heard, alone bool, now time.Time) {
	r, missing := &n.round, n.missing()
	if heard || !alone {
		r.heard, r.silentSince = true, time.Time{}
	}
	if r.heard {
		r.left = slices.DeleteFunc(r.left, func(q query) bool { return !slices.Contains(missing, q.addr) })
	}
	if len(r.left) > 0 || now.Sub(r.asked) <= 2*tick {
		return
	}
	if !r.heard && r.silentSince.IsZero() && !r.asked.IsZero() {
		r.silentSince = now
	}
	if len(missing) == 0 || now.Sub(r.asked) < askPeriod {
		return
	}
	r.heard = false
	done := map[*link]bool{nil: true}
	for _, a := range n.sorted {
		if done[a.link] {
			continue
		}
		done[a.link] = true
		var toAsk []netip.Addr
		if alone {
			// The kernel forgets those that stop answering.
			if found := n.lan.neighbours(a.link, missing); len(found) > 0 {
				n.neighbours[a.link.Index] = found[:min(len(found), maxNeighbours)]
			}
			toAsk = n.neighbours[a.link.Index]
		}
		for _, addr := range slices.Concat(missing, toAsk) {
			r.left = append(r.left, query{link: a.link, addr: addr})
		}
	}
}

func (n *node) nextOfRound(now time.Time) func() {
	r := &n.round
	if len(r.left) == 0 {
		return nil
	}
	return func() {
		q := r.left[0]
		r.left, r.asked = r.left[1:], now
		if p := n.peers[q.addr]; p != nil {
			// Never a probe: a host that is starting would take it for a conflict, and drop its address.
			if p.answered {
				q.to = p.mac
			}
			p.askedAlone, p.answered = p.answered, false
			p.misses++
		}
		n.lan.ask(q)
	}
}
