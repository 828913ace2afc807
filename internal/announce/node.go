package announce

import (
	"errors"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"stillproxy/internal/config"
	"stillproxy/internal/nudge"
	"stillproxy/route"
	"stillproxy/services"
)

const (
	// maxAddresses bounds the broadcasts that a fail-over causes.
	maxAddresses = 1024
	// gatherWait is how long a node that starts, or gets its link back, waits
	// for missing peers before it takes free addresses.
	gatherWait = 2 * time.Second
	// reachMemory outlasts the healing of a split, so that double claims are settled by what each side saw during it.
	reachMemory = 5 * time.Second
	// askPeriod is the time between questions that are not urgent.
	askPeriod = 2 * idleTick
)

// network is all that a node does to the LAN. Tests put a simulated switch behind it.
type network interface {
	attach(on map[netip.Addr]*link, peers []netip.Addr, ownMACs []string) map[netip.Addr]error
	answerFor(held map[netip.Addr]*link, hiddenFrom map[netip.Addr][]string)
	news() news
	ask(query)
	announce(l *link, addr netip.Addr, repeat int)
	neighbours(l *link) []netip.Addr
	connect(to netip.AddrPort)
}

// node is the announcer's state machine. It is given the time, and never waits.
type node struct {
	Hooks
	group *group
	lan   network

	in         *Input
	links      links
	linksStale bool
	self       netip.Addr // not valid on a host that is no peer
	lastSelf   netip.Addr // the last valid one
	nonPeer    nonPeer
	ownMACs    []string
	addresses  map[netip.Addr]*address
	sorted     []*address
	bundles    map[netip.Addr]*bundle // by the lowest member
	peers      map[netip.Addr]*peer
	routes     routes
	leaving    bool

	pace                 pace
	round                round
	stepped, gatherUntil time.Time
	heardAt              time.Time    // of any other machine
	ears                 map[int]*ear // by link
	attempts             map[netip.AddrPort]*attempt
	suspects             *sync.Map // the addresses at which a connection has failed since the last step
	hadGateway           [2]bool
	reach, peerCount     int // peerCount counts the peers at the last step
	reachAt              time.Time
	saved                memory

	// What the last step found.
	busy, handingOver bool
	checking          bool // a new address of this node's share is still being asked for
	inUse             int  // addresses that other machines answer for
}

func newNode(lan network, hooks Hooks, wake func()) *node {
	return &node{
		Hooks: hooks, lan: lan, suspects: &sync.Map{},
		addresses: map[netip.Addr]*address{}, peers: map[netip.Addr]*peer{}, attempts: map[netip.AddrPort]*attempt{},
		group: &group{
			changed: wake, reconfigure: nudge.New(), own: claim{Run: rand.Uint32()},
			heard: map[netip.Addr]heardClaim{}, errors: map[netip.Addr]error{},
		},
	}
}

// peer is another node of the settings.
type peer struct {
	addr      netip.Addr
	name      string
	mac       string              // that answers for addr
	macs      []string            // from its last claim
	own       []netip.Addr        // likewise
	witnesses map[netip.Addr]bool // likewise
	claim     *claim              // nil while it is missing
	// missing is since when it has been; onLAN, since when ARP has shown its host even so.
	missing, onLAN time.Time
	misses         int // questions for addr since its host last answered
	// After any answer, the next question goes to mac alone, so that the host answers and not a switch.
	answered, askedAlone bool
	occupants            map[int]*occupant // by link, while it is missing
}

// step does all that is due, and returns what to show.
func (n *node) step(in *Input, now time.Time) *View {
	n.busy, n.handingOver, n.checking = false, false, false
	view := n.stepRoutes(in, now)
	if view == nil {
		view = n.stepLAN(in, now)
	}
	if n.saved.Claims != nil || !slices.Equal(view.Floating, n.saved.Floating) {
		n.remember(memory{Floating: view.Floating})
	}
	return view
}

