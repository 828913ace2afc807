package announce

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"time"
)

const (
	// checkWait bounds the wait for questions about new addresses. Asking for a thousand takes minutes,
	// so those whose turn has not come are taken, and given back if a stranger answers later.
	checkWait = 5 * time.Second
	// recheckWait is the same for addresses that a node of the group has just held.
	recheckWait = probesToTake * frameGap
	// disputeWait gives two holders time to exchange claims, before the order of their addresses decides.
	disputeWait = 2500 * time.Millisecond
)

var errOwn = errors.New("it is a node's own address: " +
	"give the service a free one, or take this one out of addresses under [announce]")

// address is one that a service uses, and that may be announced.
type address struct {
	addr netip.Addr
	link *link // nil if err says why this node cannot announce it
	err  error

	bundle   *bundle
	placedAt time.Time // since then, the leader of its bundle has been due to collect it

	term, newestTerm uint32 // term is zero unless this node holds it
	floating         bool   // it is the group's, and not another machine's
	holder           netip.Addr
	holderName       string // with holder, the last one known
	vacant           bool   // no node holds it
	owned            bool   // it is some node's own

	next      bool // it is this node's turn to take it
	neighbour bool // the kernel knew a machine at it, so it is asked for first
	unchecked bool // it was taken before its turn to be asked for

	standing
	questions
	freeSince  time.Time
	occupant   *occupant
	rival      *occupant // the occupant, once it is known to be alive
	rivalSince time.Time
	disputed   bool

	fresh      bool // its first announcement is still to be sent
	announced  int
	announceAt time.Time
}

// free means that no machine is known or suspected to have the address, and that this node could ask for it.
func (a *address) free() bool { return a.vacant && !a.owned && a.link != nil && a.occupant == nil }

func (a *address) rivalIsStranger() bool { return a.rival != nil && !a.rival.peer.IsValid() }

// rivalPeer is not valid unless a missing peer answers for the address.
func (a *address) rivalPeer() netip.Addr {
	if a.rival == nil {
		return netip.Addr{}
	}
	return a.rival.peer
}

// mayTake reports whether an address without a holder has been asked for enough.
func (n *node) mayTake(a *address, claims []*claim, now time.Time) bool {
	waited := now.Sub(a.freeSince)
	// A new file reaches the nodes one by one, and the first should not get all its addresses.
	spreading := a.newestTerm == 0 && waited < gatherWait && slices.ContainsFunc(claims, func(c *claim) bool {
		_, offered := c.Offers[a.addr]
		return !offered
	})
	holder := n.peers[a.holder]
	switch {
	case len(claims) <= len(n.peers) && !n.ears[a.link.Index].isSure() && !a.bundle.held:
		return false // A missing peer may hold it, unheard. One link that shows otherwise will do for a bundle.
	case a.severed && holder != nil && holder.claim == nil && holder.misses < probesToTake:
		return false // The holder may be hiding, from a fault that this node has too.
	case a.occupant != nil, a.bundle.contested != nil, a.pending(now), spreading, !now.After(n.gatherUntil):
		return false
	case a.failed(now):
		// A new bundle waits until all of it has been asked for.
		unasked := func(m *address) bool { return m.free() && m.misses < probesToTake }
		return a.holder.IsValid() || a.bundle.held || waited > checkWait || !slices.ContainsFunc(a.bundle.members, unasked)
	case a.holder.IsValid():
		return waited > recheckWait
	}
	// Where several addresses have turned out to be in use, the rest may well be too.
	return waited > checkWait && (a.misses > 0 || n.inUse < 2)
}

// followRival notes whether a machine without a claim answers for the address, and since when it is free.
func (n *node) followRival(a *address, own *claim, o outcome, now time.Time) {
	if a.owned || a.link == nil || o.holder != nil && o.holder != own {
		a.occupant, a.questions = nil, questions{}
	} else if p := n.peers[a.holder]; p != nil && p.claim == nil && o.holder == nil && !a.vacant {
		a.occupant = p.occupantOn(a.link) // Its holder has just gone missing.
	}
	if !a.occupant.alive() {
		a.rival = nil
	} else if a.rival != a.occupant {
		a.rival, a.rivalSince = a.occupant, now
	}
	if o.holder != nil || a.owned || a.link == nil || a.rival != nil {
		a.freeSince = now
	}
	if a.occupant == nil && a.misses > 0 && !a.pending(now) {
		a.unchecked = false
	}
}

