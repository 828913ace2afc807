package dns

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"

	"stillproxy/internal/testing/lab/labtest"
)

// upstream is a server on loopback.
type upstream struct {
	address netip.AddrPort
	asked   atomic.Int32 // checks aside
}

// newUpstream serves what answer makes of an empty reply; false is silence.
func newUpstream(t *testing.T, answer func(query, reply *dns.Msg) bool) *upstream {
	t.Helper()
	var ports Server
	labtest.Eventually(t, func() error { return ports.bind("127.0.0.1", 0) })
	t.Cleanup(ports.closeSockets)
	u := &upstream{address: loopback(ports.Port())}
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		if q := query.Question[0]; q.Qtype != dns.TypeHINFO && q.Name != "." {
			u.asked.Add(1)
		}
		if reply := new(dns.Msg).SetReply(query); answer(query, reply) {
			if w.LocalAddr().Network() == "udp" {
				reply.Truncate(dns.MinMsgSize)
			}
			_ = w.WriteMsg(reply)
		}
	})
	udp, tcp := ports.udp[0], ports.tcp
	go func() { _ = dns.ActivateAndServe(nil, udp, handler) }()
	go func() { _ = dns.ActivateAndServe(tcp, nil, handler) }()
	return u
}

func records(n int) func(_, _ *dns.Msg) bool {
	return func(query, reply *dns.Msg) bool {
		for i := range n {
			reply.Answer = append(reply.Answer, new(zone).address(query.Question[0].Name, netip.AddrFrom4([4]byte{192, 0, 2, byte(i + 1)})))
		}
		return true
	}
}

func status(rcode int) func(_, _ *dns.Msg) bool {
	return func(_, reply *dns.Msg) bool { reply.Rcode = rcode; return true }
}

func silence(_, _ *dns.Msg) bool { return false }

// forwardTo starts a server with these upstreams, and these limits in time.
func forwardTo(t *testing.T, patience, timeout time.Duration, upstreams ...*upstream) *Server {
	view := viewOf(t, sample)
	for _, u := range upstreams {
		view.Settings.Upstreams = append(view.Settings.Upstreams, u.address)
	}
	s := start(t, view)
	s.upstreams.patience, s.upstreams.timeout = patience, timeout
	s.upstreams.waiting.grace = patience
	s.Update(view) // orders those writes before the next query
	return s
}

const brief = 50 * time.Millisecond

func TestOtherNamesGoUpstream(t *testing.T) {
	u := newUpstream(t, records(1))
	s := forwardTo(t, ample, ample, u)
	expect(t, s, "example.org.", "192.0.2.1")
	expect(t, s, "outside.shop.svc.cluster.local.", "192.0.2.1, www.example.org.")
	expect(t, s, "nothing.cluster.local.", "NXDOMAIN")
	if asked := u.asked.Load(); asked != 4 {
		t.Errorf("upstream was asked %d times, want 4", asked)
	}
}

func TestLongUpstreamAnswerComesOverTCP(t *testing.T) {
	s := forwardTo(t, ample, ample, newUpstream(t, records(200)))
	if reply := send(t, "udp", loopback(s.Port()), queryFor("example.org.")); !reply.Truncated {
		t.Errorf("%d records are not marked as truncated", len(reply.Answer))
	}
	if reply := send(t, "tcp", loopback(s.Port()), queryFor("example.org.")); len(reply.Answer) != 200 {
		t.Errorf("%d records", len(reply.Answer))
	}
}

func TestFailOver(t *testing.T) {
	for name, c := range map[string]struct {
		first    func(_, _ *dns.Msg) bool
		patience time.Duration
		want     string
	}{
		"silent":   {silence, brief, "192.0.2.1"},
		"failing":  {status(dns.RcodeServerFailure), ample, "192.0.2.1"},
		"refusing": {status(dns.RcodeRefused), ample, "192.0.2.1"},
		"confused": {func(_, reply *dns.Msg) bool { reply.Question[0].Name = "other."; return true }, ample, "192.0.2.1"},
		"final":    {status(dns.RcodeNameError), ample, "NXDOMAIN"},
		"without EDNS": {func(query, reply *dns.Msg) bool {
			if query.IsEdns0() != nil {
				reply.Rcode = dns.RcodeFormatError
			}
			return true
		}, ample, "NODATA"},
	} {
		t.Run(name, func(t *testing.T) {
			expect(t, forwardTo(t, c.patience, ample, newUpstream(t, c.first), newUpstream(t, records(1))), "example.org.", c.want)
		})
	}
}

