package doctor

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"stillproxy/internal/testing/fixtures"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func withLab(t *testing.T, test func(t *testing.T, l *lab.Lab, h *lab.Host)) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		labtest.Check(t, l.NodeA.WriteSettings(ranges4), l.NodeA.WriteSource("shop.toml", shop))
		test(t, l, l.NodeA)
	})
}

// extra applies shop and one more service.
func extra(t *testing.T, h *lab.Host, keys string) lab.Flow {
	labtest.Check(t, h.WriteSource("extra.toml", "[services.extra]\ncluster_ip = \"172.21.2.1\"\n"+keys))
	labtest.Stillproxy(t, h, "apply")
	return lab.TCP("172.21.2.1:8080")
}

func TestRangeOverTheLANIsNarrowed(t *testing.T) {
	withLab(t, func(t *testing.T, l *lab.Lab, h *lab.Host) {
		labtest.Stillproxy(t, h, "apply")
		labtest.Check(t, h.WriteSettings("  service_cidr = \"172.16.0.0/12\" # too wide\n[overrides.web]\nsession_affinity = \"None\"\n"))
		daemon, err := h.LaunchDaemon()
		labtest.Check(t, err)
		awaitProblem(t, h, "overlaps")
		expectFix(t, h, "range-overlap", "service range 172.16.0.0/12 overlaps")
		expectAnswer(t, l.A1, web)

		labtest.Check(t, daemon.Stop(), h.AddAddress(lab.Uplink, netip.MustParsePrefix("172.21.1.200/24")))
		if f := expectFinding(t, h, "range-overlap", "/24 on eth0")[0]; f.Runnable {
			t.Errorf("no range can hold these cluster IPs, yet the fix is %s", f.Fix)
		}
	})
}

func TestGuessedPodRangeIsWidened(t *testing.T) {
	withLab(t, func(t *testing.T, _ *lab.Lab, h *lab.Host) {
		labtest.Check(t, h.WriteSettings(`service_cidr = "172.21.0.0/16"`), h.AddBridge("pods2", netip.MustParsePrefix("172.20.99.1/24")))
		extra(t, h, `ports = 8080
			endpoints = [{ address = "172.20.99.5", node = "node-a" }, { address = "10.62.66.223", node = "node-a" }]`)
		expectFix(t, h, "pod-range", "endpoints outside it (172.20.99.5)")
	})
}

func TestNodeNameIsTakenFromTheEndpoints(t *testing.T) {
	withLab(t, func(t *testing.T, l *lab.Lab, h *lab.Host) {
		flow := extra(t, h, `ports = 8080
			internal_traffic_policy = "Local"
			endpoints = [{ address = "172.20.10.67", node = "worker-1" }, { address = "172.20.10.130", node = "worker-2" }]`)
		expectBroken(t, l.A1, flow)

		daemon := labtest.Start(t, h, "--hostname-override", "wrong")
		if f := expectFinding(t, h, "node-name", "named wrong")[0]; f.Runnable || !strings.Contains(f.Fix, "without the flag") {
			t.Errorf("a flag beats the file, yet the fix is %s", f.Fix)
		}
		labtest.Check(t, daemon.Stop())
		expectFix(t, h, "node-name", "on node worker-1")
		expectAnswer(t, l.A1, flow)
	})
}

func TestEndpointsWithNoRoute(t *testing.T) {
	withLab(t, func(t *testing.T, l *lab.Lab, h *lab.Host) {
		labtest.Stillproxy(t, h, "apply")
		labtest.Shell(t, h, "ip route del 172.20.10.128/26")
		expectBroken(t, l.A1, web)
		expectFinding(t, h, "endpoint-route", "the overlay flannel.1 has no route, so the default gateway gets the packets for 1 endpoint (172.20.10.130")

		// With no overlay, the endpoint's node is the way to it.
		labtest.Shell(t, h, "ip link del flannel.1; ip route del default")
		labtest.Check(t, h.RemoveSource("shop.toml"))
		flow := extra(t, h, `ports = 8080
			endpoints = [{ address = "172.20.10.130", node = "node-b" }]
			[cluster]
			nodes = [{ name = "node-b", address = "10.62.66.224" }]`)
		expectBroken(t, h, flow)
		expectFix(t, h, "endpoint-route", "no route leads to 1 endpoint")
		expectAnswer(t, h, flow)
	})
}

