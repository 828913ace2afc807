package samples

import (
	"context"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stillproxy/internal/conditions"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/plan"
	"stillproxy/internal/source"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/internal/traffic"
	"stillproxy/services"
)

func TestMain(m *testing.M) { labtest.Main(m) }

// Each port of "web" meets another fate.
const web = `
[services.web]
cluster_ip = ["172.21.1.1", "fd00:21::1"]
ports = [
  { name = "good", port = 80, target_port = 8080 },
  { name = "closed", port = 81, target_port = 7081 },
  { name = "silent", port = 82, target_port = 7082 },
  { name = "rejected", port = 83, target_port = 7083 },
  { name = "dropped", port = 84, target_port = 7084 },
  { name = "untracked", port = 85, target_port = 7085 },
  { name = "reset-here", port = 86, target_port = 7086 },
  { name = "also-closed", port = 87, target_port = 7087 },
]
endpoints = ["172.20.10.130", "fd00:20:128::130"]

[services.two]
cluster_ip = "172.21.1.2"
ports = [{ port = 84, target_port = 7084 }]
endpoints = ["172.20.10.130", "172.20.10.131"]

[services.empty]
cluster_ip = "172.21.1.3"
ports = [{ port = 80 }]

[services.private]
cluster_ip = "172.21.1.4"
ports = [{ port = 80, target_port = 8080 }]
endpoints = ["172.20.10.130"]
allow_from = ["192.0.2.0/24"]

[services.unrouted]
cluster_ip = "172.21.1.5"
ports = [{ port = 80 }]
endpoints = ["198.51.100.1"]
`

// scene is node-a with its rules, and a Watcher in place of the daemon.
type scene struct {
	*lab.Lab
	traffic.Watcher
	mu     sync.Mutex
	events []traffic.Event
}

func newScene(t *testing.T, backend lab.Backend) *scene {
	s := &scene{Lab: labtest.New(t, lab.Options{Backend: backend})}
	labtest.Check(t, s.NodeA.WriteSource("web.toml", web))
	labtest.Stillproxy(t, s.NodeA, "apply")
	in := dataplane.InputOf(source.Load(t.Context(), source.Options{ConfigPath: s.NodeA.Config()}))
	labtest.Check(t, s.NodeA.Do(func() error {
		host, err := dataplane.Survey(in)
		if err == nil {
			s.Follow([2]*plan.Plan{host.Plan(services.IPv4, in), host.Plan(services.IPv6, in)})
		}
		return err
	}))
	s.Subscribe(func(e traffic.Event) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.events = append(s.events, e)
	})
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	reports := make(chan []conditions.Condition, 100)
	running.Go(func() {
		_ = s.NodeA.Do(func() error {
			s.Run(ctx, func(list ...conditions.Condition) { reports <- list })
			return nil
		})
	})
	t.Cleanup(func() { cancel(); running.Wait() })
	if list := <-reports; len(list) > 0 {
		t.Fatal(list)
	}
	return s
}

// seen lists the distinct events of a client, leaving out its port.
func (s *scene) seen(client ...netip.Addr) []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	distinct := map[string]bool{}
	for _, e := range s.events {
		if len(client) == 0 || slices.Contains(client, e.Client.Addr()) {
			distinct[strings.ReplaceAll(fmt.Sprint(e.Kind, " ", e.Dialled, " ", e.Endpoint), "invalid AddrPort", "-")] = true
		}
	}
	// A client may ignore an ICMPv6 error that comes while it is still sending, and try again.
	delete(distinct, "unanswered [fd00:21::1]:83 [fd00:20:128::130]:7083")
	return slices.Sorted(maps.Keys(distinct))
}

// await dials until the events are just those wanted.
func (s *scene) await(t *testing.T, from *lab.Host, addresses []string, want ...string) {
	t.Helper()
	slices.Sort(want)
	labtest.Eventually(t, func() error {
		var dials sync.WaitGroup
		for _, address := range addresses {
			dials.Go(func() { from.Ask(lab.TCP(address).Within(1500 * time.Millisecond)) })
		}
		dials.Wait()
		if got := s.seen(); !slices.Equal(got, want) {
			return fmt.Errorf("got\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
		}
		return nil
	})
}

func TestEachFailureGivesItsEventAndNothingElseDoes(t *testing.T) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		s := newScene(t, backend)
		labtest.Shell(t, s.B1, `for t in iptables ip6tables; do
			$t -A INPUT -p tcp --dport 7082 -j DROP
			$t -A INPUT -p tcp --dport 7083 -j REJECT
		done`)
		labtest.Shell(t, s.NodeA, `ip route add blackhole 198.51.100.0/24
		for t in iptables ip6tables; do
			$t -I FORWARD -p tcp --dport 7084 -j DROP
			$t -I FORWARD -p tcp --dport 7086 -j REJECT --reject-with tcp-reset
			$t -t raw -A PREROUTING -p tcp --dport 85 -j CT --notrack
		done`)
		// No event is due for the first four: two refusals and a drop of our own, and what is no service.
		addresses := []string{"172.21.1.3:80", "172.21.9.9:80", "172.21.1.4:80", "172.20.10.130:7084", "172.21.1.5:80", "172.21.1.2:84"}
		want := []string{
			"dropped 172.21.1.5:80 198.51.100.1:80",
			"dropped 172.21.1.2:84 -",
		}
		for service, endpoint := range map[string]string{"172.21.1.1": "172.20.10.130", "[fd00:21::1]": "[fd00:20:128::130]"} {
			for port, kind := range map[int]string{81: "refused", 82: "unanswered", 83: "refused", 84: "dropped", 86: "dropped"} {
				addresses = append(addresses, fmt.Sprint(service, ":", port))
				want = append(want, fmt.Sprintf("%s %s:%d %s:70%[3]d", kind, service, port, endpoint))
			}
			addresses, want = append(addresses, service+":80", service+":85"), append(want, "untracked "+service+":85 -")
		}
		s.await(t, s.A1, addresses, want...)

		for endpoint, answers := range map[string]bool{"172.20.10.130:8080": true, "[fd00:20:128::130]:8080": true, "172.20.10.130:7081": false} {
			if at := s.LastAnswer(netip.MustParseAddrPort(endpoint)); at.IsZero() == answers {
				t.Errorf("%s last answered at %v", endpoint, at)
			}
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		for _, e := range s.events {
			if e.Endpoint.Addr() == s.B1.IP && e.Client.Addr() != s.A1.IP {
				t.Errorf("wrong client: %+v", e)
			}
		}
	})
}

