package announce

import (
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// lan answers ARP and NDP for the addresses that the node holds, and notes who else does.
type lan struct {
	// These belong to the announcer's goroutine.
	sockets       map[socketKey]*socket
	subscriptions map[subscription]int

	mu         sync.Mutex
	answering  map[netip.Addr]*socket
	hiddenFrom map[netip.Addr][]string // MAC addresses that get no answer for an address
	witnesses  map[int]netip.Addr      // by link
	ownMACs    []string
	watched    map[netip.Addr]bool
	latest     news
}

type subscription struct {
	index int
	addr  netip.Addr
}

// news is what has happened on the LAN since it was last asked for.
type news struct {
	seen      map[netip.Addr][]sighting // of floating addresses and peers
	heard     bool                      // any other machine
	answered  bool                      // this node has answered a question
	speakers  map[int][]speaker         // by link: the witness, and a few other machines
	connected map[netip.AddrPort]error  // how probes have ended
}

func newNews() news {
	return news{seen: map[netip.Addr][]sighting{}, speakers: map[int][]speaker{}, connected: map[netip.AddrPort]error{}}
}

type speaker struct {
	addr netip.Addr
	mac  string
}

// sighting is another machine using an address, or a switch saying that it does.
type sighting struct {
	mac       string
	firstHand bool // see message
}

// maxSightings bounds what is kept of one address between two steps.
const maxSightings = 8

// query is a question to send.
type query struct {
	link *link
	addr netip.Addr
	to   string // a MAC address; empty for everyone
	// A probe has no sender address. Switches do not answer one from their cache, and pass it on only as unicast.
	probe bool
	// witness means that the answer must be kept, however busy the LAN is.
	witness bool
}

func newLAN() *lan {
	return &lan{sockets: map[socketKey]*socket{}, witnesses: map[int]netip.Addr{}, latest: newNews()}
}

func (n *lan) heard(s *socket, m message) {
	sight := sighting{m.mac.String(), m.firstHand}
	n.mu.Lock()
	if !slices.Contains(n.ownMACs, sight.mac) {
		n.latest.heard = true
		seen := n.latest.seen[m.sender]
		if n.watched[m.sender] && len(seen) < maxSightings && !slices.Contains(seen, sight) {
			n.latest.seen[m.sender] = append(seen, sight)
		}
		speakers := n.latest.speakers[s.index]
		if len(speakers) < maxSightings || len(speakers) == maxSightings && m.sender == n.witnesses[s.index] {
			n.latest.speakers[s.index] = append(speakers, speaker{m.sender, sight.mac})
		}
	}
	ours := n.answering[m.asks] == s && !slices.Contains(n.hiddenFrom[m.asks], sight.mac)
	n.latest.answered = n.latest.answered || ours
	n.mu.Unlock()
	if ours {
		s.send(answer(s.mac, m))
	}
}

// attach opens what it takes to answer for the addresses and to ask for the
// peers, and closes the rest. It returns the addresses for which that failed.
func (n *lan) attach(on map[netip.Addr]*link, peers []netip.Addr, ownMACs []string) map[netip.Addr]error {
	sockets, subscriptions, failed := map[socketKey]*socket{}, map[subscription]int{}, map[netip.Addr]error{}
	open := func(l *link, addr netip.Addr) (err error) {
		key := l.key(addr)
		if n.sockets[key] == nil {
			if n.sockets[key], err = l.listen(key.family, n.heard); err != nil {
				return err
			}
		}
		sockets[key] = n.sockets[key]
		return nil
	}
	for addr, l := range on {
		err := open(l, addr)
		if key := (subscription{l.Index, addr}); err == nil && addr.Is6() {
			fd, ok := n.subscriptions[key]
			if !ok {
				fd, err = l.subscribe(addr)
			}
			if err == nil {
				subscriptions[key] = fd
			}
		}
		if err != nil {
			failed[addr] = err
		}
		for _, peer := range peers {
			_ = open(l, peer) // Without it, a peer that cannot be reached passes for a stranger.
		}
	}
	for key, s := range n.sockets {
		if s != nil && sockets[key] == nil {
			s.conn.Close()
		}
	}
	for key, fd := range n.subscriptions {
		if _, kept := subscriptions[key]; !kept {
			unix.Close(fd)
		}
	}
	n.sockets, n.subscriptions = sockets, subscriptions

	n.mu.Lock()
	defer n.mu.Unlock()
	n.watched, n.ownMACs = map[netip.Addr]bool{}, ownMACs
	for _, addr := range slices.AppendSeq(slices.Clone(peers), maps.Keys(on)) {
		n.watched[addr] = true
	}
	return failed
}

func (n *lan) answerFor(held map[netip.Addr]*link, hiddenFrom map[netip.Addr][]string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.answering, n.hiddenFrom = map[netip.Addr]*socket{}, hiddenFrom
	for addr, l := range held {
		n.answering[addr] = n.sockets[l.key(addr)]
	}
}

func (n *lan) news() news {
	n.mu.Lock()
	defer n.mu.Unlock()
	latest := n.latest
	n.latest = newNews()
	return latest
}

// connect probes an endpoint. The result comes as news.
func (n *lan) connect(to netip.AddrPort) {
	go func() {
		conn, err := net.DialTimeout("tcp", to.String(), connectWait)
		if err == nil {
			conn.Close()
		}
		n.mu.Lock()
		defer n.mu.Unlock()
		n.latest.connected[to] = err
	}()
}

// ask asks who has an address. The question changes no client's cache.
func (n *lan) ask(q query) {
	if q.witness {
		n.mu.Lock()
		n.witnesses[q.link.Index] = q.addr
		n.mu.Unlock()
	}
	from := q.link.source(q.addr)
	switch {
	case q.addr.Is4() && (q.probe || !from.IsValid()):
		from = netip.IPv4Unspecified()
	case q.probe:
		from = netip.IPv6Unspecified()
	}
	to, _ := net.ParseMAC(q.to) // nil for everyone
	if s := n.sockets[q.link.key(q.addr)]; s != nil && from.IsValid() {
		s.send(question(s.mac, to, from, q.addr))
	}
}

// announce tells everyone that an address is here. repeat counts from zero.
func (n *lan) announce(l *link, addr netip.Addr, repeat int) {
	if repeat == 0 && addr.Is4() {
		// Traffic may leave by the link that it came in on. Redirects for
		// it would use up the rate limit that refusals need.
		for _, name := range []string{"all", l.Name} {
			_ = os.WriteFile("/proc/sys/net/ipv4/conf/"+name+"/send_redirects", []byte("0"), 0)
		}
	}
	s := n.sockets[l.key(addr)]
	s.send(gratuitous(s.mac, addr, repeat%2 == 1))
}
