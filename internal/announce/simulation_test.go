package announce

import (
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"stillproxy/internal/config"
	"stillproxy/route"
)

// simulation runs nodes' state machines on one switch, with no network and in synctest's time.
type simulation struct {
	t         *testing.T
	hosts     []*host
	addrs     []netip.Addr
	strangers map[netip.Addr]bool
	gossip    bool
	random    *rand.Rand
	// mayOverlap allows two holders for a while, as after a split.
	mayOverlap bool
	// With suppress, the switch answers all but probes from its cache, and passes on only unicast.
	suppress bool
	cache    map[netip.Addr]string
}

var backend = netip.MustParseAddrPort("10.9.0.1:80")

const strangerMAC = "02:00:00:00:ff:ff"

// host is a node, and its port on the switch.
type host struct {
	*node
	sim       *simulation
	ip        netip.Addr
	mac       string
	input     *Input
	view      *View
	running   bool
	due       time.Time
	held      map[netip.Addr]*link
	latest    news
	known     []netip.Addr
	unplugged bool
	// loss is the share of frames that do not reach it. With wrongVLAN, only the peers' own network does.
	loss        float64
	wrongVLAN   bool
	hiddenFrom  map[netip.Addr][]string
	unreachable bool // the endpoint is, from here
	connects    int
	old         bool   // its claims are an older version's
	file        []byte // what it last saved
	moves       []Move
	// firsts has when each address was first announced, and paced when every other frame was sent.
	firsts map[netip.Addr]time.Time
	paced  []time.Time
}

func simulate(t *testing.T, nodes, addresses int, test func(*simulation)) {
	synctest.Test(t, func(t *testing.T) {
		s := &simulation{t: t, gossip: true, strangers: map[netip.Addr]bool{}, cache: map[netip.Addr]string{}}
		s.random = rand.New(rand.NewPCG(1, 2))
		for addr := netip.MustParseAddr("10.0.1.0"); len(s.addrs) < addresses; addr = addr.Next() {
			s.addrs = append(s.addrs, addr)
		}
		for i := range byte(nodes) {
			mac := net.HardwareAddr{2, 0, 0, 0, 0, i}
			h := &host{sim: s, ip: netip.AddrFrom4([4]byte{10, 0, 0, i + 1}), mac: mac.String()}
			h.firsts, h.latest = map[netip.Addr]time.Time{}, newNews()
			h.node = h.newNode()
			h.links = links{route.Links{{
				LinkAttrs:    netlink.LinkAttrs{Index: 1, Name: "eth0", HardwareAddr: mac, RawFlags: unix.IFF_RUNNING},
				AllAddresses: []netip.Prefix{netip.PrefixFrom(h.ip, 16)},
			}}}
			s.hosts = append(s.hosts, h)
		}
		for _, h := range s.hosts {
			h.serve(s.addrs)
		}
		test(s)
	})
}

func (h *host) newNode() *node {
	hooks := Hooks{Moved: func(m Move) { h.moves = append(h.moves, m) }, Save: func(data []byte) { h.file = data }}
	return newNode(h, hooks, func() { h.due = time.Time{} })
}

// reaches reports whether frames pass between two hosts.
func (h *host) reaches(other *host) bool { return !h.unplugged && !other.unplugged }