func TestNoSourcePortLeftIsADrop(t *testing.T) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		s := newScene(t, backend)
		labtest.Shell(t, s.NodeA, `nft 'add table ip few; add chain ip few post { type nat hook postrouting priority 0; }
			add rule ip few post tcp dport 8080 masquerade to :2000'`)
		labtest.Hold(t, s.A1, lab.TCP("172.21.1.1:80"))
		s.await(t, s.A1, []string{"172.21.1.1:80"}, "dropped 172.21.1.1:80 172.20.10.130:8080")
	})
}

// segment sends a bare TCP header from a1 to the port of "web" that works.
func (s *scene) segment(t *testing.T, port uint16, sequence, flags byte) {
	from, to := s.A1.IP.As4(), [4]byte{172, 21, 1, 1}
	header := []byte{byte(port >> 8), byte(port), 0, 80, 0, 0, 0, sequence, 0, 0, 0, 0, 5 << 4, flags, 1, 0, 0, 0, 0, 0}
	sum := 0
	for word := range slices.Chunk(slices.Concat(from[:], to[:], []byte{0, unix.IPPROTO_TCP, 0, 20}, header), 2) {
		sum = (sum + int(word[0])<<8 + int(word[1])) % 0xffff
	}
	header[16], header[17] = ^byte(sum>>8), ^byte(sum)
	conn, err := s.A1.ListenPacket("ip4:tcp", "0.0.0.0")
	labtest.Check(t, err)
	defer conn.Close()
	_, err = conn.WriteTo(header, &net.IPAddr{IP: to[:]})
	labtest.Check(t, err)
}

func TestWhatAClientSendsIsNoRefusal(t *testing.T) {
	t.Parallel()
	const syn, rst, ack = 0x02, 0x04, 0x10
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		s := newScene(t, backend)
		// The client's own stack must not end these handshakes.
		labtest.Shell(t, s.A1, "iptables -A INPUT -p tcp --dport 2001:2010 -j DROP")
		for i, flags := range [][]byte{{syn}, {syn, rst}, {syn, rst | ack}, {syn, syn}, {syn, ack}, {ack}, {syn | ack}, {rst | ack}} {
			for sequence, f := range flags {
				s.segment(t, 2000+uint16(i), byte(sequence), f)
			}
		}
		// A real refusal shows that all before it has been judged.
		s.await(t, s.A1, []string{"172.21.1.1:81", "172.21.1.1:80"}, "refused 172.21.1.1:81 172.20.10.130:7081")
	})
}

func TestANoisyClientHidesNoOther(t *testing.T) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		s := newScene(t, backend)
		began := time.Now()
		noise := s.A1.StartTraffic(lab.TCP("172.21.1.1:81"), 500*time.Microsecond)
		labtest.Eventually(t, func() error {
			if len(noise.Tally().Failures) < 1000 {
				return fmt.Errorf("too little noise")
			}
			return nil
		})
		s.A2.Ask(lab.TCP("172.21.1.1:87"))
		labtest.Eventually(t, func() error {
			if got := s.seen(s.A2.IP); !slices.Equal(got, []string{"refused 172.21.1.1:87 172.20.10.130:7087"}) {
				return fmt.Errorf("the quiet client's events: %q", got)
			}
			return nil
		})
		noise.Stop()
		s.mu.Lock()
		defer s.mu.Unlock()
		if most := 10*time.Since(began).Seconds() + 12; float64(len(s.events)) > most {
			t.Errorf("%d events, where the limit allows %.0f", len(s.events), most)
		}
		if i := slices.IndexFunc(s.events, func(e traffic.Event) bool { return e.Kind != traffic.Refused }); i >= 0 {
			t.Errorf("a refusal was taken for %+v", s.events[i])
		}
	})
}
