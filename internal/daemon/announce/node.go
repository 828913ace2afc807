package announce

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"
)

const (
	// maxAddresses bounds the broadcasts that a fail-over causes.
	maxAddresses = 1024
	// gatherWait is how long a node that starts, or gets its link back, waits
	// for missing peers before it takes free addresses.
	gatherWait = 2 * time.Second
	// reachMemory outlasts the healing of a split, so that double claims are settled by what each side saw during it.
	reachMemory = 5 * time.Second
	// askPeriod is the time between questions to missing peers and to neighbours.
	askPeriod = 2 * idleTick
)

// node is the state of the announcer's goroutine.
type node struct {
	runDir string
	moved  func(Move)
	group  *group
	lan    *lan

	in         *Input
	links      links
	linksStale bool
	self       netip.Addr // not valid on a host that is no peer
	lastSelf   netip.Addr // the last valid one
	onlooker   onlooker
	ownMACs    []string
	addresses  map[netip.Addr]*address
	peers      map[netip.Addr]*peer
	leaving    bool

	stepped, gatherUntil, asked time.Time
	neighbours                  map[int][]netip.Addr // by link
	cutOff                      bool                 // neighbours that used to answer do not
	reach, company              int                  // company counts the peers at the last step
	reachAt                     time.Time
	saved                       memory
	saveErr                     error

	// What the last step found.
	busy, handingOver bool
}

// peer is another node of the settings.
type peer struct {
	name  string
	macs  []string // from its last claim
	claim *claim   // nil while it is missing
	// missing is since when it has been; onLAN, since when ARP has shown its host even so.
	missing, onLAN time.Time
}

// step does all that is due, and returns what to show.
func (n *node) step(in *Input, now time.Time) *View {
	n.busy, n.handingOver = false, false
	if in != n.in || n.linksStale {
		n.configure(in, now)
	}
	claims, seen := n.group.claims(now), n.lan.sightings()
	n.meet(claims, seen, now)
	n.onlooker.step(n.lan, seen, now)

	own := n.claim()
	claims = append(claims, own)
	outcomes, held := assign(claims), map[netip.Addr]*link{}
	for _, a := range n.addresses {
		n.decide(a, own, outcomes[a.addr], claims, n.rival(seen[a.addr], seen, now), now)
		if a.term > 0 {
			held[a.addr] = a.link
		}
	}
	n.lan.answerFor(held)
	n.group.tell(*n.claim())
	for _, a := range n.addresses {
		n.speak(a, now)
	}
	n.stepped = now

	view := n.view(now)
	if n.saved.Claims != nil || !slices.Equal(view.Floating, n.saved.Floating) {
		n.saved = memory{Floating: view.Floating}
		n.saveErr = n.saved.save(n.runDir)
	}
	return view
}

// configure follows the input and the host's links.
func (n *node) configure(in *Input, now time.Time) {
	n.in = in
	settings := in.Settings
	if len(settings.Addresses) == 0 {
		settings.Peers, n.linksStale = nil, false
	} else if n.linksStale {
		// After an error, the last reading serves until the next step.
		if links, err := readLinks(); err == nil {
			n.links, n.linksStale = links, false
		}
	}

	was := n.self
	n.self = netip.Addr{}
	var m membership
	if i := slices.IndexFunc(settings.Peers, n.links.have); i >= 0 {
		n.self, n.lastSelf = settings.Peers[i], settings.Peers[i]
		m = membership{n.self, slices.DeleteFunc(slices.Clone(settings.Peers), n.links.have), settings.Port, settings.KeyFile}
	}
	if n.self != was {
		n.gatherUntil = now.Add(gatherWait)
	}
	maps.DeleteFunc(n.peers, func(addr netip.Addr, _ *peer) bool { return !slices.Contains(m.others, addr) })
	for _, addr := range m.others {
		if n.peers[addr] == nil {
			n.peers[addr] = &peer{name: addr.String(), missing: now}
		}
	}

	used := slices.SortedFunc(maps.Keys(in.Uses), netip.Addr.Compare)[:min(len(in.Uses), maxAddresses)]
	var watched []netip.Addr
	if !n.self.IsValid() {
		used, watched = nil, used
	}
	for addr, a := range n.addresses {
		if _, found := slices.BinarySearchFunc(used, addr, netip.Addr.Compare); !found {
			n.release(a, "this node no longer announces it", now)
			delete(n.addresses, addr)
		}
	}
	on := map[netip.Addr]*link{}
	n.ownMACs = nil
	for _, addr := range used {
		a := n.addresses[addr]
		if a == nil {
			a = &address{addr: addr}
			n.addresses[addr] = a
		}
		before, failed := a.link, a.err != nil
		if a.link, a.err = n.links.find(addr, settings.Interface); slices.Contains(settings.Peers, addr) || n.links.have(addr) {
			a.link, a.err = nil, errOwn
		}
		if a.link == nil {
			continue
		}
		on[addr] = a.link
		n.ownMACs = append(n.ownMACs, a.link.HardwareAddr.String())
		if failed && before == nil {
			n.gatherUntil = now.Add(gatherWait)
		} else if before != nil && before.key(addr) != a.link.key(addr) && a.term > 0 {
			a.begin(now)
		}
	}
	slices.Sort(n.ownMACs)
	n.ownMACs = slices.Compact(n.ownMACs)
	n.onlooker.choose(watched, n.links, settings.Interface, on)
	for addr, err := range n.lan.attach(on, m.others, n.ownMACs) {
		if a := n.addresses[addr]; a != nil {
			a.link, a.err = nil, err
		} else {
			n.onlooker = onlooker{} // It cannot ask, so it cannot tell.
		}
	}
	// The first exchange must already say what a restarted node holds.
	n.group.tell(*n.claim())
	n.group.configure(m)
}

