package below

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/inspect/doctor"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestClientBehindTheRouterOfASecondLink(t *testing.T) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l, router := labtest.New(t, lab.Options{Backend: backend}), labtest.NewHost(t, backend)
		pid, err := router.PID()
		labtest.Check(t, err)
		labtest.Shell(t, l.NodeA, fmt.Sprintf("ip link add eth1 up type veth peer name eth0 netns %d; ip addr add 10.63.0.223/24 dev eth1", pid))
		labtest.Shell(t, router, "ip link set eth0 up; ip addr add 10.63.0.1/24 dev eth0; ip addr add 198.51.100.7/32 dev lo")
		labtest.Check(t,
			l.NodeA.WriteSettings(lab.Ranges+"[announce]\naddresses = [\"10.63.0.100\"]\npeers = [\"10.62.66.223\"]\n"),
			l.NodeA.WriteSource("shop.toml", strings.Replace(shop, "192.0.2.10", "10.63.0.100", 1)))
		labtest.Start(t, l.NodeA)
		onLink := lab.TCP("10.63.0.100:80")
		behind := onLink.From(netip.MustParseAddr("198.51.100.7"))
		labtest.Await(t, router, onLink, "b1")

		// Nothing shows yet that this LAN has a router.
		if notes := expectSound(t, l.NodeA).Notes; !slices.ContainsFunc(notes, func(n doctor.Note) bool { return n.Check == "way-back" }) {
			t.Errorf("no note of the way back: %+v", notes)
		}
		awaitBroken(t, router, behind)
		const cause = "the reverse-path filter (rp_filter) drops a packet from"
		expectFinding(t, l.NodeA, "way-back", "a client behind the router on eth1 to 10.63.0.100 (default/far) fails: "+cause)
		expectOutput(t, l.NodeA, 0, cause+" 198.51.100.7 on eth1", "explain", "10.63.0.100:80", "--from", "198.51.100.7")
		expectOutput(t, l.NodeA, 1, "a client behind the router on eth1 is dropped", "explain", "10.63.0.100:80", "--probe")

		// The usual advice for a second link does not reach translated connections.
		labtest.Shell(t, l.NodeA, `ip route add default via 10.63.0.1 table 7; ip route add 10.63.0.0/24 dev eth1 table 7
			ip rule add from 10.63.0.100 lookup 7; sysctl -qw net.ipv4.conf.eth1.rp_filter=2`)
		awaitBroken(t, router, behind)
		labtest.Shell(t, l.NodeA, expectFinding(t, l.NodeA, "way-back", "is answered by way of eth0").Fix)
		labtest.Await(t, router, behind, "b1")
		labtest.Await(t, router, onLink, "b1")
		expectSound(t, l.NodeA)
		expectOutput(t, l.NodeA, 0, "let a client on eth1 through", "explain", "10.63.0.100:80", "--probe")
	})
}

func TestEndpointOnTheLANOfAFilteredBridge(t *testing.T) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := served(t, backend)
		labtest.Shell(t, l.NodeA, lanOnBridge)
		labtest.Check(t, l.NodeA.SetSysctls("net.bridge.bridge-nf-call-iptables=1"))
		labtest.Stillproxy(t, l.NodeA, "apply")
		labtest.Await(t, l.Outside, lab.TCP("10.62.66.223:30080"), "b1")
		awaitBroken(t, l.Outside, viaLAN)
		const cause = "with bridge netfilter, br0 itself forwards"
		expectOutput(t, l.NodeA, 1, cause, "explain", viaLAN.To.String(), "--probe")
		awaitTrace(t, l.NodeA, viaLAN.To.String(), cause, func() { l.Outside.Ask(viaLAN.Within(100 * time.Millisecond)) })

		// In IPv6 the other node's pods are routed over the LAN, and so are lost too.
		routed := lab.TCP("[fd00:62::223]:30080")
		awaitBroken(t, l.Outside, routed)
		for range 2 {
			labtest.Shell(t, l.NodeA, expectFinding(t, l.NodeA, "path", cause).Fix)
		}
		labtest.Await(t, l.Outside, routed, "b1")
		labtest.Await(t, l.Outside, viaLAN, "master")
		labtest.Await(t, l.A1, near, "a2")
		expectSound(t, l.NodeA)
	})
}

func TestProbeJudgesAnOutsideClient(t *testing.T) {
	t.Parallel()
	labtest.NeedTools(t, "nft")
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l, external := served(t, backend), lab.TCP("192.0.2.10:80")
		probe := []string{"explain", external.To.String(), "--probe"}
		for _, c := range []struct{ harm, repair, cause string }{
			{"sysctl -qw net.ipv4.conf.eth0.forwarding=0", "sysctl -qw net.ipv4.conf.eth0.forwarding=1", "this host does not forward"},
			{"iptables -t raw -A PREROUTING -i eth0 -p tcp --dport 80 -j DROP", "iptables -t raw -F", "another program's rule"},
			{"nft 'table inet wall { chain f { type filter hook forward priority 0; policy drop; }; }'", "nft delete table inet wall", "no rule accepts it"},
		} {
			labtest.Await(t, l.Outside, external, "b1")
			expectOutput(t, l.NodeA, 0, "let a client on eth0 through", probe...)
			labtest.Shell(t, l.NodeA, c.harm)
			awaitBroken(t, l.Outside, external)
			expectOutput(t, l.NodeA, 1, c.cause, probe...)
			labtest.Shell(t, l.NodeA, c.repair)
		}
		rewrite := func(old, text string) {
			labtest.Check(t, l.NodeA.WriteSource("shop.toml", strings.Replace(shop, old, text, 1)))
			labtest.Stillproxy(t, l.NodeA, "apply")
		}
		rewrite("external_ips", "external_traffic_policy = \"Local\"\nexternal_ips")
		expectOutput(t, l.NodeA, 1, "no usable endpoint is on this node", probe...)
		rewrite("192.0.2.10", "10.62.66.100")
		expectOutput(t, l.NodeA, 1, "no machine on eth0 answers ARP", "explain", "10.62.66.100:80", "--probe")
	})
}
