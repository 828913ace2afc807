package front

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"stillproxy/internal/control"
	"stillproxy/internal/inspect/doctor"
	"stillproxy/internal/inspect/explain"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// inspected runs a command with --json, whatever its exit status.
func inspected[T any](t testing.TB, h *lab.Host, args ...string) (report T) {
	t.Helper()
	result := h.Stillproxy(append(args, "--json")...)
	if err := json.Unmarshal([]byte(result.Stdout), &report); err != nil {
		t.Fatal(err, result.Err)
	}
	return report
}

// expectBypass requires doctor's only finding to be about lost replies, and to have the words. With no words it requires none.
func expectBypass(t testing.TB, h *lab.Host, words ...string) {
	t.Helper()
	findings := inspected[doctor.Report](t, h, "doctor").Findings
	if len(findings) != min(1, len(words)) {
		t.Fatalf("%s: doctor finds %+v, want %q", h.Name, findings, words)
	}
	for _, word := range words {
		if f := findings[0]; f.Code != "replies-bypass-node" || !strings.Contains(f.Cause+": "+f.Fix, word) {
			t.Errorf("%s: doctor finds %+v, want %q", h.Name, f, word)
		}
	}
}

// awaitBypass sends clients to the first service address until status has a problem with the words.
func (s *site) awaitBypass(words string) {
	s.t.Helper()
	labtest.Eventually(s.t, func() error {
		s.Outside.Sample(web(vips[0]).FromClient(7).Within(1500*time.Millisecond), 8)
		r := inspected[control.Report](s.t, s.NodeA, "status")
		if len(r.Problems) != 1 || r.Problems[0].Code != "replies-bypass-node" || !strings.Contains(r.Problems[0].Message, words) {
			return fmt.Errorf("the problems are %+v, want %q", r.Problems, words)
		}
		if r.State != control.Degraded || r.Services[0].FailingCount > 0 || !slices.Contains(r.Announced, vips[0]) {
			s.t.Errorf("the node should be degraded, and keep its endpoints and its address: %+v", r)
		}
		return nil
	})
}

func TestRepliesThatGoPastTheNodeAreNamed(t *testing.T) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		service := webService + "source_address = \"client\"\n"
		if backend == lab.NFT {
			service += "health_check = { type = \"tcp\", port = 8080 }\n"
		}
		s := newSite(t, backend, announceAll, service)
		s.start(append(vips, gateways...)...)

		s.routeServersVia("1")
		expectBypass(t, s.NodeA, "replies from 10.70.0.50, 10.70.0.51, fd00:70::50 and 1 more to clients", "make 10.70.0.100, fd00:70::100 the")
		probe := explained(t, s.NodeA, "10.62.66.100:80", "--probe").Probe
		if probe.Fault != explain.FaultPath || !strings.Contains(probe.Finding, "do not come back through this node") {
			t.Errorf("explain --probe finds %+v", probe)
		}
		s.awaitBypass("from 10.70.0.50, 10.70.0.51 to clients")

		// The daemon sees each repair with no client's help.
		labtest.Shell(t, s.S1, "ip route replace default via 10.70.0.100")
		labtest.Eventually(t, func() error {
			if text := s.NodeA.Stillproxy("status", "web").Stdout; !strings.Contains(text, "from 10.70.0.51 to clients") {
				return fmt.Errorf("status shows:\n%s", text)
			}
			return nil
		})
		expectBypass(t, s.NodeA, "from 10.70.0.51 to clients", "make 10.70.0.100 the")
		s.routeServersVia("100")
		_, err := s.NodeA.Daemon().WaitState("ok")
		labtest.Check(t, err)
		expectBypass(t, s.NodeA)
		expectBypass(t, s.NodeB)
		if log := s.NodeB.Daemon().Log(); strings.Contains(log, "to=node-b") {
			t.Errorf("an address moved:\n%s", log)
		}
	})
}

