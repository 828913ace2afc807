package balancer

import (
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// gatewayLab is node-a as the servers' gateway, with a route to it for 192.0.2.0/24 and fd00:99::/64.
// Its firewall forwards nothing, and stillproxy is the one to turn forwarding on.
func gatewayLab(t *testing.T, backend lab.Backend, services string) *lab.Front {
	f := labtest.NewFront(t, backend)
	labtest.Shell(t, f.Outside, "ip route replace 192.0.2.0/24 via 10.62.66.223; ip route replace fd00:99::/64 via fd00:62::223")
	for _, h := range []*lab.Host{f.S1, f.Rack} {
		labtest.Shell(t, h, `for to in default 10.62.66.0/24; do ip route replace $to via 10.70.0.223; done
			for to in default fd00:62::/64; do ip -6 route replace $to via fd00:70::223; done`)
	}
	labtest.Shell(t, f.NodeA, `iptables -P FORWARD DROP; ip6tables -P FORWARD DROP
		for n in 201 202 210; do ip address add 10.70.0.$n/24 dev eth1; ip address add fd00:70::$n/64 dev eth1 nodad preferred_lft 0; done`)
	labtest.Check(t, f.NodeA.SetSysctls("net.ipv4.ip_forward=0", "net.ipv6.conf.all.forwarding=0"),
		f.NodeA.WriteSource("web.toml", services))
	labtest.Start(t, f.NodeA)
	return f
}

// oneServer is a service that leads to s1.
func oneServer(source string) string {
	return `[services.web]
external_ips = ["192.0.2.10", "192.0.2.11", "fd00:99::10"]
ports = [{ port = 80, target_port = 8080, node_port = 30080 }, { port = 53, target_port = 8080, protocol = "udp" }]
endpoints = ["10.70.0.50", "fd00:70::50"]
source_address = ` + source + "\n"
}

var sourceFamilies = []struct{ vip, other, nodePort, pool string }{
	{"192.0.2.10", "192.0.2.20", "10.62.66.223:30080", "10.70.0.201 10.70.0.202 10.70.0.210"},
	{"[fd00:99::10]", "[fd00:99::20]", "[fd00:62::223]:30080", "fd00:70::201 fd00:70::202 fd00:70::210"},
}

const sourcePool = `["10.70.0.201", "10.70.0.202", "10.70.0.210", "fd00:70::201", "fd00:70::202", "fd00:70::210"]`

// expectSeen checks the addresses that the server sees in 60 connections, in sorted order.
func expectSeen(t *testing.T, h *lab.Host, want string, flow func(n int) lab.Flow) {
	t.Helper()
	seen := map[string]bool{}
	for n := range 60 {
		answer := h.Ask(flow(n))
		labtest.Check(t, answer.Err)
		seen[answer.Seen.String()] = true
	}
	if got := strings.Join(slices.Sorted(maps.Keys(seen)), " "); got != want {
		t.Errorf("%s from %s: the server saw %s, not %s", flow(0), h.Name, got, want)
	}
}

func sameFlow(f lab.Flow) func(int) lab.Flow { return func(int) lab.Flow { return f } }

// otherService shares web's endpoint.
const otherService = `[services.other]
external_ips = ["192.0.2.20", "fd00:99::20"]
endpoints = ["10.70.0.50", "fd00:70::50"]
`

func TestServerSeesTheClient(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		// The other service's port has the number of web's node port.
		f := gatewayLab(t, backend, oneServer(`"client"`)+otherService+"ports = [{ port = 30080, target_port = 8080 }]")
		labtest.Shell(t, f.NodeA, "for p in iptables ip6tables; do $p -t nat -A POSTROUTING -o eth1 -j MASQUERADE; done")
		for _, at := range sourceFamilies {
			for _, flow := range []lab.Flow{lab.TCP(at.vip + ":80"), lab.UDP(at.vip + ":53"), lab.TCP(at.nodePort)} {
				labtest.Await(t, f.Outside, flow.FromClient(7), "s1:8080/kept")
				for _, neighbour := range []*lab.Host{f.Rack, f.S1, f.NodeA} {
					labtest.Expect(t, neighbour, flow, "s1:8080/rewritten")
				}
			}
			labtest.Expect(t, f.Outside, lab.TCP(at.other+":30080"), "s1:8080/rewritten")
		}
		labtest.Stillproxy(t, f.NodeA, "diff")
	})
}

