package doctor

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"stillproxy/internal/inspect/doctor"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// twoNodes serves shop on both nodes, and a service whose endpoint is node-a itself.
func twoNodes(t *testing.T, test func(t *testing.T, l *lab.Lab)) {
	withLab(t, func(t *testing.T, l *lab.Lab, h *lab.Host) {
		labtest.Check(t, h.Echo.Serve(8080), l.NodeB.WriteSettings(ranges4), l.NodeB.WriteSource("shop.toml", shop))
		for _, node := range []*lab.Host{l.NodeA, l.NodeB} {
			extra(t, node, "ports = 8080\nendpoints = \"10.62.66.223\"")
			labtest.Shell(t, node, "iptables -t nat -A POSTROUTING -s 172.20.0.0/16 ! -d 172.20.0.0/16 -j MASQUERADE")
		}
		expectQuiet(t, h)
		test(t, l)
	})
}

var onHost = lab.TCP("172.21.2.1:8080")

// expectQuiet allows the note of a stopped daemon alone.
func expectQuiet(t *testing.T, h *lab.Host) {
	t.Helper()
	if notes := expectSound(t, h).Notes; len(notes) != 1 {
		t.Errorf("a sound host has the notes %+v", notes)
	}
}

// expectNamed wants each text in some finding, and runs every printed fix.
func expectNamed(t *testing.T, h *lab.Host, texts ...string) {
	t.Helper()
	findings := examine(t, h).Findings
	for _, text := range texts {
		if !strings.Contains(fmt.Sprint(findings), text) {
			t.Fatalf("no finding says %q: %+v", text, findings)
		}
	}
	for _, f := range findings {
		if t.Logf("%s\n%s", f.Cause, f.Fix); !f.Runnable {
			t.Fatalf("the fix is no command: %+v", f)
		}
		labtest.Shell(t, h, f.Fix)
	}
	expectSound(t, h)
}

func TestDockerShieldsAPodFromOtherNodes(t *testing.T) {
	twoNodes(t, func(t *testing.T, l *lab.Lab) {
		for _, c := range [][2]string{
			{"-d 172.20.10.67/32 ! -i docker0 -j DROP", "iptables -t raw -A PREROUTING "},
			{"! -i docker0 -o docker0 -j DROP", "iptables -N DOCKER; iptables -I FORWARD " + inMode(l.NodeA, "3", "1") + " -o docker0 -j DOCKER; iptables -A DOCKER "},
		} {
			labtest.Shell(t, l.NodeA, c[1]+c[0])
			expectBroken(t, l.B1, near)
			expectNamed(t, l.NodeA, c[0], "traffic from other nodes on flannel.1", "allow-direct-routing", "nat-unprotected")
			expectAnswer(t, l.B1, near)
		}
	})
}

func TestClosedInputNamesTheOverlayAndHostEndpoints(t *testing.T) {
	twoNodes(t, func(t *testing.T, l *lab.Lab) {
		const established = "iptables -A INPUT -m state --state ESTABLISHED -j ACCEPT; iptables -A INPUT -i lo -j ACCEPT; "
		for _, script := range []string{"iptables -P INPUT DROP", "iptables -P INPUT ACCEPT; iptables -A INPUT -j REJECT --reject-with icmp-host-prohibited"} {
			labtest.Shell(t, l.NodeA, "iptables -F INPUT; "+established+script)
			labtest.Stillproxy(t, l.NodeA, "apply")
			expectBroken(t, l.B1, near)
			expectBroken(t, l.B1, onHost)
			expectNamed(t, l.NodeA, "flannel.1 (UDP port 8472) from 10.62.66.2", "other nodes to 10.62.66.223:8080/tcp, an endpoint of default/extra")
			expectAnswer(t, l.B1, near)
			expectAnswer(t, l.B1, onHost)
		}
	})
}

func TestEveryLegIsWalkedThereAndBack(t *testing.T) {
	twoNodes(t, func(t *testing.T, l *lab.Lab) {
		for _, c := range []struct {
			script, says string
			from         *lab.Host
			flow         lab.Flow
		}{
			{"iptables -A OUTPUT -p udp --dport 8472 -j DROP", "(UDP port 8472) to 10.62.66.2", l.A1, web},
			{"iptables -t mangle -A POSTROUTING -o flannel.1 -p tcp --dport 8080 -j DROP", "mangle POSTROUTING stops", l.A1, web},
			{"iptables -I FORWARD -i flannel.1 -p tcp --sport 8080 -j DROP", "stops the replies to traffic from", l.A1, web},
			{"iptables -t raw -A PREROUTING -s 172.20.10.130 -p tcp --sport 8080 -j NOTRACK", "stops the replies to", l.A1, web},
			{"iptables -I OUTPUT -p tcp --sport 8080 -j DROP", "the replies to traffic from other nodes", l.B1, onHost},
			{"iptables -t nat -I PREROUTING -i flannel.1 -p tcp -j REDIRECT --to-ports 3128", "takes traffic from other nodes", l.B1, near},
			{"sysctl -w net/ipv4/conf/flannel.1/forwarding=0", "flannel.1/forwarding=1", l.B1, near},
			{"ip rule add iif docker0 to 172.20.10.128/26 prohibit pref 50", "a routing rule discards packets for 172.20.10.128/26", l.A1, web},
			{"ip rule add ipproto udp dport 8472 blackhole pref 50", "a routing rule discards packets for 10.62.66.0/24", l.A1, web},
			{"ip rule flush; ip rule add lookup main pref 99; ip route add local default dev lo table 9; ip rule add iif docker0 to 172.20.10.130 lookup 9 pref 50", "into lo (table 9)", l.A1, web},
		} {
			labtest.Shell(t, l.NodeA, c.script)
			expectBroken(t, c.from, c.flow)
			expectNamed(t, l.NodeA, c.says)
			expectAnswer(t, c.from, c.flow)
		}
	})
}

