package announce

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"stillproxy/services"
)

// faults is the sum of what keeps a node from serving an address. The node with the
// least gets it, so a fault that all nodes share moves nothing. Peers compare these values.
type faults uint32

const (
	lostRoute   faults = 1 << iota // to some of a port's endpoints
	noGateway                      // which may be meant
	unwilling                      // the node is in maintenance, or failing
	lostGateway                    // on top of noGateway
	lostPort                       // once for each port of which it reaches no endpoint
	blocked     faults = 1 << 28
	deaf        faults = 1 << 29
	incomplete  faults = 1 << 30 // it has no link for another address of the bundle
)

const (
	// settleWait gives a fault, or its repair, time to reach every node.
	settleWait = 2*time.Second + idleTick
	// connectWait is the time limit of a probe, and the time between two to an endpoint that fails.
	connectWait = time.Second
	// doubtLife is the least time between two rounds of probes that failed connections cause.
	doubtLife = 5 * time.Second
	// connectsPerStep bounds the probes when a link with thousands of endpoints goes.
	connectsPerStep = 16
	// dropMemory is how long a node distrusts itself after drops that only traffic showed.
	dropMemory = 5 * time.Minute
)

// standing is how well this node can serve an address.
type standing struct {
	// found is what routes, probes and conditions say now. settled follows it, in a way that favours the holder.
	found, settled faults
	settledAt      time.Time
	// severed means that some port has lost its route to all endpoints.
	severed, takenSevered bool
	// silent means that all that speaks against some endpoint is that it does not answer this node's own probes.
	silent bool

	doubts      int
	holderFound faults
	droppedAt   time.Time
	suspectedAt time.Time // a client's connection failed, and probes have not cleared the doubt
	doubtedAt   time.Time // only later probes count
	servedAt    time.Time // since then, neither the holder nor this node has had endpoints for every Local service
}

// attempt is the last probe of an endpoint.
type attempt struct {
	began, ended time.Time // ended is when the last finished one began
	failed       bool
	refused      bool // it failed by a reset
}

// judge works out this node's standing at each address.
//
// Endpoints are probed only on a doubt: a lost route, failed connections, or a fault of
// the holder, as a standby has no traffic to go by. One that fails is probed until it
// answers, so a node that gave an address up does not take silence for a repair.
func (n *node) judge(claims []*claim, connected map[netip.AddrPort]error, now time.Time) {
	for to, err := range connected {
		if last := n.attempts[to]; last != nil {
			last.ended, last.failed, last.refused = last.began, err != nil, errors.Is(err, unix.ECONNREFUSED)
		}
	}
	for family, g := range n.in.Gateways {
		n.hadGateway[family] = n.hadGateway[family] || g.works
	}
	kept, due := map[netip.AddrPort]*attempt{}, map[netip.AddrPort]bool{}
	for _, a := range n.sorted {
		use, held := n.in.Uses[a.addr], a.bundle.held
		_, suspected := n.suspects.LoadAndDelete(a.addr)
		a.followDoubts(use, suspected && held, claims, now)
		doubted := a.doubts > 0 || a.holderFound > 0 || now.Sub(a.doubtedAt) <= doubtLife
		found := n.hostFaults(a, now)
		a.severed, a.silent = false, false
		for _, p := range use.ports {
			failed, severed := 0, 0
			for _, e := range p.sample {
				fails := e.routeLost // Other protocols have no probe.
				if p.tcp && (len(n.peers) > 0 || n.routed()) {
					last := n.attemptOf(e.AddrPort)
					kept[e.AddrPort] = last
					unproven := doubted && last.ended.Before(a.doubtedAt)
					fails = last.failed || unproven && !held
					if fails && n.routed() {
						// Perhaps only the node's own connections fail, and then every node would withdraw.
						fails = !n.LastAnswer(e.AddrPort).After(a.doubtedAt)
						a.silent = a.silent || fails && last.failed && !last.refused && !e.routeLost && !p.unserved
					}
					running := last.began != last.ended
					n.busy = n.busy || running
					if !running && (unproven || last.failed && now.Sub(last.began) >= connectWait) {
						due[e.AddrPort] = true
					}
				}
				if fails || p.unserved && n.routed() {
					failed++
				}
				if fails && e.routeLost {
					severed++
				}
			}
			switch {
			case failed > 0 && failed == len(p.sample):
				found += lostPort
				a.severed = a.severed || severed == failed
			case severed > 0, failed > 0 && !held:
				found |= lostRoute
			}
		}
		// A holder admits a fault late and drops it at once. A standby does the opposite.
		a.found = found
		if found == a.settled || (found < a.settled) == held || now.Sub(a.settledAt) > settleWait {
			a.settled, a.settledAt = found, now
		}
		n.busy = n.busy || found != a.settled
	}
	n.attempts = kept
	oldest := slices.SortedFunc(maps.Keys(due), func(a, b netip.AddrPort) int { return kept[a].began.Compare(kept[b].began) })
	for _, to := range oldest[:min(len(oldest), connectsPerStep)] {
		kept[to].began, n.busy = now, true
		n.lan.connect(to)
	}
}

