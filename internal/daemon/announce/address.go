package announce

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"time"
)

const (
	// probesToTake questions, a tick apart, must go unanswered before a free address is taken.
	probesToTake = 3
	// sightingLife is how long another machine's answer counts. It is asked again every idleTick.
	sightingLife = time.Second
	// A holder asks for its own address too, and more often while a peer is missing.
	watchPeriod = 10 * time.Second
	// disputeWait gives two holders time to exchange claims, before the order of their addresses decides.
	disputeWait = 2500 * time.Millisecond
)

// repeats are the pauses between gratuitous announcements. The last goes on for ever.
var repeats = [...]time.Duration{tick, 2 * tick, idleTick, 2 * idleTick, 2 * time.Second, 4 * time.Second, 8 * time.Second, time.Minute}

var errOwn = errors.New("it is a node's own address: give the service a free one, or take this one out of addresses under [announce]")

// address is one that a service uses, and that may be announced.
type address struct {
	addr netip.Addr
	link *link // nil if err says why this node cannot announce it
	err  error

	term, newestTerm uint32 // term is zero unless this node holds it
	floating         bool   // it is the group's, and not another machine's
	holder           netip.Addr
	holderName       string // with holder, the last one known
	vacant           bool   // no node holds it
	owned            bool   // it is some node's own

	rival      rival
	rivalSince time.Time
	disputed   bool
	probes     int // unanswered, since it became free
	probed     time.Time
	announced  int
	announceAt time.Time
}

// rival is a machine that answers for an address without a claim to it.
type rival struct {
	mac  string
	peer netip.Addr // not valid for a stranger
}

func (n *node) rival(s sighting, seen map[netip.Addr]sighting, now time.Time) rival {
	if now.Sub(s.at) > sightingLife {
		return rival{}
	}
	for addr, p := range n.peers {
		if seen[addr].mac != s.mac && !slices.Contains(p.macs, s.mac) {
			continue
		}
		if p.claim != nil {
			return rival{} // Its claim is newer.
		}
		return rival{s.mac, addr}
	}
	return rival{mac: s.mac}
}

// decide takes or releases one address.
func (n *node) decide(a *address, own *claim, o outcome, claims []*claim, r rival, now time.Time) {
	if r != a.rival {
		a.rival, a.rivalSince = r, now
	}
	holders, probes := 0, probesToTake
	for _, c := range claims {
		if offer, offered := c.Offers[a.addr]; offer.Term > 0 {
			a.newestTerm = max(a.newestTerm, offer.Term)
			holders++
		} else if !offered && a.newestTerm == 0 {
			// A new file reaches the nodes one by one, and the first should not get all its addresses.
			probes = int(gatherWait / tick)
		}
	}
	a.owned = o.owner != nil
	if o.holder != nil || a.owned || a.link == nil || r.mac != "" {
		a.probes = 0
	}
	// It may not be able to tell us that it holds the address, but it sees us as we see it.
	yield := r.peer.IsValid() && r.peer.Less(n.self)

	switch {
	case a.owned:
		n.release(a, "it is an address of "+o.owner.Name, now)
	case a.link == nil:
		n.release(a, a.err.Error(), now)
	case o.holder == own && yield && now.Sub(a.rivalSince) > disputeWait:
		n.release(a, n.peers[r.peer].name+" answers for it too", now)
		o.holder = nil
	case o.next == own && (o.holder != nil || a.probes >= probes && now.Sub(a.probed) >= tick && now.After(n.gatherUntil)):
		// A holder that is less fit answers until it hears of this, so there is no gap.
		a.newestTerm++
		a.term, o.holder = a.newestTerm, own
		a.begin(now)
	case o.holder != own:
		a.term = 0
	case o.next != nil:
		n.handingOver = true
	}

	// Clients may have heard the other machine, so they are told when it comes and when it goes.
	if disputed := holders > 1 || r.mac != ""; disputed != a.disputed {
		if a.disputed = disputed; !yield {
			a.announceAgain(now)
		}
	}
	switch {
	case o.holder != nil:
		a.floating, a.vacant = true, false
		renumbered := o.holder.Name == a.holderName && !slices.Contains(n.in.Settings.Peers, a.holder)
		if o.holder.Node != a.holder && !renumbered {
			n.moved(Move{now, a.addr, a.holderName, o.holder.Name, a.whyMoved(claims, holders)})
		}
		a.holder, a.holderName = o.holder.Node, o.holder.Name
		return
	case a.owned, r.mac != "" && !r.peer.IsValid():
		a.floating = false
	case a.probes > 1:
		a.floating = true // Early, so that the rules are there when the address is.
	}
	a.vacant = true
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
	case offer.Fitness < fit:
		return a.holderName + " " + cmp.Or(claims[i].Why, "has no usable local endpoint")
	case holders > 1:
		return "two nodes held it"
	}
	return a.holderName + " gave it up"
}

// release gives up an address that no node is known to have taken.
func (n *node) release(a *address, reason string, now time.Time) {
	if a.term > 0 {
		n.moved(Move{now, a.addr, a.holderName, "", reason})
		a.term, a.holder, a.holderName = 0, netip.Addr{}, ""
	}
}

// begin starts to carry the address on its link.
func (a *address) begin(now time.Time) {
	if a.addr.Is4() {
		a.link.stopRedirects()
	}
	a.announceAgain(now)
}

func (a *address) announceAgain(now time.Time) { a.announced, a.announceAt = 0, now }

// speak sends the questions and announcements that are due.
func (n *node) speak(a *address, now time.Time) {
	free := a.vacant && !a.owned
	if a.link == nil || a.term == 0 && !free {
		return
	}
	period := watchPeriod
	switch {
	case a.rival.mac != "", a.overdue():
		period = idleTick
	case free:
		period, n.busy = tick, true
	case n.missesPeer():
		period = askPeriod
	}
	if now.Sub(a.probed) >= period {
		n.lan.ask(a.link, a.addr)
		if a.probed = now; free && a.rival.mac == "" {
			a.probes++
		}
	}
	if a.term == 0 {
		return
	}
	// When its link heals, a node that is cut off must not draw clients from the true holder.
	if !now.Before(a.announceAt) && (!n.cutOff || a.announced < 2) {
		n.lan.announce(a.link, a.addr)
		a.announceAt = now.Add(repeats[min(a.announced, len(repeats)-1)])
		a.announced++
	}
	n.busy = n.busy || a.announced < 3 && !n.cutOff
}

// overdue means that the node whose turn it is should long have taken the address.
func (a *address) overdue() bool { return a.probes > int((gatherWait+patience)/tick) }

func (n *node) missesPeer() bool {
	for _, p := range n.peers {
		if p.claim == nil {
			return true
		}
	}
	return false
}
