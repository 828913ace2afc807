package announce

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"stillproxy/services"
)

const (
	// answerWait is how long a witness may take. Routers answer ARP in software.
	answerWait = 5 * tick
	// A holder is deaf after deafMisses questions in a row, and deafWait, without an answer.
	deafMisses = 4
	deafWait   = 3 * time.Second
	// answersAfterLoss in a row show that a link has stopped losing frames. At 60% loss, one run in 60,000 is so long.
	answersAfterLoss = 12
	// answersToTake show that it was the peer that went silent, and not this node's own link.
	answersToTake = 2
	// maxNeighbours is how many of the kernel's neighbours are tried as witnesses.
	maxNeighbours = 4
)

// ear tells whether this node hears the LAN on one link. It keeps asking a witness: the
// gateway, or another machine of the subnet that is no peer. Without one it has no opinion.
type ear struct {
	link     *link
	families [2]bool // in which the link has floating addresses, and so a socket

	witness    netip.Addr
	mac        string       // of the witness; empty until it has answered
	shown      netip.Addr   // to the peers: the last that answered, else the first that was asked
	speaker    netip.Addr   // a machine that has spoken, and was not tried since
	neighbours []netip.Addr // kept, as the kernel forgets those that stop answering
	turn       int

	asked, heard time.Time
	waiting      bool
	misses       int // in a row
	owed         int // answers in a row, until the link can be trusted
	deaf         bool
}

func (e *ear) hasWitness() bool { return e != nil && e.witness.IsValid() }

// isDeaf is the test for a holder. isPoor, for a standby, is stricter.
func (e *ear) isDeaf() bool { return e.hasWitness() && e.deaf }
func (e *ear) isPoor() bool {
	return e.hasWitness() && (e.misses > 0 || e.owed > answersToTake || e.heard.IsZero())
}

// isSure means that another machine's silence is not this node's fault.
func (e *ear) isSure() bool { return !e.hasWitness() || e.owed == 0 }

// configureEars keeps an ear on each link with floating addresses. A node without peers needs none.
func (n *node) configureEars() {
	was := n.ears
	n.ears = map[int]*ear{}
	for _, a := range n.sorted {
		if a.link == nil || len(n.peers) == 0 {
			continue
		}
		e := n.ears[a.link.Index]
		if e == nil {
			if e = was[a.link.Index]; e == nil {
				e = &ear{owed: answersToTake}
			}
			n.ears[a.link.Index], e.link, e.families = e, a.link, [2]bool{}
		}
		e.families[services.FamilyOf(a.addr)] = true
	}
}

// listen counts answers and misses, and picks another witness when one stays silent.
func (n *node) listen(speakers map[int][]speaker, now time.Time) {
	for index, e := range n.ears {
		for _, s := range speakers[index] {
			if s.addr == e.witness && (e.waiting || e.misses > 0) {
				e.mac, e.shown, e.heard = s.mac, s.addr, now
				e.waiting, e.misses, e.owed = false, 0, max(e.owed-1, 0)
			} else if s.addr != e.witness && n.mayWitness(e, s.addr) {
				e.speaker = s.addr
			}
		}
		missed := e.waiting && now.Sub(e.asked) >= answerWait
		if missed {
			e.waiting, e.owed = false, max(e.owed, answersToTake)
			e.misses++
			if e.mac != "" {
				e.owed = answersAfterLoss
			}
		}
		if !n.mayWitness(e, e.witness) && now.Sub(e.asked) >= askPeriod {
			e.asked, e.witness, e.waiting = now, netip.Addr{}, false
			n.chooseWitness(e)
		} else if missed && (e.misses > 1 || e.mac == "") {
			n.chooseWitness(e)
		}
		e.deaf = e.misses >= deafMisses && now.Sub(e.heard) > deafWait
		n.busy = n.busy || e.waiting
	}
}

// mayWitness leaves out the machines of another VLAN, and what goes silent with a peer.
func (n *node) mayWitness(e *ear, addr netip.Addr) bool {
	if !addr.IsValid() || !e.families[services.FamilyOf(addr)] || n.addresses[addr] != nil || n.links.have(addr) {
		return false
	}
	for _, p := range n.peers {
		if p.addr == addr || slices.Contains(p.own, addr) {
			return false
		}
	}
	g := n.in.Gateways[services.FamilyOf(addr)]
	return g.link == e.link.Index && g.via == addr ||
		slices.ContainsFunc(e.link.AllAddresses, func(p netip.Prefix) bool { return addr.IsGlobalUnicast() && p.Contains(addr) })
}

// vouched returns a witness that a peer hears now, if there is one.
func (n *node) vouched(e *ear) netip.Addr {
	for _, p := range n.peers {
		for addr, answers := range p.witnesses {
			if answers && p.claim != nil && n.mayWitness(e, addr) {
				return addr
			}
		}
	}
	return netip.Addr{}
}

func (n *node) chooseWitness(e *ear) {
	unfit := func(addr netip.Addr) bool { return !n.mayWitness(e, addr) }
	if found := slices.DeleteFunc(n.lan.neighbours(e.link), unfit); len(found) > 0 {
		e.neighbours = found[:min(len(found), maxNeighbours)]
	}
	list := slices.Concat([]netip.Addr{n.in.Gateways[0].via, n.in.Gateways[1].via, e.shown}, e.neighbours)
	for _, p := range n.peers {
		list = slices.AppendSeq(list, maps.Keys(p.witnesses))
	}
	list = slices.DeleteFunc(list, unfit)

	next := n.vouched(e)
	switch {
	case next.IsValid() && e.misses%2 == 0:
	case !unfit(e.speaker) && (e.misses > 0 || len(list) == 0):
		next, e.speaker = e.speaker, netip.Addr{}
	case len(list) > 0:
		next = list[e.turn%len(list)]
		e.turn++
	default:
		return
	}
	if !e.witness.IsValid() {
		e.shown, e.asked = next, time.Time{}
	}
	if next != e.witness {
		e.witness, e.mac = next, ""
	}
}

// nextWitness asks the witness that has waited longest. It hurries while the answer is in doubt.
func (n *node) nextWitness(now time.Time) func() {
	var next *ear
	for _, e := range n.ears {
		due := e.owed > 0 && !e.deaf || now.Sub(e.asked) >= askPeriod
		if e.hasWitness() && !e.waiting && due && (next == nil || e.asked.Before(next.asked)) {
			next = e
		}
	}
	if next == nil {
		return nil
	}
	return func() {
		q := query{link: next.link, addr: next.witness, witness: true}
		if next.misses == 0 {
			q.to = next.mac
		}
		next.asked, next.waiting = now, true
		n.lan.ask(q)
	}
}
