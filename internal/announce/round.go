package announce

import (
	"net/netip"
	"slices"
	"time"
)

// round is one pass of questions to the missing peers, which learns their MAC addresses.
type round struct {
	left  []query
	asked time.Time // when the last question went out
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

// followRound begins the next round when it is time.
func (n *node) followRound(now time.Time) {
	r, missing := &n.round, n.missing()
	r.left = slices.DeleteFunc(r.left, func(q query) bool { return !slices.Contains(missing, q.addr) })
	if len(r.left) > 0 || now.Sub(r.asked) < askPeriod {
		return
	}
	for _, e := range n.ears {
		for _, addr := range missing {
			r.left = append(r.left, query{link: e.link, addr: addr})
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
		// Never a probe: a host that is starting would take it for a conflict, and drop its address.
		p := n.peers[q.addr]
		if p.answered {
			q.to = p.mac
		}
		p.askedAlone, p.answered = p.answered, false
		p.misses++
		n.lan.ask(q)
	}
}