func TestPodsAndTheSourceAddress(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		var text string
		for n, keys := range []string{
			`"client"` + "\nendpoints = [\"172.20.10.66\"]\ncluster_ip = \"172.21.1.1\"",
			`"client"` + "\nendpoints = [\"172.20.10.130\"]",
			`"client"` + "\nendpoints = [\"10.62.66.254\"]",
			`["10.62.66.223"]` + "\nendpoints = [\"172.20.10.66\"]\nexternal_traffic_policy = \"Local\"",
		} {
			text += fmt.Sprintf("[services.s%d]\nexternal_ips = [\"192.0.2.1%[1]d\"]\nports = [8080]\nsource_address = %s\n", n, keys)
		}
		labtest.Check(t, l.NodeA.WriteSource("web.toml", text))
		labtest.Start(t, l.NodeA)
		labtest.Expect(t, l.Outside, lab.TCP("192.0.2.10:8080"), "a1:8080/kept")
		labtest.Expect(t, l.A1, lab.TCP("192.0.2.10:8080"), "a1:8080/rewritten")
		labtest.Expect(t, l.A2, lab.TCP("192.0.2.10:8080"), "a1:8080/rewritten")
		labtest.Expect(t, l.A2, lab.TCP("172.21.1.1:8080"), "a1:8080/kept")
		labtest.Expect(t, l.A1, lab.TCP("192.0.2.12:8080"), "master:8080/rewritten")
		expectSeen(t, l.Outside, "10.62.66.223", sameFlow(lab.TCP("192.0.2.13:8080")))

		// Another program acts on the same mark bit.
		labtest.Shell(t, l.NodeA, "iptables -t mangle -A POSTROUTING -p udp -m mark --mark 0x4000/0x4000 -j DROP")
		labtest.Expect(t, l.A1, lab.TCP("192.0.2.11:8080"), "b1:8080/kept")
		if rule := labtest.Shell(t, l.NodeA, "iptables -t mangle -S POSTROUTING -v"); !strings.Contains(rule, "0x4000 -c 0 0 -j DROP") {
			t.Errorf("an overlay's packet carried the mark:\n%s", rule)
		}
	})
}

func TestServerSeesAnAddressOfTheList(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		// Nobody has 10.70.0.205. With a range of ports, as for FTP, a client keeps to one address.
		f := gatewayLab(t, backend, oneServer(`["10.70.0.205", `+sourcePool[1:])+
			otherService+"ports = [\"8080-8081\"]\nsource_address = "+sourcePool)
		for _, at := range sourceFamilies {
			web, ftp := lab.TCP(at.vip+":80"), lab.TCP(at.other+":8080")
			labtest.Await(t, f.Outside, web, "s1:8080/rewritten")
			expectSeen(t, f.Outside, at.pool, sameFlow(web))
			expectSeen(t, f.Outside, at.pool, sameFlow(lab.TCP(at.nodePort)))
			expectSeen(t, f.Outside, at.pool, func(n int) lab.Flow { return lab.UDP(at.vip + ":53").FromClient(n).FromPort(5060) })
			expectSeen(t, f.Outside, at.pool, ftp.FromClient)
			expectSeen(t, f.Outside, f.Outside.Ask(ftp).Seen.String(), sameFlow(ftp))
		}
		labtest.Stillproxy(t, f.NodeA, "diff")
		if status := labtest.Stillproxy(t, f.NodeA, "status"); !strings.Contains(status, "does not answer for the source address 10.70.0.205") {
			t.Errorf("status does not warn:\n%s", status)
		}
	})
}

func TestOneClientHasMoreConnectionsThanAnAddressHasPorts(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		f := gatewayLab(t, backend, oneServer(sourcePool))
		labtest.Await(t, f.Outside, lab.UDP("192.0.2.10:53"), "s1:8080/rewritten")
		labtest.Check(t, f.NodeA.SetSysctls("net.netfilter.nf_conntrack_udp_timeout=600"))
		f.S1.Echo.Stop()
		const ports = 33_000
		labtest.Check(t, f.Outside.Do(func() error {
			for port := 10_000; port < 10_000+ports; port++ {
				socket, err := net.ListenUDP("udp4", &net.UDPAddr{Port: port})
				if err != nil {
					continue
				}
				for _, vip := range []string{"192.0.2.10:53", "192.0.2.11:53"} {
					_, _ = socket.WriteToUDPAddrPort(nil, netip.MustParseAddrPort(vip))
				}
				_ = socket.Close()
			}
			return nil
		}))
		if n := strings.Count(labtest.Shell(t, f.NodeA, "conntrack -L -p udp --reply-src 10.70.0.50"), "\n"); n <= 65_536 {
			t.Errorf("%d of %d connections to one endpoint were made", n, 2*ports)
		}
	})
}