// decide takes or releases one address.
func (n *node) decide(a *address, own *claim, o outcome, claims []*claim, now time.Time) {
	holders := 0
	for _, c := range claims {
		if offer := c.Offers[a.addr]; offer.Term > 0 {
			a.newestTerm = max(a.newestTerm, offer.Term)
			holders++
		}
	}
	a.owned, a.next = o.owner != nil, o.next == own
	n.followRival(a, own, o, now)
	// Of two peers that both answer, the higher gives way. The other may not be able to tell us that
	// it holds the address, but it applies the same rule.
	contested := cmp.Or(a.bundle.contested, a)
	rival := n.peers[contested.rivalPeer()]
	yield := rival != nil && rival.addr.Less(n.self)

	take := a.next && (o.holder != nil || n.mayTake(a, claims, now))
	if !o.collects {
		a.placedAt = now
	} else if now.Sub(a.placedAt) < gatherWait {
		take = false // While a new file spreads, it is too early to say which node has the whole bundle.
	}
	if a.next && o.holder == nil && !a.holder.IsValid() {
		// A node takes its share of new addresses in order, or the others' shares would change.
		take = take && (!n.checking || a.bundle.held)
		n.checking = n.checking || !take && a.misses > 0
	}

	switch {
	case a.owned:
		n.release(a, "it is an address of "+o.owner.Name, now)
	case a.link == nil:
		n.release(a, a.err.Error(), now)
	case a.bundle.stranded:
		n.release(a, "it moves with "+a.bundle.lacking.addr.String(), now)
	case o.holder == own && yield && now.Sub(contested.rivalSince) > disputeWait:
		n.release(a, rival.name+" answers for it too", now)
		o.holder = nil
	case n.hides(a) && rival != nil:
		n.release(a, "this node has lost a link that it needs", now)
		o.holder = nil
	case o.holder == own && a.unchecked && a.rivalIsStranger():
		n.release(a, "another machine already used it", now)
		o.holder = nil
	case take:
		a.unchecked = !a.holder.IsValid() && o.holder == nil && a.misses == 0
		// A holder that is less fit answers until it hears of this, so there is no gap.
		a.newestTerm++
		a.term, o.holder = a.newestTerm, own
		a.fresh, a.announced, a.takenSevered = true, 0, a.severed
	case o.holder != own:
		a.term = 0
	case o.next != nil:
		n.handingOver = true
	}

	a.takenSevered = a.takenSevered && a.severed
	lacking := o.holder != nil && o.next == nil && o.holder.Offers[a.addr].Faults >= lostPort
	if !lacking || len(n.in.Uses[a.addr].elsewhere()) == 0 {
		a.servedAt = now
	}

	// Clients may have heard the other machine, so they are told when it comes and when it goes.
	if disputed := holders > 1 || a.rival != nil; disputed != a.disputed {
		a.disputed = disputed
		if !yield {
			a.announceAgain(now)
		}
	}
	switch {
	case o.holder != nil:
		a.floating, a.vacant = true, false
		a.unchecked = a.unchecked && a.term > 0
		renumbered := o.holder.Name == a.holderName && !slices.Contains(n.in.Settings.Peers, a.holder)
		if o.holder.Node != a.holder && !renumbered {
			n.Moved(Move{now, a.addr, a.holderName, o.holder.Name, a.whyMoved(claims, holders)})
		}
		a.holder, a.holderName = o.holder.Node, o.holder.Name
		return
	case a.owned, a.rivalIsStranger():
		a.floating = false
	case a.occupant == nil && a.misses > 1:
		a.floating = true // Early, so that the rules are there when the address is.
	}
	a.vacant, a.unchecked = true, false
}

func (a *address) whyMoved(claims []*claim, holders int) string {
	if !a.holder.IsValid() {
		return "it had no known holder"
	}
	i := slices.IndexFunc(claims, func(c *claim) bool { return c.Node == a.holder })
	if i < 0 {
		return a.holderName + " does not answer"
	}
	switch offer, offered := claims[i].Offers[a.addr]; {
	case !offered:
		return a.holderName + " no longer has its service or its link"
	case offer.Fitness < fit || offer.Faults&^noGateway > 0:
		return a.holderName + " " + cmp.Or(offer.Why, claims[i].Why, "has no usable local endpoint")
	case offer.With.IsValid():
		return "it moves with the rest of its group"
	case holders > 1:
		return "two nodes held it"
	}
	return a.holderName + " " + cmp.Or(claims[i].Offers[a.addr].Why, "gave it up")
}

// release gives up an address that no node is known to have taken.
func (n *node) release(a *address, reason string, now time.Time) {
	if a.term > 0 {
		n.Moved(Move{now, a.addr, a.holderName, "", reason})
		a.term, a.holder, a.holderName = 0, netip.Addr{}, ""
	}
}

func (a *address) announceAgain(now time.Time) { a.announced, a.announceAt = 0, now }

// overdue means that the node whose turn it is should long have taken the address.
func (a *address) overdue(now time.Time) bool {
	return a.free() && a.misses > 0 && now.Sub(a.freeSince) > checkWait+reportDelay
}
