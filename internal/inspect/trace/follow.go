package trace

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/netfilter"

	"golang.org/x/sys/unix"
)

// packet is one packet's way through the host.
type packet struct {
	first, now header
	at         checkpoint // the last that it passed
	out        uint32     // the link that it is routed to
	stoppedBy  *Rule
}

// through reports whether the packet left the host or reached its sockets.
func (p *packet) through() bool {
	return p.stoppedBy == nil && p.at.isExit() && (p.at.next != stageSent || p.out != loopback)
}

type connection struct {
	began             time.Time
	requests, replies []*packet
	icmp              netfilter.ICMP
	icmpFrom          netip.Addr
	awaited           bool // a request got through, and nothing has come back
}

// quote is what an ICMP error shows of the request that it is about.
type quote struct {
	sender netip.Addr
	mark   [4]byte
}

// follower joins events into packets, and packets into connections.
type follower struct {
	findRule    func(ruleID) *Rule
	connections []*connection
	lostEvents  bool
	awaited     int // connections

	headers  map[uint32]*header // by event ID, as are the next two
	starts   map[uint32]bool    // the packet has just passed the rate limit for new connections
	packets  map[uint32]*packet
	underWay map[tuple][]*packet // by their present addresses

	owners             map[*packet]*connection // of requests
	byRequest, byReply map[tuple]*connection
	byQuote            map[quote]*connection
}

func newFollower(findRule func(ruleID) *Rule) *follower {
	return &follower{
		findRule: findRule, headers: map[uint32]*header{}, starts: map[uint32]bool{}, packets: map[uint32]*packet{},
		underWay: map[tuple][]*packet{}, owners: map[*packet]*connection{},
		byRequest: map[tuple]*connection{}, byReply: map[tuple]*connection{}, byQuote: map[quote]*connection{},
	}
}

func (f *follower) take(e event) {
	if e.header != nil {
		f.headers[e.id] = e.header
	}
	h, ours := f.headers[e.id], e.rule.table == TableName
	switch {
	case h == nil:
		return
	case ours && e.policy:
		f.pass(e.id, h, checkpoints[e.rule.chain])
	case ours:
		if strings.HasPrefix(e.rule.chain, chainStart) && e.action == unix.NFT_GOTO {
			f.starts[e.id] = true
		}
		return
	case e.stops():
		// A bridge's or a link's own table may stop a packet after the last checkpoint.
		p := f.packets[e.id]
		if p == nil || p.now.from != h.from && p.now.to != h.to {
			p = f.resume(e.id, h)
		}
		if p != nil {
			p.stoppedBy = f.findRule(e.rule)
		}
	case !e.policy:
		return
	}
	delete(f.headers, e.id)
	delete(f.starts, e.id)
}

// pass moves a packet to a checkpoint.
func (f *follower) pass(id uint32, h *header, at checkpoint) {
	if h.icmp != "" {
		delete(f.packets, id)
		if c := f.byQuote[quote{h.to.Addr(), h.mark}]; c != nil && c.icmp == "" && at.isEntry() && h.icmp != netfilter.Redirect {
			f.await(c, false)
			c.icmp, c.icmpFrom = h.icmp, h.from.Addr()
		}
		return
	}
	var p *packet
	if !at.isEntry() || h.in == loopback {
		p = f.resume(id, h)
	}
	if p == nil && at.isEntry() {
		p = f.begin(id, h)
	}
	if p == nil {
		delete(f.packets, id)
		return // another program traces it, or it is a bridge's copy
	}
	f.underWay[p.now.tuple] = slices.DeleteFunc(f.underWay[p.now.tuple], func(other *packet) bool { return other == p })
	f.packets[id], p.now, p.at, p.stoppedBy = p, *h, at, nil
	if h.out != 0 {
		p.out = h.out
	}
	if !p.through() {
		f.underWay[h.tuple] = append(f.underWay[h.tuple], p)
	}
	if c := f.owners[p]; c != nil && at.isExit() {
		f.byReply[h.reversed()], f.byQuote[quote{h.from.Addr(), h.mark}] = c, c
		f.await(c, len(c.replies) == 0 && c.icmp == "")
	}
}

// resume finds the packet that an event continues: by its ID, or else by its
// addresses. Where the ID changes, no translation happens.
func (f *follower) resume(id uint32, h *header) *packet {
	if p := f.packets[id]; p != nil && !p.through() && p.now.mark == h.mark {
		return p
	}
	waiting := f.underWay[h.tuple]
	for _, p := range slices.Backward(waiting) {
		if p.now.mark == h.mark {
			return p
		}
	}
	if len(waiting) > 0 {
		return waiting[len(waiting)-1] // its fragments were joined
	}
	return nil
}

func (f *follower) begin(id uint32, h *header) *packet {
	p := &packet{first: *h}
	if c := f.byReply[h.tuple]; c != nil {
		f.await(c, false)
		c.replies = append(c.replies, p)
		return p
	}
	c := f.byRequest[h.tuple]
	if c == nil && !f.starts[id] {
		return nil
	} else if c == nil {
		c = &connection{began: time.Now()}
		f.connections, f.byRequest[h.tuple] = append(f.connections, c), c
	}
	c.requests, f.owners[p] = append(c.requests, p), c
	return p
}

func (f *follower) await(c *connection, awaited bool) {
	if awaited && !c.awaited {
		f.awaited++
	} else if c.awaited && !awaited {
		f.awaited--
	}
	c.awaited = awaited
}