// meet notes which peers are there, and how much of the LAN this node can see.
func (n *node) meet(claims []*claim, seen map[netip.Addr]sighting, now time.Time) {
	var missing []netip.Addr
	for addr, p := range n.peers {
		i := slices.IndexFunc(claims, func(c *claim) bool { return c.Node == addr })
		if i >= 0 {
			if p.claim == nil {
				// It may have announced the same addresses meanwhile.
				for _, a := range n.addresses {
					a.announceAgain(now)
				}
			}
			*p = peer{name: claims[i].Name, macs: claims[i].MACs, claim: claims[i]}
			continue
		}
		if missing = append(missing, addr); p.claim != nil {
			p.claim, p.missing = nil, now
		}
		if now.Sub(seen[addr].at) > 3*askPeriod {
			p.onLAN = time.Time{}
		} else if p.onLAN.IsZero() {
			p.onLAN = now
		}
	}
	if len(missing) == 0 {
		n.gatherUntil = time.Time{}
	}
	alone := len(claims) == 0 && len(missing) > 0
	asking := len(missing) > 0 && now.Sub(n.asked) >= askPeriod
	silent := n.lan.silence(alone && asking, now) > 2*tick && alone
	if asking {
		n.asked = now
		n.askAround(missing, alone)
	}

	reach := len(claims) + 1
	// A process that was frozen has seen nothing either.
	if silent || now.Sub(n.stepped) > exchangePeriod {
		reach = 0
	}
	n.cutOff = silent && len(n.neighbours) > 0
	// Losing a peer may be the start of a split, and what came before says nothing of that.
	if reach <= n.reach || len(claims) < n.company || now.Sub(n.reachAt) > reachMemory {
		n.reach, n.reachAt = reach, now
	}
	n.company = len(claims)
}

// askAround learns the MAC addresses of missing peers. A node that has none
// left also asks its neighbours, to tell whether it is the one that is cut off.
func (n *node) askAround(missing []netip.Addr, alone bool) {
	asked := map[*link]bool{nil: true}
	for _, a := range n.addresses {
		if asked[a.link] {
			continue
		}
		asked[a.link] = true
		var neighbours []netip.Addr
		if alone {
			// The kernel forgets those that stop answering.
			if found := a.link.neighbours(missing); len(found) > 0 {
				n.neighbours[a.link.Index] = found
			}
			neighbours = n.neighbours[a.link.Index]
		}
		for _, addr := range slices.Concat(missing, neighbours) {
			n.lan.ask(a.link, addr)
		}
	}
}

func (n *node) claim() *claim {
	c := &claim{Node: n.self, Name: n.in.Node, MACs: n.ownMACs, Reach: n.reach, Offers: map[netip.Addr]offer{}}
	best := unfit
	switch {
	case n.leaving:
		best, c.Why = leaving, "is shutting down"
	case n.in.Maintenance:
		c.Why = "is in maintenance"
	case n.in.Failing:
		c.Why = "is failing"
	default:
		best = fit
	}
	for addr, a := range n.addresses {
		switch {
		case errors.Is(a.err, errOwn):
			c.Offers[addr] = offer{Fitness: bound}
		case a.link == nil:
		case n.in.Uses[addr]:
			c.Offers[addr] = offer{best, a.term}
		default:
			c.Offers[addr] = offer{min(best, unfit), a.term}
		}
	}
	return c
}

// pause asks the peers to wait, and leaves the next run what it needs to go on.
func (n *node) pause(now time.Time) {
	own := *n.claim()
	own.Pause = restartWait
	n.group.tell(own)
	n.group.flush()
	m := memory{Floating: n.saved.Floating, Stopped: now, Claims: []claim{own}}
	for _, c := range n.group.claims(now) {
		m.Claims = append(m.Claims, *c)
	}
	_ = m.save(n.runDir) // The view has warned of a run_dir that takes no file.
}

// resume takes up what the last run held, if the peers are still waiting. It
// waits for them in turn, as they may be restarting too.
func (n *node) resume(m memory, now time.Time) {
	n.saved = m
	for _, addr := range m.Floating {
		n.addresses[addr] = &address{addr: addr, floating: true}
	}
	gone := now.Sub(m.Stopped)
	if len(m.Claims) == 0 || gone < 0 || gone >= restartWait {
		return
	}
	for addr, offer := range m.Claims[0].Offers {
		if a := n.addresses[addr]; a != nil && offer.Term > 0 {
			a.term, a.holder, a.holderName = offer.Term, m.Claims[0].Node, m.Claims[0].Name
			a.announceAgain(now)
		}
	}
	for _, c := range m.Claims[1:] {
		if c.Pause == 0 {
			c.Pause = restartWait
		}
		if c.Pause -= gone; c.Pause > 0 {
			c.Run = 0 // so that any claim of its own replaces this one
			n.group.hear(&c, false)
		}
	}
}
