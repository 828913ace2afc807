package announce

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// This file keeps addresses with one holder. A node offers all members of a bundle with the
// same faults, and names the bundle in each offer. From that, all nodes find the same leader.

// unions merges sets of addresses that share one. Each address leads towards the lowest of its set.
type unions map[netip.Addr]netip.Addr

// lowest is not valid for an address that is in no set.
func (u unions) lowest(addr netip.Addr) netip.Addr {
	if u[addr] != addr && u[addr].IsValid() {
		u[addr] = u.lowest(u[addr])
	}
	return u[addr]
}

func (u unions) join(addrs ...netip.Addr) {
	for _, addr := range addrs {
		a, b := cmp.Or(u.lowest(addrs[0]), addrs[0]), cmp.Or(u.lowest(addr), addr)
		if b.Less(a) {
			a, b = b, a
		}
		u[a], u[b] = a, a
	}
}

// bundle is the addresses that must have one holder. Most have one member.
type bundle struct {
	members []*address

	held bool // this node holds a member
	// lacking is a member that this node has no link for. stranded means that it cannot tell its peers either.
	lacking  *address
	stranded bool
	// contested is a member that a missing peer may still answer for.
	contested *address
	wholeAt   time.Time // since then, members have had different holders
}

// configureBundles sorts the addresses into bundles.
func (n *node) configureBundles(now time.Time) {
	was := n.bundles
	n.bundles = map[netip.Addr]*bundle{}
	for _, a := range n.sorted {
		key := cmp.Or(n.in.Uses[a.addr].with, a.addr)
		if n.bundles[key] == nil {
			n.bundles[key] = &bundle{wholeAt: now}
			if b := was[key]; b != nil {
				n.bundles[key].wholeAt = b.wholeAt
			}
		}
		a.bundle = n.bundles[key]
		a.bundle.members = append(a.bundle.members, a)
	}
	n.followBundles(now)
}

// followBundles sums up the members of each bundle.
func (n *node) followBundles(now time.Time) {
	toPeers := n.links.Holder(n.self)
	for _, b := range n.bundles {
		*b = bundle{members: b.members, wholeAt: b.wholeAt}
		holders := map[netip.Addr]bool{}
		for _, a := range b.members {
			b.held = b.held || a.term > 0
			if a.link == nil && !errors.Is(a.err, errOwn) {
				b.lacking = a
				b.stranded = len(n.peers) > 0 && !toPeers.Has(unix.IFF_RUNNING)
			}
			if u := a.occupant; u != nil && u.peer.IsValid() && (u == a.rival || b.contested == nil && a.rival == nil) {
				b.contested = a
			}
			if !a.vacant && a.holder.IsValid() {
				holders[a.holder] = true
			}
		}
		if len(holders) < 2 {
			b.wholeAt = now
		}
	}
}

// severBundles makes a holder hide all members when it is cut off at one. Otherwise
// its answers on the other links would keep the peers from taking over.
func (n *node) severBundles() {
	for _, b := range n.bundles {
		severed := slices.ContainsFunc(b.members, func(a *address) bool {
			return a.severed || len(b.members) > 1 && a.link != nil && n.ears[a.link.Index].isDeaf()
		})
		for _, a := range b.members {
			a.severed = severed
		}
	}
}

// jointOffer is this node's position on all of a bundle.
func (n *node) jointOffer(b *bundle) offer {
	const ports = blocked - lostPort
	worst, sum := offer{Fitness: fit}, faults(0)
	for _, a := range b.members {
		if a.link == nil {
			continue
		}
		o := n.offer(a)
		sum = (sum | o.Faults&^ports) + o.Faults&ports
		if o.Faults >= worst.Faults {
			worst = o
		}
	}
	worst.Faults = sum
	if b.lacking != nil {
		worst.Faults |= incomplete
		worst.Fitness, worst.Why = min(worst.Fitness, unfit), "cannot announce "+b.lacking.addr.String()
	}
	return worst
}

// bundlesIn returns the bundles, and their members by the lowest. Where the nodes' files differ, all of them count.
func bundlesIn(claims []*claim) (unions, map[netip.Addr][]netip.Addr) {
	sets, members := unions{}, map[netip.Addr][]netip.Addr{}
	for _, c := range claims {
		for addr, o := range c.Offers {
			if o.With.IsValid() {
				sets.join(addr, o.With)
			}
		}
	}
	for addr := range sets {
		members[sets.lowest(addr)] = append(members[sets.lowest(addr)], addr)
	}
	return sets, members
}

// leader returns the node that should hold a bundle: the fittest, then the one that offers
// the most members, the one that holds the most, and the one with the fewest other addresses.
func leader(
	claims []*claim, members []netip.Addr, outcomes map[netip.Addr]outcome, rank func(offer) int, load map[*claim]int,
) (best *claim) {
	var bestScore []int
	for _, c := range claims {
		var ranks []int
		held := 0
		for _, addr := range members {
			o, offered := c.Offers[addr]
			if offered {
				ranks = append(ranks, rank(o))
			}
			if outcomes[addr].holder == c {
				held++
			}
		}
		// A daemon that is restarting takes nothing, and an older one would not collect the rest.
		if len(ranks) == 0 || c.Pause > 0 && held == 0 || !c.Judges && held < len(members) {
			continue
		}
		score := []int{slices.Min(ranks), len(ranks), held, -load[c]}
		if slices.Compare(score, bestScore) > 0 {
			best, bestScore = c, score
		}
	}
	return best
}

// follow sends an address to the leader of its bundle, if that would win a double claim.
func (o *outcome) follow(lead *claim, addr netip.Addr, rank func(offer) int) {
	if lead == nil || o.owner != nil || rank(lead.Offers[addr]) == 0 {
		return
	}
	gain := 1
	if o.holder != nil {
		gain = rank(lead.Offers[addr]) - rank(o.holder.Offers[addr])
	}
	switch {
	case lead == o.holder, lead.Pause > 0:
		o.next = nil
	case gain > 0, gain == 0 && lead.Reach >= o.holder.Reach:
		o.next, o.collects = lead, gain == 0
	}
}