func (n *node) stepLAN(in *Input, now time.Time) *View {
	if in != n.in || n.linksStale {
		n.configure(in, now)
	}
	claims, news := n.group.claims(now), n.lan.news()
	n.followPeers(claims, news, now)
	n.measureReach(claims, news.heard, now)
	n.nonPeer.step(n.lan, news.seen, now)
	n.followOccupants(news.seen, now)
	n.followRound(now)
	n.listen(news.speakers, now)
	n.followBundles(now)
	n.judge(claims, news.connected, now)
	n.severBundles()

	own := n.claim()
	claims = append(claims, own)
	outcomes, held, hiddenFrom := assign(claims), map[netip.Addr]*link{}, map[netip.Addr][]string{}
	for _, a := range n.sorted {
		n.decide(a, own, outcomes[a.addr], claims, now)
		if a.term > 0 {
			held[a.addr] = a.link
		}
		if n.hides(a) {
			for _, p := range n.peers {
				hiddenFrom[a.addr] = append(hiddenFrom[a.addr], p.macs...)
			}
		}
	}
	n.lan.answerFor(held, hiddenFrom)
	n.group.setClaim(*n.claim())
	n.sendDue(news.answered, now)
	n.stepped = now
	return n.view(now)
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

	m := n.configurePeers(settings, now)
	n.configureAddresses(settings, m.others, now)
	n.configureBundles(now)
	n.configureEars()
	// The first exchange must already say what a restarted node holds.
	n.group.setClaim(*n.claim())
	n.group.configure(m)
}

// configurePeers finds this node among the peers, and returns the group to be in.
func (n *node) configurePeers(settings config.Announce, now time.Time) (m membership) {
	was := n.self
	n.self = netip.Addr{}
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
			n.peers[addr] = &peer{addr: addr, name: addr.String(), missing: now, occupants: map[int]*occupant{}}
		}
	}
	return m
}

// configureAddresses finds the link of each address that a service uses, and listens there.
func (n *node) configureAddresses(settings config.Announce, peers []netip.Addr, now time.Time) {
	used := slices.SortedFunc(maps.Keys(n.in.Uses), netip.Addr.Compare)
	used = used[:min(len(used), maxAddresses)]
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
	known := map[*link][]netip.Addr{}
	n.ownMACs, n.sorted = nil, nil
	for _, addr := range used {
		a := n.addresses[addr]
		if a == nil {
			a = &address{addr: addr}
			n.addresses[addr] = a
		}
		n.sorted = append(n.sorted, a)
		before, failed := a.link, a.err != nil
		a.link, a.err = n.links.find(addr, n.interfaceFor(addr))
		if slices.Contains(settings.Peers, addr) || n.links.have(addr) {
			a.link, a.err = nil, errOwn
		}
		if a.link == nil {
			continue
		}
		on[addr] = a.link
		n.ownMACs = append(n.ownMACs, a.link.HardwareAddr.String())
		if before == nil {
			if _, read := known[a.link]; !read {
				known[a.link] = n.lan.neighbours(a.link)
			}
			a.freeSince, a.neighbour = now, slices.Contains(known[a.link], addr)
		}
		if failed && before == nil {
			n.gatherUntil = now.Add(gatherWait)
		} else if before != nil && before.key(addr) != a.link.key(addr) && a.term > 0 {
			a.fresh, a.announced = true, 0
		}
	}
	slices.Sort(n.ownMACs)
	n.ownMACs = slices.Compact(n.ownMACs)
	n.nonPeer.choose(watched, n.links, n.interfaceFor, on)
	for addr, err := range n.lan.attach(on, peers, n.ownMACs) {
		if a := n.addresses[addr]; a != nil {
			a.link, a.err = nil, err
		} else {
			n.nonPeer = nonPeer{} // It cannot ask, so it cannot tell.
		}
	}
}

// interfaceFor returns the setting of that name, or nothing for a member of a bundle that lies in another link's subnet.
func (n *node) interfaceFor(addr netip.Addr) string {
	name := n.in.Settings.Interface
	near := n.links.Where(func(l *route.Link) bool { return services.InRanges(l.AllAddresses, addr) })
	if n.in.Uses[addr].with.IsValid() && len(near) > 0 && !slices.Contains(near.Names(), name) {
		return ""
	}
	return name
}