func TestASourceAddressThatLeadsNowhereIsNamed(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Native, announceVIPs, webService+`source_address = ["10.70.0.113", "10.99.0.1"]`)
	s.routeServersVia("1")
	s.start(vips[0], vips[1], netip.MustParseAddr("10.70.0.113"))
	expectBypass(t, s.NodeA, "to 10.99.0.1 do not", "route it to this node")
	s.awaitBypass("to 10.99.0.1 do not")
	s.routeServersVia("223")
	_, err := s.NodeA.Daemon().WaitState("ok")
	labtest.Check(t, err)

	// It is no help that an address is the node's own, if it is on another link.
	s.routeServersVia("1")
	s.write(webService + `source_address = ["10.62.66.223"]`)
	s.awaitBypass("to 10.62.66.223 do not")
}

func TestAServerThatShutsOneClientOutIsNoProblem(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.NFT, announceAll, webService+`source_address = "client"`)
	s.start(append(vips, gateways...)...)
	for _, h := range []*lab.Host{s.S1, s.S2} {
		labtest.Shell(t, h, "iptables -A INPUT -s 198.18.0.8 -j DROP")
	}
	labtest.Await(t, s.Outside, web(vips[0]).FromClient(1), "s1 s2")
	// Long enough for the last answer to grow old, and for two rounds of probes after that.
	for range 8 {
		labtest.Expect(t, s.Outside, web(vips[0]).FromClient(7), "timeout")
	}
	if log := s.NodeA.Daemon().Log(); strings.Contains(log, "do not come back") {
		t.Errorf("the gateway is blamed:\n%s", log)
	}
}

// seenSources gives the shares of an explained flow by the source that the endpoint sees.
func seenSources(f *explain.Flow) string {
	shares := map[string]float64{}
	for _, p := range f.Paths {
		shares[fmt.Sprint(p.Outcome, " ", p.Source)] += p.Share
	}
	var words []string
	for source, share := range shares {
		words = append(words, fmt.Sprintf("%s %.2f", source, share))
	}
	slices.Sort(words)
	return strings.Join(words, ", ")
}

func explained(t testing.TB, h *lab.Host, args ...string) *explain.Flow {
	t.Helper()
	return inspected[struct{ Flows []*explain.Flow }](t, h, append([]string{"explain"}, args...)...).Flows[0]
}