func TestSilentUpstreamIsAskedLast(t *testing.T) {
	dead, live := newUpstream(t, silence), newUpstream(t, records(1))
	s := forwardTo(t, brief, ample, dead, live)
	expect(t, s, "example.org.", "192.0.2.1")
	if order := s.upstreams.choose(s.zone.Load()); order[0] != live.address || order[1] != dead.address {
		t.Errorf("the order is %v, and %s is dead", order, dead.address)
	}
}

// The next server's answer may end the wait just after the first one's turn is over.
func TestUpstreamThatUsedUpItsTurnIsAskedLast(t *testing.T) {
	dead, live := newUpstream(t, silence), newUpstream(t, records(1))
	s := forwardTo(t, time.Minute, ample, dead, live)
	ended, end := context.WithCancel(t.Context())
	end()
	query := queryFor("example.org.")
	for _, c := range []struct {
		waited time.Duration
		first  *upstream
	}{{0, dead}, {time.Minute, live}} {
		s.upstreams.attempt(ended, dead.address, requestFor(query, query.Question[0]), time.Now().Add(-c.waited))
		if order := s.upstreams.choose(s.zone.Load()); order[0] != c.first.address {
			t.Errorf("after %s of silence from %s, the order is %v", c.waited, dead.address, order)
		}
	}
}

func TestDeadUpstreamTimesOut(t *testing.T) {
	s := forwardTo(t, brief, 2*brief, newUpstream(t, silence))
	expect(t, s, "example.org.", "SERVFAIL")
	expect(t, s, "outside.shop.svc.cluster.local.", "www.example.org.")
}

func TestClusterNamesOvertakeWaitingQueries(t *testing.T) {
	s := forwardTo(t, time.Hour, time.Hour, newUpstream(t, silence))
	conn := connect(t, "tcp", loopback(s.Port()))
	for i := range maxForwarded {
		labtest.Check(t, conn.WriteMsg(queryFor(fmt.Sprintf("n%d.example.org.", i%50))))
	}
	labtest.Check(t, conn.WriteMsg(queryFor(web)), conn.WriteMsg(queryFor("one-too-many.example.org.")))
	if first, second := receive(t, conn), receive(t, conn); summary(first) != "172.21.0.1" || !strings.HasPrefix(second.Question[0].Name, "one-too-many") {
		t.Errorf("got %v and %v", first, second)
	}
	expect(t, s, web, "172.21.0.1")
}

func TestResolvConfIsFollowedButNeverToItself(t *testing.T) {
	view := viewOf(t, sample)
	s := start(t, view)
	for text, want := range map[string]string{
		"# by DHCP\r\nsearch example.org\r\nnameserver 172.21.0.10\r\nnameserver 10.0.0.53\r\n": "[10.0.0.53:53]",
		"nameserver fd00::53\nnameserver 127.0.0.1":                                             "[[fd00::53]:53 127.0.0.1:53]",
	} {
		labtest.Check(t, os.WriteFile(s.upstreams.resolvConf, []byte(text), 0o600))
		s.upstreams.readAt = time.Time{}
		if got := fmt.Sprint(s.upstreams.choose(s.zone.Load())); got != want {
			t.Errorf("from %q: %s, want %s", text, got, want)
		}
	}
	view.Settings.Upstreams = []netip.AddrPort{loopback(s.Port())}
	if got := s.upstreams.choose(newZone(view, nil)); len(got) != 0 {
		t.Errorf("it would ask %v", got)
	}
}

func TestLoopThroughAnotherResolverEnds(t *testing.T) {
	var back atomic.Pointer[Server]
	relay := newUpstream(t, func(query, reply *dns.Msg) bool {
		answer, err := dns.Exchange(query, loopback(back.Load().Port()).String())
		if err == nil {
			*reply = *answer
		}
		return err == nil
	})
	s := forwardTo(t, brief, 4*brief, relay)
	back.Store(s)
	if got := summary(send(t, "udp", loopback(s.Port()), queryFor("example.org."))); got != "SERVFAIL" {
		t.Errorf("got %s", got)
	}
	labtest.Eventually(t, func() error {
		if left := s.upstreams.choose(s.zone.Load()); len(left) > 0 {
			return fmt.Errorf("%v is still asked", left)
		}
		return nil
	})
	expect(t, s, "example.net.", "SERVFAIL")
	if asked := relay.asked.Load(); asked > 5 {
		t.Errorf("one query went round %d times", asked)
	}
}