// followPeers notes which peers are there.
func (n *node) followPeers(claims []*claim, news news, now time.Time) {
	for addr, p := range n.peers {
		for _, s := range news.seen[addr] {
			p.mac, p.answered = s.mac, true
			if s.firstHand || p.askedAlone {
				p.misses = 0
			}
		}
		i := slices.IndexFunc(claims, func(c *claim) bool { return c.Node == addr })
		if i >= 0 {
			if p.claim == nil {
				// It may have announced the same addresses meanwhile.
				for _, a := range n.addresses {
					a.announceAgain(now)
				}
			}
			p.name, p.macs, p.claim, p.onLAN = claims[i].Name, claims[i].MACs, claims[i], time.Time{}
			p.own, p.witnesses = claims[i].Own, claims[i].Witnesses
			p.misses = 0
			clear(p.occupants)
			continue
		}
		if p.claim != nil {
			p.claim, p.missing = nil, now
			for _, e := range n.ears {
				e.owed = max(e.owed, answersToTake)
			}
		}
		if p.misses >= probesToTake {
			p.onLAN = time.Time{}
		} else if p.onLAN.IsZero() && p.answered && p.misses == 0 {
			p.onLAN = now
		}
	}
}

// measureReach notes how much of the LAN this node can see: claims are its peers', and heard means any other machine.
func (n *node) measureReach(claims []*claim, heard bool, now time.Time) {
	missing := len(n.missing()) > 0
	if !missing {
		n.gatherUntil = time.Time{}
	}
	if heard {
		n.heardAt = now
	}
	silent := missing && len(claims) == 0 && now.Sub(n.heardAt) > 2*askPeriod

	reach := len(claims) + 1
	// A process that was frozen has seen nothing either.
	if silent || now.Sub(n.stepped) > exchangePeriod {
		reach = 0
	}
	// Losing a peer may be the start of a split, and what came before says nothing of that.
	if reach <= n.reach || len(claims) < n.peerCount || now.Sub(n.reachAt) > reachMemory {
		n.reach, n.reachAt = reach, now
	}
	n.peerCount = len(claims)
}

func (n *node) claim() *claim {
	c := &claim{
		Node: n.self, Name: n.in.Node, MACs: n.ownMACs, Reach: n.reach, Judges: true,
		Offers: map[netip.Addr]offer{}, Witnesses: map[netip.Addr]bool{},
	}
	switch {
	case n.leaving:
		c.Why = "is shutting down"
	case n.in.Maintenance:
		c.Why = "is in maintenance"
	case n.in.Failing:
		c.Why = "is failing"
	}
	for _, e := range n.ears {
		if e.hasWitness() {
			c.Witnesses[e.shown] = e.misses == 0 && !e.heard.IsZero()
		}
		for _, p := range e.link.Addresses {
			c.Own = append(c.Own, p.Addr())
		}
	}
	slices.SortFunc(c.Own, netip.Addr.Compare)
	for _, b := range n.bundles {
		o := n.jointOffer(b)
		for _, a := range b.members {
			o.Term, o.Found, o.With = a.term, 0, n.in.Uses[a.addr].with
			if a.term > 0 {
				o.Found = a.found
			}
			switch {
			case errors.Is(a.err, errOwn):
				c.Offers[a.addr] = offer{Fitness: bound}
			case a.link != nil && !b.stranded:
				c.Offers[a.addr] = o
			}
		}
	}
	return c
}

// pause asks the peers to wait, and leaves the next run what it needs to go on.
func (n *node) pause(now time.Time) {
	own := *n.claim()
	own.Pause = restartWait
	n.group.setClaim(own)
	n.group.flush()
	m := memory{Floating: n.saved.Floating, Stopped: now, Claims: []claim{own}}
	for _, c := range n.group.claims(now) {
		m.Claims = append(m.Claims, *c)
	}
	n.remember(m)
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
		c.Pause -= gone
		if c.Pause > 0 {
			c.Run = 0 // so that any claim of its own replaces this one
			n.group.hear(&c, false)
		}
	}
}
