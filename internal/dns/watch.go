package dns

import (
	"crypto/rand"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/miekg/dns"
)

// rootServers is a question that any resolver can answer from memory.
var rootServers = request{question: dns.Question{Name: ".", Qtype: dns.TypeNS, Qclass: dns.ClassINET}, recurse: true}

// note records how a server did with a request. late means that it had its whole turn.
func (f *forwarder) note(server netip.AddrPort, r request, reply *dns.Msg, late bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	t := f.track(server)
	switch {
	case isFinal(reply):
		t.failedAt, t.answeredAt, t.known = time.Time{}, time.Now(), r
		t.setFault(server, noFault)
		return
	case reply != nil:
		t.failedAt, t.suspected = time.Time{}, erring
	case late:
		t.failedAt, t.suspected = time.Now(), silent
	default:
		t.suspected = silent
	}
	if !t.watched {
		t.watched = true
		f.working.Go(func() { f.watch(server, t) })
	}
}

// watch checks a server until nothing speaks against it. A failed query proves
// little, as the fault may lie with the servers of that one name.
func (f *forwarder) watch(server netip.AddrPort, t *track) {
	for {
		f.mu.Lock()
		suspected, known, loops := t.suspected, t.known, t.loops()
		well := suspected == noFault && t.fault == noFault && !loops
		if well || f.ctx.Err() != nil || !slices.Contains(f.given(f.zone.Load()), server) {
			t.watched, t.fault = false, noFault
			f.mu.Unlock()
			return
		}
		f.mu.Unlock()

		if suspected == silent || loops {
			f.trace(server, t)
		}
		// A server for private names alone may know nothing of the root.
		began := time.Now()
		reply := f.askInTurn(f.ctx, []turn{{server, rootServers}, {server, known}})

		f.mu.Lock()
		switch {
		case t.answeredAt.After(began):
		case reply == nil:
			t.setFault(server, silent)
		case suspected == erring || t.fault == erring:
			t.setFault(server, erring)
		default:
			t.setFault(server, noFault)
		}
		t.suspected = noFault
		f.mu.Unlock()

		sleep(f.ctx, 2*f.patience)
	}
}

func (t *track) setFault(server netip.AddrPort, now fault) {
	if t.fault != noFault && now == noFault && !t.loops() {
		slog.Info("an upstream DNS server answers again", "server", server)
	}
	t.fault = now
}

// trace sends a server a name that cameBack will know, as it may be silent
// because it hands its queries back to us.
func (f *forwarder) trace(server netip.AddrPort, t *track) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if time.Since(t.tracedAt) < penalty/3 {
		return
	}
	// Not under .invalid or .test, which resolvers answer by themselves.
	t.tracedAt, t.tracer = time.Now(), rand.Text()+".stillproxy-loop-check."
	if conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(server)); err == nil {
		_ = (&dns.Conn{Conn: conn}).WriteMsg(new(dns.Msg).SetQuestion(t.tracer, dns.TypeHINFO))
		conn.Close()
	}
}

// cameBack reports whether a question is one that trace sent out, and if so
// sets aside the server that it was sent to.
func (u *upstreamList) cameBack(q dns.Question) bool {
	if q.Qtype != dns.TypeHINFO {
		return false
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, t := range u.records {
		if strings.EqualFold(q.Name, t.tracer) {
			t.loopedAt = time.Now()
			return true
		}
	}
	return false
}