func TestHostWithNoWayToTheServiceRange(t *testing.T) {
	withLab(t, func(t *testing.T, _ *lab.Lab, h *lab.Host) {
		labtest.Check(t, h.WriteSettings(ranges4+`bridge = "none"`))
		labtest.Stillproxy(t, h, "apply")
		expectSound(t, h)
		labtest.Shell(t, h, "ip route del default")
		expectBroken(t, h, web)
		expectFix(t, h, "service-route", `bridge = "none" sets none`)
		expectAnswer(t, h, web)
	})
}

func TestIPv6HasTheSameChecks(t *testing.T) {
	withLab(t, func(t *testing.T, l *lab.Lab, h *lab.Host) {
		labtest.Check(t, h.WriteSettings(lab.Ranges), h.WriteSource("six.toml", "[services.six]\ncluster_ip = \"fd00:21::1\"\nports = 8080\nendpoints = \""+l.B1.IP6.String()+"\""))
		labtest.Stillproxy(t, h, "apply")
		flow := lab.TCP("[fd00:21::1]:8080")
		for _, f := range []struct {
			script, check, cause string
			from                 *lab.Host
		}{
			{"sysctl -w net.ipv6.conf.all.forwarding=0", "forwarding", "net.ipv6.conf.all.forwarding is 0", l.A1},
			{"ip6tables -I FORWARD " + inMode(h, "2", "1") + " -d fd00:20:128::/64 -j DROP", "firewall", "ip6tables filter FORWARD stops", l.A1},
			{"ip -6 route add unreachable fd00:21::/120", "service-route", "fd00:21::/120 wins", h},
		} {
			labtest.Shell(t, h, f.script)
			expectBroken(t, f.from, flow)
			expectFix(t, h, f.check, f.cause)
			expectAnswer(t, f.from, flow)
		}
	})
}

func TestMissingIPTablesIsInstalled(t *testing.T) {
	withLab(t, func(t *testing.T, _ *lab.Lab, h *lab.Host) {
		labtest.Stillproxy(t, h, "apply")
		if h.Backend == lab.Native {
			labtest.Shell(t, h, "iptables -A INPUT -s 198.51.100.7 -j DROP") // Only a firewall needs the program.
			labtest.Stillproxy(t, h, "apply")
		}
		move, err := lab.LookPath("mv")
		labtest.Check(t, err, os.Rename(h.Path("bin", "iptables"), h.Path("packed")))
		standIn(t, h, "dnf", fmt.Sprintf(`[ "$*" = "install -y iptables" ]; %s %q %q`, move, h.Path("packed"), h.Path("bin", "iptables")))
		h.Setenv("PATH", h.Path("bin"))
		expectFix(t, h, "iptables", "iptables is not on PATH")
	})
}

func TestShadowedPortsAreGivenBack(t *testing.T) {
	withLab(t, func(t *testing.T, l *lab.Lab, h *lab.Host) {
		labtest.Check(t, h.Echo.Serve(30080, 7000, 7001))
		labtest.Stillproxy(t, h, "apply")
		expectFix(t, h, "shadowed-port", "listens on 10.62.66.223:30080/tcp, but default/web")
		labtest.Expect(t, l.Outside, lab.TCP("10.62.66.223:30080"), "node-a")

		extra(t, h, `ports = [{ port = 7000, target_port = 8080 }]
			external_ips = "10.62.66.223"
			endpoints = "172.20.10.67"
			[services.own]
			cluster_ip = "172.21.2.2"
			ports = 7001
			external_ips = "10.62.66.223"
			endpoints = "10.62.66.223"`)
		expectFix(t, h, "shadowed-port", "10.62.66.223:7000/tcp, but default/extra")
		labtest.Expect(t, l.Outside, lab.TCP("10.62.66.223:7000"), "node-a")
	})
}

func TestFixesOfSeveralShadowedPortsDoNotUndoEachOther(t *testing.T) {
	h := withNode(t, ranges4)
	labtest.Check(t, h.Echo.Serve(30080, 30081, 7000, 7001))
	extra(t, h, `ports = [{ port = 7000, node_port = 30081 }, 7001]
		external_ips = "10.62.66.223"
		endpoints = "172.20.10.67"`)
	expectFix(t, h, "shadowed-port", "")
}