func (h *host) serve(addrs []netip.Addr) {
	h.input = &Input{Node: h.ip.String(), Uses: map[netip.Addr]Use{}}
	h.input.Gateways[0].works = true
	h.input.Settings = config.Announce{Addresses: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/16")}}
	for _, peer := range h.sim.hosts {
		h.input.Settings.Peers = append(h.input.Settings.Peers, peer.ip)
	}
	for _, addr := range addrs {
		h.input.Uses[addr] = Use{ports: []port{{tcp: true, sample: []endpoint{{AddrPort: backend}}}}}
	}
}

// run lets time pass, and fails if two running nodes ever hold one address without knowing of each other.
func (s *simulation) run(d time.Duration) {
	s.t.Helper()
	for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(tick) {
		holders := map[netip.Addr]int{}
		for _, h := range s.hosts {
			if !h.running {
				continue
			}
			h.stepIfDue()
			for addr := range h.held {
				holders[addr]++
				if holders[addr] > 1 && !s.gossip && !s.mayOverlap {
					s.t.Fatalf("%s has two holders", addr)
				}
			}
		}
	}
}

func (h *host) stepIfDue() {
	if now := time.Now(); !now.Before(h.due) {
		h.view = h.step(h.input, now)
		h.due = now.Add(h.pauseAfterStep())
	}
	for _, peer := range h.sim.hosts {
		if own := h.group.own; h.sim.gossip && peer != h && peer.running && h.reaches(peer) {
			own.Judges = !h.old
			peer.group.hear(&own, true)
		}
	}
}

// stop is a hang or a crash. Peers notice after a second, as they do through memberlist.
func (h *host) stop() {
	h.running = false
	h.sim.run(exchangePeriod)
	for _, peer := range h.sim.hosts {
		delete(peer.group.heard, h.ip)
	}
}

func (h *host) hear(addr netip.Addr, s sighting) {
	if s.mac != h.mac && !h.wrongVLAN && h.sim.random.Float64() >= h.loss {
		h.latest.speakers[1] = append(h.latest.speakers[1], speaker{addr, s.mac})
		h.latest.heard, h.latest.seen[addr] = true, append(h.latest.seen[addr], s)
	}
}

func (h *host) ask(q query) {
	s := h.sim
	h.paced = append(h.paced, time.Now())
	if h.unplugged {
		return
	}
	if mac := s.cache[q.addr]; s.suppress && mac != "" && !q.probe {
		h.hear(q.addr, sighting{mac: mac})
		if q.to == "" {
			return
		}
	}
	if s.strangers[q.addr] && (q.to == "" || q.to == strangerMAC) {
		h.hear(q.addr, sighting{strangerMAC, q.probe})
	}
	for _, other := range s.hosts {
		holds := other.running && other.held[q.addr] != nil && !slices.Contains(other.hiddenFrom[q.addr], h.mac)
		if has := other.ip == q.addr || holds; has && !other.wrongVLAN && h.reaches(other) && (q.to == "" || q.to == other.mac) {
			h.hear(q.addr, sighting{other.mac, q.probe})
		}
	}
}

func (h *host) announce(_ *link, addr netip.Addr, _ int) {
	if h.firsts[addr].IsZero() {
		h.firsts[addr] = time.Now()
	} else {
		h.paced = append(h.paced, time.Now())
	}
	h.sim.cache[addr] = h.mac
	for _, other := range h.sim.hosts {
		if other.running && h.reaches(other) && !h.sim.suppress {
			other.hear(addr, sighting{h.mac, true})
		}
	}
}

func (h *host) news() news {
	latest := h.latest
	h.latest = newNews()
	return latest
}

func (h *host) answerFor(held map[netip.Addr]*link, hiddenFrom map[netip.Addr][]string) {
	h.held, h.hiddenFrom = held, hiddenFrom
}

func (h *host) connect(to netip.AddrPort) {
	h.connects++
	h.latest.connected[to] = nil
	if h.unreachable {
		h.latest.connected[to] = unix.ETIMEDOUT
	}
}

func (h *host) neighbours(*link) []netip.Addr                                          { return slices.Clone(h.known) }
func (*host) attach(map[netip.Addr]*link, []netip.Addr, []string) map[netip.Addr]error { return nil }

// holds requires that the host holds and has announced exactly these.
func (h *host) holds(addrs ...netip.Addr) {
	h.sim.t.Helper()
	unannounced := slices.ContainsFunc(addrs, func(addr netip.Addr) bool { return h.firsts[addr].IsZero() })
	if !slices.Equal(h.view.Held, addrs) || unannounced {
		h.sim.t.Fatalf("%s holds %d and has announced %d, want %d", h.ip, len(h.view.Held), len(h.firsts), len(addrs))
	}
}

// peak returns the most paced frames that the host has sent within a second.
func (h *host) peak() (most int) {
	for i, at := range h.paced {
		end, _ := slices.BinarySearchFunc(h.paced, at.Add(time.Second), time.Time.Compare)
		most = max(most, end-i)
	}
	return most
}
