package dns

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"stillproxy/internal/testing/lab/labtest"
)

// connectFrom is connect for the client 127.0.1.n.
func connectFrom(t *testing.T, n int, network string, s *Server) *dns.Conn {
	t.Helper()
	from := netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 1, byte(n)}), 0)
	dialer := net.Dialer{LocalAddr: net.UDPAddrFromAddrPort(from)}
	if network == "tcp" {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(from)
	}
	conn, err := dialer.Dial(network, loopback(s.Port()).String())
	labtest.Check(t, err)
	t.Cleanup(func() { conn.Close() })
	labtest.Check(t, conn.SetDeadline(time.Now().Add(ample)))
	return &dns.Conn{Conn: conn}
}

func expectOn(t *testing.T, conn *dns.Conn, name, want string) {
	t.Helper()
	labtest.Check(t, conn.WriteMsg(queryFor(name)))
	if got := summary(receive(t, conn)); got != want {
		t.Errorf("%s: %s, want %s", name, got, want)
	}
}

// butForZone answers as records(1), except that it does otherwise for names under "broken.".
func butForZone(otherwise func(_, _ *dns.Msg) bool) func(_, _ *dns.Msg) bool {
	return func(query, reply *dns.Msg) bool {
		if strings.HasSuffix(query.Question[0].Name, ".broken.") {
			return otherwise(query, reply)
		}
		return records(1)(query, reply)
	}
}

func TestWaitingQueriesStarveNobody(t *testing.T) {
	for name, c := range map[string]struct {
		clients, names, victim int
		grace                  time.Duration
	}{
		"one name":         {1, 1, 200, time.Hour},
		"many names":       {1, 1000, 200, time.Hour},
		"many clients":     {100, 1000, 200, time.Hour},
		"the same address": {1, 1000, 0, 0},
	} {
		t.Run(name, func(t *testing.T) {
			s := forwardTo(t, time.Hour, time.Hour, newUpstream(t, butForZone(silence)))
			s.upstreams.waiting.grace = c.grace
			s.Update(s.zone.Load().View) // orders that write before the next query
			for n := range c.clients {
				conn := connectFrom(t, n, "tcp", s)
				for i := n; i < 1000; i += c.clients {
					labtest.Check(t, conn.WriteMsg(queryFor(fmt.Sprintf("n%d.broken.", i%c.names))))
				}
				labtest.Check(t, conn.WriteMsg(queryFor(web)))
				for summary(receive(t, conn)) == "SERVFAIL" {
					continue // until all have been read
				}
			}
			labtest.Eventually(t, func() error {
				s.upstreams.flightsMu.Lock()
				defer s.upstreams.flightsMu.Unlock()
				if n := len(s.upstreams.flights); n != min(c.names, maxForwarded) {
					return fmt.Errorf("%d queries to upstream are under way", n)
				}
				return nil
			})
			labtest.Eventually(t, func() error { // upstream's socket may have overflowed
				conn := connectFrom(t, c.victim, "udp", s)
				labtest.Check(t, conn.SetDeadline(time.Now().Add(time.Second)), conn.WriteMsg(queryFor(fmt.Sprintf("n%d.example.", dns.Id()))))
				reply, err := conn.ReadMsg()
				if err == nil && summary(reply) != "192.0.2.1" {
					t.Errorf("got %s", summary(reply))
				}
				return err
			})
		})
	}
}

func TestSharedQueryOutlivesTheClientThatBeganIt(t *testing.T) {
	arrived, proceed := make(chan struct{}, 2), make(chan struct{})
	s := forwardTo(t, time.Hour, time.Hour, newUpstream(t, func(query, reply *dns.Msg) bool {
		if query.Question[0].Name != "example.org." {
			return false
		}
		arrived <- struct{}{}
		<-proceed
		return records(1)(query, reply)
	}))
	s.upstreams.waiting.size, s.upstreams.waiting.grace = 3, 0
	s.Update(s.zone.Load().View) // orders those writes before the next query
	greedy, modest := connectFrom(t, 1, "udp", s), connectFrom(t, 2, "udp", s)
	labtest.Check(t, greedy.WriteMsg(queryFor("example.org.")))
	<-arrived
	labtest.Check(t, modest.WriteMsg(queryFor("example.org.")))
	labtest.Eventually(t, func() error {
		s.upstreams.flightsMu.Lock()
		defer s.upstreams.flightsMu.Unlock()
		for _, f := range s.upstreams.flights {
			if f.waiters == 2 {
				return nil
			}
		}
		return errors.New("the second client has not joined")
	})
	labtest.Check(t, greedy.WriteMsg(queryFor("a.broken.")))
	expectOn(t, greedy, "b.broken.", "SERVFAIL") // for its first query
	close(proceed)
	if got := summary(receive(t, modest)); got != "192.0.2.1" {
		t.Errorf("got %s", got)
	}
}

func TestIdleConnectionsShutNobodyOut(t *testing.T) {
	for _, clients := range []int{1, 4, 100} {
		t.Run(fmt.Sprint(clients, " clients"), func(t *testing.T) {
			s := start(t, viewOf(t, sample))
			early := connectFrom(t, 200, "tcp", s)
			var idle []*dns.Conn
			for i := range maxConnections + clients {
				idle = append(idle, connectFrom(t, i%clients, "tcp", s))
			}
			expectOn(t, connectFrom(t, 201, "tcp", s), web, "172.21.0.1")
			expectOn(t, connectFrom(t, 0, "tcp", s), web, "172.21.0.1")
			expectOn(t, early, web, "172.21.0.1")
			// These queries keep it from timing out, so only the loss of its place can close it.
			labtest.Eventually(t, func() error {
				_ = idle[0].WriteMsg(queryFor(web))
				if _, err := idle[0].ReadMsg(); err == nil || os.IsTimeout(err) {
					return errors.New("the oldest idle connection is still open")
				}
				return nil
			})
		})
	}
}

func TestClientThatReadsNothingIsCutOff(t *testing.T) {
	s := forwardTo(t, ample, ample, newUpstream(t, records(250)))
	deaf := connectFrom(t, 1, "tcp", s)
	var err error
	for i := 0; err == nil && i < 1e7; i++ {
		err = deaf.WriteMsg(queryFor("example.org."))
	}
	if err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the connection is still open: %v", err)
	}
	if reply := send(t, "tcp", loopback(s.Port()), queryFor("example.net.")); len(reply.Answer) != 250 {
		t.Errorf("another client got %s", summary(reply))
	}
}

func TestCostlyQueriesMoveToTCP(t *testing.T) {
	s := start(t, viewOf(t, headless(5000)+"\n"+sample))
	greedy, modest := connectFrom(t, 1, "udp", s), connectFrom(t, 2, "udp", s)
	labtest.Eventually(t, func() error {
		const burst = 128
		for range burst {
			labtest.Check(t, greedy.WriteMsg(queryFor(many)))
		}
		expectOn(t, modest, web, "172.21.0.1")
		for range burst {
			if reply := receive(t, greedy); reply.Truncated && len(reply.Answer) == 0 {
				return nil
			}
		}
		return errors.New("every answer was worked out")
	})
}