func TestStaleExportIsMadeAgain(t *testing.T) {
	withLab(t, func(t *testing.T, _ *lab.Lab, h *lab.Host) {
		labtest.Check(t, h.RemoveSource("shop.toml"), h.WriteSettings(lab.Ranges), h.CopySource(fixtures.Path("shop/kubectl.json")))
		labtest.Stillproxy(t, h, "apply")
		export, then := filepath.Join(h.SourceDir(), "kubectl.json"), time.Now().Add(-75*time.Hour)
		labtest.Check(t, os.Chtimes(export, then, then))
		expectNote(t, expectSound(t, h), "was written 3d3h ago")

		labtest.Check(t, h.WriteSettings(lab.Ranges+`stale_after = "1h"`))
		standIn(t, h, "systemctl", `[ "$*" = "start stillproxy-export.service" ]; touch '`+export+`'`)
		expectFix(t, h, "stale-export", "stale_after is 1h")
	})
}

func TestProblemsOfTheDaemon(t *testing.T) {
	withLab(t, func(t *testing.T, _ *lab.Lab, h *lab.Host) {
		var many strings.Builder
		for i := range 20 {
			fmt.Fprintf(&many, "[services.s%d]\ncluster_ip = \"172.21.3.%d\"\nports = 80\nendpoints = \"172.20.10.67\"\n", i, i+1)
		}
		labtest.Check(t, h.WriteSource("many.toml", many.String()))
		daemon := labtest.Start(t, h, "--masquerade-all")

		// Neither the flag nor the last good content is drift.
		labtest.Check(t, h.WriteSource("many.toml", "[services.s0\n"))
		_, err := daemon.WaitState("degraded")
		labtest.Check(t, err)
		expectFinding(t, h, "problem", "many.toml:")

		labtest.Check(t, h.WriteSource("many.toml", "# none\n"))
		awaitProblem(t, h, "guard blocked a change")
		expectFix(t, h, "problem", "guard blocked a change")
	})
}

func TestResolvConfGetsAServerThatKnowsServices(t *testing.T) {
	withLab(t, func(t *testing.T, l *lab.Lab, h *lab.Host) {
		socket, err := l.Outside.ListenPacket("udp", "10.62.66.1:53")
		labtest.Check(t, err)
		defer socket.Close()
		go func() {
			_ = dns.ActivateAndServe(nil, socket, dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
				_ = w.WriteMsg(new(dns.Msg).SetRcode(query, dns.RcodeNameError))
			}))
		}()
		labtest.Check(t, h.WriteSettings(ranges4+"[dns]\naddress = \"172.21.0.10\"\nupstream = \"10.62.66.1\"\n"))
		labtest.Start(t, h)
		file := h.Path("it's resolv.conf")
		for text, cause := range map[string]string{
			"\ufeffnameserver 10.62.66.254\r\nsearch svc.cluster.local\r\n": "10.62.66.254 in " + file + " has nothing on port 53",
			"search svc.cluster.local\nnameserver 127.0.0.1":                "is the container itself",
			"nameserver 10.62.66.1\nsearch svc.cluster.local\n":             "answers NXDOMAIN for near.default.svc.cluster.local",
		} {
			labtest.Check(t, os.WriteFile(file, []byte(text), 0o644))
			expectFix(t, h, "resolv-conf", cause, "--resolv-conf", file)
			if fixed, _ := os.ReadFile(file); !strings.HasPrefix(string(fixed), "nameserver 172.21.0.10\nsearch svc.cluster.local") {
				t.Errorf("the file now holds %q", fixed)
			}
		}
	})
}

// The limit belongs to the whole machine, so its fix is not run here.
func TestFullAffinityListIsFound(t *testing.T) {
	t.Parallel()
	labtest.EachVariant(t, func(t *testing.T, backend lab.Backend) {
		h := served(t, backend).NodeA
		flow := extra(t, h, "ports = 8080\nsession_affinity = \"ClientIP\"\nendpoints = \"172.20.10.67\"")
		expectAnswer(t, h, flow)
		expectSound(t, h)
		labtest.Shell(t, h, `list=$(echo /proc/net/xt_recent/STILL-*)
			for i in $(seq $(cat /sys/module/xt_recent/parameters/ip_list_tot)); do echo +10.9.$((i / 256)).$((i % 256)) > $list; done`)
		if f := expectFinding(t, h, "affinity", "an endpoint of default/extra has")[0]; !strings.Contains(f.Fix, "ip_list_tot=") {
			t.Errorf("the fix is %s", f.Fix)
		}
	})
}