func (n *node) attemptOf(to netip.AddrPort) *attempt {
	if n.attempts[to] == nil {
		n.attempts[to] = &attempt{}
	}
	return n.attempts[to]
}

// followDoubts notes when there was last a new reason to probe.
func (a *address) followDoubts(use Use, suspected bool, claims []*claim, now time.Time) {
	var holderFound faults
	for _, c := range claims {
		if offer := c.Offers[a.addr]; offer.Term > 0 {
			holderFound = offer.Found &^ noGateway
		}
	}
	if use.doubts > a.doubts || holderFound > a.holderFound || suspected && now.Sub(a.doubtedAt) > doubtLife {
		a.doubtedAt = now
	}
	if suspected {
		a.suspectedAt = now
	} else if a.found < lostPort && now.Sub(a.suspectedAt) > doubtLife {
		a.suspectedAt = time.Time{}
	}
	a.doubts, a.holderFound = use.doubts, holderFound
}

func (n *node) hostFaults(a *address, now time.Time) (found faults) {
	if family := services.FamilyOf(a.addr); !n.in.Gateways[family].works {
		found = noGateway
		if n.hadGateway[family] {
			found |= lostGateway
		}
	}
	use := n.in.Uses[a.addr]
	dropping := use.Dropping && a.term > 0
	distrusts := a.term == 0 && now.Sub(a.droppedAt) < dropMemory
	if use.Blocked {
		a.droppedAt = time.Time{} // The rules explain it, and will show its repair.
	} else if dropping || distrusts && a.holderFound >= blocked {
		a.droppedAt = now // While the next holder drops too, going back would be no better.
	}
	if use.Blocked || dropping || distrusts {
		found |= blocked
	}
	return found
}

// offer says how well this node can serve one address that it has a link for.
func (n *node) offer(a *address) offer {
	use := n.in.Uses[a.addr]
	o := offer{Fitness: fit, Faults: a.settled + faults(len(use.elsewhere()))*lostPort}
	if e := n.ears[a.link.Index]; e.isDeaf() || !a.bundle.held && e.isPoor() {
		o.Faults |= deaf
	}
	if n.in.Maintenance || n.in.Failing || use.Stale {
		o.Faults |= unwilling
	}
	switch {
	case o.Faults >= deaf:
		o.Why = "does not hear its LAN"
	case o.Faults >= blocked:
		o.Why = "drops its clients' packets"
	case a.settled >= lostPort:
		o.Why = "cannot reach the endpoints"
	case a.settled >= lostGateway:
		o.Why = "has lost its default route"
	case o.Faults >= unwilling: // The claim says why.
	case o.Faults >= noGateway:
		o.Why = "has no default route"
	case o.Faults >= lostRoute:
		o.Why = "cannot reach some endpoints"
	}
	if n.leaving {
		o.Fitness = leaving
	} else if o.Faults >= unwilling {
		o.Fitness = unfit
	}
	return o
}

// hides reports whether a holder lets its peers think that it is gone. That is the only way
// to hand over when the link that it has lost also led to them. It still answers clients.
func (n *node) hides(a *address) bool {
	return a.term > 0 && a.severed && !a.takenSevered && len(n.peers) > 0 && n.peerCount == 0
}