// No command is offered for these, or they are notes.
func TestCausesThatAPersonMustJudge(t *testing.T) {
	twoNodes(t, func(t *testing.T, l *lab.Lab) {
		nodePort := lab.TCP("10.62.66.223:30080")
		labtest.Shell(t, l.NodeA, "ip link add br-1 up type bridge")
		for _, c := range []struct {
			script, says string // ADD stands for the verb
			from         *lab.Host
			flow         lab.Flow
		}{
			{"iptables -t nat ADD POSTROUTING -o flannel.1 -j SNAT --to-source 10.62.66.223", "--to-source 10.62.66.223 gives it the source", l.A1, web},
			{"iptables -t mangle ADD FORWARD -j NFQUEUE", "NFQUEUE --queue-num 0 cannot be judged", l.A1, web},
			{"iptables -t raw ADD PREROUTING -i docker0 -j CT --zone 5", "--zone 5 cannot be judged", l.A1, web},
			{"ip route ADD blackhole 172.20.10.130", "unreachable route for 172.20.10.130/32", l.A1, web},
			{"ip route ADD blackhole 10.62.66.1", "unreachable route for 10.62.66.1/32", l.Outside, nodePort},
			{"ip route ADD 172.20.10.128/28 dev br-1", "the subnet of br-1 overlaps", l.A1, web},
			{"ip link set flannel.1 down", "the overlay flannel.1 is down", l.A1, web},
		} {
			labtest.Shell(t, l.NodeA, strings.NewReplacer("route ADD", "route add", "ADD", "-A").Replace(c.script))
			expectBroken(t, c.from, c.flow)
			if report := fmt.Sprint(examine(t, l.NodeA)); !strings.Contains(report, c.says) {
				t.Errorf("after %q nothing says %q: %s", c.script, c.says, report)
			}
			labtest.Shell(t, l.NodeA, strings.NewReplacer("route ADD", "route del", "ADD", "-D").Replace(c.script))
		}
	})
}

func TestRoutingRuleOnOurMark(t *testing.T) {
	twoNodes(t, func(t *testing.T, l *lab.Lab) {
		labtest.Shell(t, l.NodeA, "ip route add default via 10.62.66.1 table 7; ip rule add fwmark 0x4000/0x4000 lookup 7 pref 50")
		nodePort := lab.TCP("10.62.66.223:30080")
		expectBroken(t, l.Outside, nodePort)
		expectNamed(t, l.NodeA, "into eth0 (table 7)")
		expectAnswer(t, l.Outside, nodePort)
	})
}

func TestSecondUplinkMeetsTheReversePathFilter(t *testing.T) {
	withLab(t, func(t *testing.T, l *lab.Lab, h *lab.Host) {
		labtest.Stillproxy(t, h, "apply")
		labtest.Check(t, h.AddBridge("wan2", netip.MustParsePrefix("10.77.0.2/24")))
		labtest.Shell(t, h, "ip route add default via 10.77.0.1 metric 200")
		expectNote(t, expectSound(t, h), "(rp_filter) drops a packet from 203.0.113.1 on wan2")
		labtest.Shell(t, h, "ip route add default via 10.77.0.1 table 2; ip rule add from 10.77.0.2 lookup 2")
		expectFix(t, h, "path", "traffic from outside (wan2) to default/web")
	})
}

func TestVPNTakesThePodRange(t *testing.T) {
	twoNodes(t, func(t *testing.T, l *lab.Lab) {
		labtest.Shell(t, l.NodeA, `ip tuntap add tailscale0 mode tun; ip link set tailscale0 up mtu 1280
			ip address add 100.64.0.1/32 dev tailscale0
			ip route add 172.16.0.0/12 dev tailscale0 table 52; ip rule add lookup 52 pref 5270`)
		expectBroken(t, l.A1, web)
		expectNamed(t, l.NodeA, "into tailscale0 (table 52)", "rule add to 172.20.0.0/16", "rule add to 172.21.0.0/16")
		for _, from := range []*lab.Host{l.A1, l.NodeA, l.B1} {
			expectAnswer(t, from, web)
			expectAnswer(t, from, near)
		}
	})
}

