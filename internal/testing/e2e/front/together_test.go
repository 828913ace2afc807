package front

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// The clients' side must stay closed while a service has its address there, and the servers' side open.
func TestTheServersGatewayRoutesTheirOwnTraffic(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		s := newSite(t, backend, announceAll+`interface = "eth0"`, webService)
		labtest.Check(t, s.Outside.Echo.Serve(8080), s.NodeA.SetSysctls("net.ipv4.ip_forward=0", "net.ipv6.conf.all.forwarding=0"))
		labtest.Shell(t, s.Outside, "ip route add 10.70.0.0/24 via 10.62.66.100; ip route add fd00:70::/64 via fd00:62::100")
		labtest.Start(t, s.NodeA)
		s.awaitHolder(s.NodeA, slices.Concat(vips, gateways)...)

		for _, to := range []string{"10.62.66.1:8080", "[fd00:62::1]:8080"} {
			labtest.Await(t, s.S1, lab.TCP(to), "outside:8080/kept")
			labtest.Expect(t, s.S1, lab.UDP(to), "outside:8080/kept")
		}
		for _, to := range []string{"10.70.0.50:8080", "[fd00:70::50]:8080"} {
			if answer := s.Outside.Ask(lab.TCP(to).Within(300 * time.Millisecond)); answer.Err == nil {
				t.Errorf("a client reached %s past the services", to)
			}
		}
		for _, gateway := range gateways {
			labtest.Shell(t, s.S1, "ping -c 1 -w 30 "+gateway.String())
		}
		if entry := labtest.Shell(t, s.S1, "ip neighbour show fd00:70::100"); !strings.Contains(entry, "router") {
			t.Errorf("the server does not know its gateway as a router: %s", entry)
		}
		labtest.Stillproxy(t, s.NodeA, "diff")
		if report := s.NodeA.Stillproxy("doctor").Stdout; !strings.Contains(report, "and what comes from the servers on eth1") {
			t.Errorf("doctor says:\n%s", report)
		}

		// Servers that are all out of the service still need their gateway.
		s.write(strings.Split(webService, "endpoints")[0] + "endpoints = []\n")
		labtest.Await(t, s.Outside, web(vips[0]), "refused")
		labtest.Expect(t, s.S1, lab.TCP("10.62.66.1:8080"), "outside:8080/kept")
	})
}

func TestAGroupMovesAsOne(t *testing.T) {
	const (
		settings = announceVIPs + `together = [["10.62.66.100", "10.70.0.100", "fd00:70::100"]]` + "\n"
		service  = webService + `source_address = ["10.70.0.112", "fd00:70::112"]`
	)
	all := slices.Concat(vips, gateways, []netip.Addr{netip.MustParseAddr("10.70.0.112"), netip.MustParseAddr("fd00:70::112")})
	for name, event := range map[string]func(*site){
		"power cut":             func(s *site) { s.kill(s.NodeA) },
		"servers' link down":    func(s *site) { s.port(s.Rack, s.NodeA, "down") },
		"clients' link down":    func(s *site) { s.port(s.Outside, s.NodeA, "down") },
		"servers' link is deaf": func(s *site) { s.port(s.Rack, s.NodeA, "nomaster") },
		"clients' link is deaf": func(s *site) { s.port(s.Outside, s.NodeA, "nomaster") },
		"restart, maintenance": func(s *site) {
			labtest.Check(s.t, s.NodeA.Daemon().Stop())
			labtest.Start(s.t, s.NodeA)
			s.awaitHolder(s.NodeA, all...)
			labtest.Check(s.t, s.NodeA.WriteSettings(`maintenance = ["10.62.66.223"]`+"\n"+settings))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t, lab.NFT, settings, service)
			s.start(all...)
			labtest.Await(t, s.Outside, web(vips[0]), "s1:8080/rewritten s2:8080/rewritten")
			event(s)
			s.awaitHolder(s.NodeB, all...)
			for _, vip := range vips {
				labtest.Await(t, s.Outside, web(vip), "s1:8080/rewritten s2:8080/rewritten")
			}
			status := s.NodeB.Stillproxy("status").Stdout
			for _, addr := range all {
				if !strings.Contains(status, addr.String()) {
					t.Errorf("status does not list %s:\n%s", addr, status)
				}
			}
		})
	}
}
