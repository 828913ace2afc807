package dns

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"

	"stillproxy/internal/testing/lab/labtest"
)

// awaitWarning waits for one warning that holds a text, or for none if that is empty.
func awaitWarning(t *testing.T, s *Server, want string) {
	t.Helper()
	labtest.Eventually(t, func() error {
		if got := s.upstreamConditions(); len(got) != min(len(want), 1) || !strings.Contains(fmt.Sprint(got), want) {
			return fmt.Errorf("warnings %q, want %q", got, want)
		}
		return nil
	})
}

func TestDeadUpstreamIsAWarningUntilItRecovers(t *testing.T) {
	for want, broken := range map[fault]func(_, _ *dns.Msg) bool{silent: silence, erring: status(dns.RcodeRefused)} {
		for effect, others := range map[string][]*upstream{"names outside": nil, "the others": {newUpstream(t, records(1))}} {
			t.Run(string(want)+"/"+effect, func(t *testing.T) {
				t.Parallel()
				var recovered atomic.Bool
				u := newUpstream(t, func(query, reply *dns.Msg) bool { return recovered.Load() || broken(query, reply) })
				s := forwardTo(t, brief, 10*brief, append([]*upstream{u}, others...)...)
				send(t, "udp", loopback(s.Port()), queryFor("example.org."))
				awaitWarning(t, s, fmt.Sprintf("%s, %s; %s", u.address, want, effect))
				recovered.Store(true)
				awaitWarning(t, s, "") // though no client asks
			})
		}
	}
}

func TestWarningGoesWithItsServer(t *testing.T) {
	s := forwardTo(t, brief, 2*brief)
	expect(t, s, "example.org.", "SERVFAIL")
	awaitWarning(t, s, "no DNS server to ask")
	for _, want := range []string{"does not answer", ""} {
		view := s.zone.Load().View
		view.Settings.Upstreams = []netip.AddrPort{newUpstream(t, func(_, _ *dns.Msg) bool { return want == "" }).address}
		s.Update(view)
		if got := s.upstreamConditions(); got != nil {
			t.Errorf("with a new server: %q", got)
		}
		send(t, "udp", loopback(s.Port()), queryFor("example.org."))
		awaitWarning(t, s, want)
	}
}

func TestOneBrokenZoneIsNoDeadUpstream(t *testing.T) {
	privateOnly := func(otherwise func(_, _ *dns.Msg) bool) func(_, _ *dns.Msg) bool {
		return func(query, reply *dns.Msg) bool {
			return query.Question[0].Name == "example.org." || otherwise(query, reply)
		}
	}
	for name, answer := range map[string]func(_, _ *dns.Msg) bool{
		"silent":                   butForZone(silence),
		"failing":                  butForZone(status(dns.RcodeServerFailure)),
		"the root is silent, too":  privateOnly(silence),
		"the root is refused, too": privateOnly(status(dns.RcodeRefused)),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			u := newUpstream(t, answer)
			s := forwardTo(t, brief, 2*time.Second, u)
			send(t, "udp", loopback(s.Port()), queryFor("example.org."))
			expectOn(t, connectFrom(t, 1, "udp", s), "a.broken.", map[bool]string{false: "SERVFAIL", true: "REFUSED"}[strings.Contains(name, "refused")])
			labtest.Eventually(t, func() error {
				if got := s.upstreamConditions(); got != nil {
					t.Fatalf("warnings %q", got)
				}
				s.upstreams.mu.Lock()
				defer s.upstreams.mu.Unlock()
				if s.upstreams.records[u.address].watched {
					return errors.New("the server is still being checked")
				}
				return nil
			})
		})
	}
}