func TestDatabaseWithNoRouteBackToPods(t *testing.T) {
	withLab(t, func(t *testing.T, l *lab.Lab, h *lab.Host) {
		_, err := l.AddHost("database", 50)
		pid, pidErr := l.A1.PID()
		labtest.Check(t, err, pidErr)
		database := extra(t, h, "ports = 8080\nendpoints = \"10.62.66.50\"")
		expectBroken(t, l.A1, database)

		const says = "the pod's address leaves by eth0 with no masquerading"
		probe := h.Stillproxy("explain", "extra", "--probe", "--timeout", "300ms", "--json", "--netns", strconv.Itoa(pid))
		if probe.Code != 1 || !strings.Contains(probe.Stdout, says) || !strings.Contains(probe.Stdout, `"fault": "path"`) {
			t.Errorf("exit status %d:\n%s", probe.Code, probe.Stdout)
		}
		notes := expectSound(t, h).Notes
		i := slices.IndexFunc(notes, func(n doctor.Note) bool { return strings.Contains(n.Cause, says) && n.Runnable })
		if i < 0 {
			t.Fatalf("the notes are %+v", notes)
		}
		labtest.Shell(t, h, notes[i].Fix)
		expectAnswer(t, l.A1, database)
		expectQuiet(t, h)
	})
}

func TestOneStoppedServiceAmongManyIsFound(t *testing.T) {
	h := withNode(t, ranges4)
	var many strings.Builder
	for i := range 250 {
		fmt.Fprintf(&many, "[services.s%03d]\ncluster_ip = \"172.21.3.%d\"\nports = 80\nendpoints = \"10.62.66.%d\"\n", i, i+1, i+1)
	}
	labtest.Check(t, h.WriteSource("many.toml", many.String()))
	labtest.Stillproxy(t, h, "apply")
	labtest.Shell(t, h, "iptables -t raw -A PREROUTING -d 172.21.3.201 -j DROP; iptables -A OUTPUT -d 10.62.66.211 -j DROP")
	expectNamed(t, h, "to default/s200:", "to default/s210:")
}

func TestNativeRuleThatCannotBeJudgedIsANote(t *testing.T) {
	labtest.NeedTools(t, "nft")
	h := withNode(t, ranges4)
	labtest.Stillproxy(t, h, "apply")
	labtest.Shell(t, h, `nft 'add table inet guard; add set inet guard bad { type ipv4_addr; }
		add chain inet guard in { type filter hook prerouting priority -300; }; add rule inet guard in udp dport 7 ip saddr @bad drop'`)
	expectQuiet(t, h)
	labtest.Shell(t, h, "nft add rule inet guard in ip daddr @bad drop")
	labtest.Shell(t, h, `nft 'add table netdev edge; add chain netdev edge in { type filter hook ingress device eth0 priority 0; }
		add rule netdev edge in tcp dport 30080 drop'`)
	report := expectSound(t, h)
	expectNote(t, report, "the nftables table netdev edge may stop service traffic")
	expectNote(t, report, "the nftables table inet guard may stop service traffic")
	expectNote(t, report, "stillproxy trace")
}

func TestRulesAreReadOnce(t *testing.T) {
	withLab(t, func(t *testing.T, _ *lab.Lab, h *lab.Host) {
		labtest.Shell(t, h, "iptables -A INPUT -s 198.51.100.7 -j DROP")
		labtest.Stillproxy(t, h, "apply")
		calls := h.Path("calls")
		labtest.Check(t, h.ReplaceTool("iptables-save", fmt.Sprintf(`echo >>%q; exec %q "$@"`, calls, h.RealTool("iptables-save"))))
		expectSound(t, h)
		labtest.Check(t, h.RemoveSource("shop.toml"))
		expectFinding(t, h, "rules", "2 services to remove")
		if text, _ := os.ReadFile(calls); len(text) != 2 {
			t.Errorf("iptables-save ran %d times for two runs of doctor", len(text))
		}
	})
}

func TestHungDaemonIsNotWaitedFor(t *testing.T) {
	h := withNode(t, ranges4)
	daemon := labtest.Start(t, h)
	labtest.Check(t, daemon.Signal(syscall.SIGSTOP))
	defer func() { labtest.Check(t, daemon.Signal(syscall.SIGCONT)) }()
	expectFinding(t, h, "daemon", "did not answer within 3s")
}

func TestEveryOverlapIsNamed(t *testing.T) {
	h := withNode(t, `cluster_cidr = "172.20.0.0/16"`)
	labtest.Check(t, h.WriteSource("cluster.toml", "[cluster]\nservice_cidr = [\"172.21.0.0/16\", \"10.200.0.0/16\"]\nadded_service_cidr = \"10.200.0.0/16\""),
		h.AddBridge("one", netip.MustParsePrefix("172.21.8.1/24")), h.AddBridge("two", netip.MustParsePrefix("10.200.9.1/24")))
	if r := h.Stillproxy("apply"); r.Code != 1 {
		t.Errorf("an overlap is a problem, so apply should fail: %+v", r)
	}
	expectFinding(t, h, "range-overlap", "172.21.8.0/24 on one")
	expectFinding(t, h, "range-overlap", "10.200.0.0/16 overlaps 10.200.9.0/24 on two")
}