func TestOpenUDPConnectionFollowsTheKey(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		f := gatewayLab(t, backend, oneServer(`"node"`))
		udp := labtest.Hold(t, f.Outside, lab.UDP("192.0.2.10:53").Within(time.Second))
		tcp := labtest.Hold(t, f.Outside, lab.TCP("192.0.2.10:80"))
		for _, step := range [][2]string{
			{`"node"`, "10.70.0.223"}, {`"client"`, "10.62.66.1"}, {`["10.70.0.201"]`, "10.70.0.201"},
			{`["10.70.0.202"]`, "10.70.0.202"}, {`"client"`, "10.62.66.1"}, {`["fd00:70::201"]`, "10.70.0.223"},
		} {
			labtest.Check(t, f.NodeA.WriteSource("web.toml", oneServer(step[0])))
			labtest.Eventually(t, func() error {
				if seen := udp.Ask().Seen; seen.String() != step[1] {
					return fmt.Errorf("with %s the server sees %s", step[0], seen)
				}
				return nil
			})
			labtest.Check(t, tcp.Ask().Err)
		}
		labtest.Check(t, f.NodeA.Daemon().WaitLog("source_address has no IPv4 address"))
	})
}

// A port that is not the client's own may be one that the server holds in TIME_WAIT for another connection.
func TestClientsPortIsKept(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		f := gatewayLab(t, backend, otherService+"ports = [7000]\n")
		server, err := f.S1.Listen("tcp", ":7000")
		labtest.Check(t, err)
		defer server.Close()
		expectKept := func() {
			for _, at := range sourceFamilies {
				client, err := f.Outside.Dial("tcp", at.other+":7000")
				labtest.Check(t, err)
				accepted, err := server.Accept()
				labtest.Check(t, err, accepted.Close(), client.Close())
				if sent, seen := client.LocalAddr().(*net.TCPAddr), accepted.RemoteAddr().(*net.TCPAddr); sent.Port != seen.Port {
					t.Fatalf("the server sees %s as %s", sent, seen)
				}
			}
		}
		expectKept()
		labtest.Check(t, f.NodeA.WriteSource("web.toml", otherService+"ports = [7000]\nsource_address = "+sourcePool))
		labtest.Stillproxy(t, f.NodeA, "reload")
		expectKept()
	})
}

func TestAKernelThatCannotHashUsesOneAddressOfTheList(t *testing.T) {
	labtest.EachVariant(t, func(t *testing.T, backend lab.Backend) {
		f := gatewayLab(t, backend, oneServer(`"node"`))
		// iptables looks for a match that does not exist, and fails as it does without the module.
		labtest.Check(t, f.NodeA.ReplaceTool("iptables-restore", `sed 's/-m bpf/-m bpfx/' | "$REAL" "$@"`),
			f.NodeA.WriteSource("web.toml", oneServer(sourcePool)), f.NodeA.Daemon().WaitLog("xt_bpf, or in nftables mode"))
		expectSeen(t, f.Outside, "10.70.0.201", sameFlow(lab.TCP("192.0.2.10:80")))
	})
}

// The node knows no subnet behind a router, and a router on the servers' own link invites a redirect.
func TestClientAndServerBehindOneLink(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		f := gatewayLab(t, backend, oneServer(`"client"`))
		labtest.Shell(t, f.S1, "ip address add 10.80.0.50/32 dev eth0")
		labtest.Shell(t, f.Rack, "ip address add 10.90.0.1/32 dev eth0; ip address add fd00:90::1/128 dev eth0 nodad")
		labtest.Shell(t, f.NodeA, "ip route add 10.80.0.0/24 via 10.70.0.50; ip route add 10.90.0.0/24 via 10.70.0.1; ip route add fd00:90::/64 via fd00:70::1")
		labtest.Expect(t, f.Rack, lab.TCP("192.0.2.10:80").From(netip.MustParseAddr("10.90.0.1")), "s1:8080/kept")
		labtest.Expect(t, f.Rack, lab.TCP("[fd00:99::10]:80").From(netip.MustParseAddr("fd00:90::1")), "s1:8080/kept")

		labtest.Check(t, f.NodeA.WriteSource("web.toml", strings.Replace(oneServer(`"client"`), "10.70.0.50", "10.80.0.50", 1)))
		labtest.Stillproxy(t, f.NodeA, "reload")
		labtest.Expect(t, f.Outside, lab.TCP("192.0.2.10:80"), "s1:8080/kept")
		labtest.Expect(t, f.S1, lab.TCP("192.0.2.10:80").From(netip.MustParseAddr("10.80.0.50")), "s1:8080/rewritten")
	})
}
