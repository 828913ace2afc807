package announce

import (
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// lan answers ARP and NDP for the addresses that the node holds, and notes who else does.
type lan struct {
	changed func()

	// These belong to the announcer's goroutine.
	sockets       map[socketKey]*socket
	subscriptions map[subscription]int

	mu        sync.Mutex
	answering map[netip.Addr]*socket
	ownMACs   []string
	// seen has an entry for each address of interest, and gets no others.
	seen map[netip.Addr]sighting
	// unanswered is zero once any other machine has been heard.
	unanswered time.Time
}

type subscription struct {
	index int
	addr  netip.Addr
}

// sighting is the last time that another machine used an address.
type sighting struct {
	mac string
	at  time.Time
}

func newLAN(changed func()) *lan { return &lan{changed: changed, sockets: map[socketKey]*socket{}} }

func (n *lan) heard(s *socket, m message) {
	mac, now := m.mac.String(), time.Now()
	n.mu.Lock()
	if !slices.Contains(n.ownMACs, mac) {
		n.unanswered = time.Time{}
		if last, ok := n.seen[m.sender]; ok {
			if n.seen[m.sender] = (sighting{mac, now}); now.Sub(last.at) > sightingLife {
				n.changed()
			}
		}
	}
	ours := n.answering[m.asks] == s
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
	seen := map[netip.Addr]sighting{}
	for _, addr := range slices.AppendSeq(slices.Clone(peers), maps.Keys(on)) {
		seen[addr] = n.seen[addr]
	}
	n.seen, n.ownMACs = seen, ownMACs
	return failed
}

func (n *lan) answerFor(held map[netip.Addr]*link) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.answering = map[netip.Addr]*socket{}
	for addr, l := range held {
		n.answering[addr] = n.sockets[l.key(addr)]
	}
}

func (n *lan) sightings() map[netip.Addr]sighting {
	n.mu.Lock()
	defer n.mu.Unlock()
	return maps.Clone(n.seen)
}

// ask asks who has an address. The answer comes to this node alone, and changes no client's cache.
func (n *lan) ask(l *link, addr netip.Addr) {
	from := l.source(addr)
	if addr.Is4() && !from.IsValid() {
		from = netip.IPv4Unspecified()
	}
	if s := n.sockets[l.key(addr)]; s != nil && from.IsValid() {
		s.send(question(s.mac, from, addr))
	}
}

func (n *lan) announce(l *link, addr netip.Addr) {
	s := n.sockets[l.key(addr)]
	s.send(gratuitous(s.mac, addr)...)
}

// silence returns how long ago the first question went out that nothing has followed.
func (n *lan) silence(asking bool, now time.Time) time.Duration {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.unanswered.IsZero() {
		return now.Sub(n.unanswered)
	}
	if asking {
		n.unanswered = now
	}
	return 0
}