func TestCommandsKnowBalanceAndSourceAddress(t *testing.T) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		s := newSite(t, backend, announceAll, webService+`source_address = "client"
balance = "source"

[services.pool]
external_ips = ["10.62.66.100", "fd00:62::100"]
ports = [{ port = 81, target_port = 8080, node_port = 30081 }]
endpoints = [{ address = "10.70.0.50", weight = 2 }, { address = "10.70.0.51", weight = 3 }, "fd00:70::50"]
source_address = ["10.70.0.113", "10.70.0.114", "10.70.0.115", "fd00:70::113"]
balance = "round_robin"

[services.fixed]
external_ips = ["10.62.66.100", "fd00:62::100"]
ports = [{ port = 82, target_port = 8080 }]
endpoints = ["10.70.0.50", "10.70.0.51", "fd00:70::50"]
source_address = ["10.70.0.116", "10.70.0.117", "10.70.0.118", "fd00:70::116", "fd00:70::117"]
balance = "source"
`)
		s.start(append(vips, gateways...)...)
		servers := map[string]string{"50": "s1", "51": "s2"}
		for _, vip := range vips {
			for n := range 4 {
				flow := web(vip).FromClient(n * 77)
				answer, client := s.Outside.Ask(flow), flow.Source.Addr()
				f := explained(t, s.NodeB, flow.To.String(), "--from", client.String())
				endpoint := f.Paths[0].Endpoint.Addr().String()
				if len(f.Paths) != 1 || servers[endpoint[len(endpoint)-2:]] != answer.Backend || !f.Paths[0].Hashed {
					t.Errorf("%s met %s, and explain says %+v", client, answer, f.Paths)
				}
				if seenSources(f) != fmt.Sprintf("delivered %s 1.00", client) || !strings.Contains(f.Paths[0].Why, `"client"`) {
					t.Errorf("%s is seen as itself, and explain says %+v", client, f.Paths)
				}
				if len(f.Warnings)+len(f.Unjudged) > 0 {
					t.Errorf("explain doubts: %q %q", f.Warnings, f.Unjudged)
				}
				flow.To = netip.AddrPortFrom(vip, 82)
				answer, f = s.Outside.Ask(flow), explained(t, s.NodeA, flow.To.String(), "--from", client.String())
				if seenSources(f) != fmt.Sprintf("delivered %s 1.00", answer.Seen) {
					t.Errorf("%s was seen as %s, and explain says %+v", client, answer.Seen, f.Paths)
				}
			}
		}
		for _, c := range []struct{ to, from, want, why string }{
			{"10.62.66.100:80", "10.70.0.1", "delivered 10.70.0.223 1.00", "does not apply"},
			{"10.62.66.100:81", "198.18.0.1", "delivered 10.70.0.113 0.33, delivered 10.70.0.114 0.33, delivered 10.70.0.115 0.33", "lists"},
			{"[fd00:62::100]:81", "2001:db8::7", "delivered fd00:70::113 1.00", "lists"},
		} {
			f := explained(t, s.NodeA, c.to, "--from", c.from)
			if seenSources(f) != c.want || !strings.Contains(f.Paths[0].Why, c.why) || len(f.Warnings)+len(f.Unjudged) > 0 {
				t.Errorf("%s from %s: got %s, want %s; %+v", c.to, c.from, seenSources(f), c.want, f)
			}
			if share := f.Paths[0].Share; c.from == "198.18.0.1" && math.Abs(share-0.4/3) > 0.001 {
				t.Errorf("weight 2 of 5 and one address of 3 give the share %v", share)
			}
		}
		for _, h := range s.nodes {
			expectBypass(t, h)
			labtest.Stillproxy(t, h, "diff")
			labtest.Stillproxy(t, h, "explain", "web:80", "--probe")
		}
		status := strings.Join(strings.Fields(labtest.Stillproxy(t, s.NodeA, "status", "web")), " ")
		if !strings.Contains(status, "balance source source address client") {
			t.Errorf("status shows: %s", status)
		}
	})
}

func TestCommandsKnowARoutedNode(t *testing.T) {
	t.Parallel()
	const routed = "[announce]\naddresses = [\"198.51.100.0/24\"]\nroute_table = 115\n"
	service := strings.Replace(webService, `"10.62.66.100", "fd00:62::100"`, `"198.51.100.10"`, 1)
	s := newSite(t, lab.Legacy, routed, service+"source_address = \"client\"\nbalance = \"source\"\n")
	labtest.Shell(t, s.Outside, "ip route add 198.51.100.10 via 10.62.66.223")
	s.routeServersVia("223")
	labtest.Start(t, s.NodeA)
	flow := lab.TCP("198.51.100.10:80").FromClient(1)
	labtest.Eventually(t, func() error {
		if !strings.Contains(s.NodeA.Stillproxy("status").Stdout, "by a route") {
			return errors.New("there is no route yet")
		}
		return s.Outside.Ask(flow.Within(time.Second)).Err
	})
	expectBypass(t, s.NodeA)
	labtest.Stillproxy(t, s.NodeA, "diff")
	labtest.Stillproxy(t, s.NodeA, "explain", "web:80", "--probe")

	s.routeServersVia("1")
	expectBypass(t, s.NodeA, "make 10.70.0.223 the servers' default gateway")
	labtest.Eventually(t, func() error {
		var client sync.WaitGroup
		defer client.Wait()
		client.Go(func() { s.Outside.Ask(flow.Within(2500 * time.Millisecond)) })
		text := s.NodeA.Stillproxy("trace", "198.51.100.10:80", "--for", "2s").Stdout
		if !strings.Contains(strings.Join(strings.Fields(text), " "), "must send its reply to 198.18.0.2 by way of this host") {
			return fmt.Errorf("trace shows:\n%s", text)
		}
		return nil
	})
}
