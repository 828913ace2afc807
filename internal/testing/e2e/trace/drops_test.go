package trace_test

import (
	"encoding/binary"
	"hash/crc32"
	"net"
	"strconv"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestTheIPTablesRuleThatDropsIsNamed(t *testing.T) {
	eachCluster(t, func(t *testing.T, l *lab.Lab) {
		variant := map[lab.Backend]string{lab.Legacy: "-legacy"}[l.NodeB.Backend]
		for _, c := range []struct {
			on          *lab.Host
			flow        lab.Flow
			setUp, undo string
			want        string
		}{
			{ // Docker 28's two ways of closing a container's address
				l.NodeB, web, "iptables -t raw -A PREROUTING -d 172.20.10.131 ! -i docker0 -j DROP; iptables -t raw -A PREROUTING -d 172.20.10.130 ! -i docker0 -j DROP", "iptables -t raw -F",
				"in flannel.1 dropped by iptables% table raw, chain PREROUTING, rule 2* -A PREROUTING -d 172.20.10.130/32 ! -i docker0 -j DROP",
			},
			{
				l.NodeB, web, "iptables -N DOCKER; iptables -A DOCKER ! -i docker0 -o docker0 -j DROP; iptables -I FORWARD -j DOCKER", "iptables -F DOCKER",
				"routed to docker0 dropped by iptables% table filter, chain DOCKER, rule 1* -A DOCKER ! -i docker0 -o docker0 -j DROP",
			},
			{
				l.NodeB, web6, "ip6tables -P FORWARD DROP", "ip6tables -P FORWARD ACCEPT",
				"dropped by ip6tables% table filter, chain FORWARD, policy DROP",
			},
			{ // the reply, before conntrack has seen it
				l.NodeA, web, "iptables -t raw -A PREROUTING -i flannel.1 -j DROP", "iptables -t raw -F",
				"out flannel.1 reply in flannel.1 dropped by iptables% table raw, chain PREROUTING, rule 1* -A PREROUTING -i flannel.1 -j DROP",
			},
		} {
			labtest.Shell(t, c.on, c.setUp)
			r := start(t, c.on, "shop/web")
			fails(t, l.A1, c.flow)
			r.end(t, 1, strings.ReplaceAll(c.want, "%", variant))
			labtest.Shell(t, c.on, c.undo)
		}

		labtest.Shell(t, l.NodeB, "iptables -A INPUT -j REJECT --reject-with icmp-host-prohibited")
		r := start(t, l.NodeB, "10.62.66.224:8472 --udp")
		fails(t, l.A1, web)
		r.end(t, 1, "udp 10.62.66.223:* → 10.62.66.224:8472: dropped", "-A INPUT -j REJECT --reject-with icmp-host-prohibited")

		r = start(t, l.NodeA, "empty")
		fails(t, l.A1, lab.TCP("172.21.1.6:80"))
		r.end(t, 1, "dropped by", "reject")
	})
}

func TestTheNativeRuleThatDropsIsNamed(t *testing.T) {
	labtest.NeedTools(t, "nft")
	eachCluster(t, func(t *testing.T, l *lab.Lab) {
		for _, c := range []struct{ table, want string }{
			{
				"inet firewalld { chain zone { tcp dport 22 accept; reject with icmpx admin-prohibited; }; chain filter_FORWARD { type filter hook forward priority 10; jump zone; }; }",
				"dropped by nftables table inet firewalld, chain zone, handle * reject with icmpx admin-prohibited",
			},
			{"ip early { chain pre { type filter hook prerouting priority -600; ip daddr 172.20.10.130 drop; }; }", "table ip early, chain pre, handle * ip daddr 172.20.10.130 drop"},
			{"inet closed { chain through { type filter hook forward priority 0; policy drop; }; }", "table inet closed, chain through, policy DROP"},
			{"bridge ports { chain down { type filter hook output priority 0; tcp dport 8080 drop; }; }", "table bridge ports, chain down, handle * tcp dport 8080 drop"},
			// Named as iptables would name it, with a rule that iptables cannot show.
			{"ip mangle { chain FORWARD { type filter hook forward priority -150; tcp dport vmap { 8080 : drop }; }; }", "table ip mangle, chain FORWARD, handle * tcp dport vmap { 8080 : drop }"},
		} {
			labtest.Check(t, l.NodeB.Feed("table "+c.table+"\n", "nft", "-f", "-"))
			r := start(t, l.NodeB, "shop/web")
			fails(t, l.A1, web)
			r.end(t, 1, c.want)
			labtest.Check(t, l.NodeB.Run("nft", append([]string{"delete", "table"}, strings.Fields(c.table)[:2]...)...))
		}
	})
}

func TestADropByNoRuleGivesTheCounterThatRose(t *testing.T) {
	eachCluster(t, func(t *testing.T, l *lab.Lab) {
		labtest.Shell(t, l.NodeB, "ip route add 172.20.10.66 via 10.62.66.1")
		r := start(t, l.NodeB, "shop/web")
		fails(t, l.A1, web)
		r.end(t, 1, "in flannel.1 dropped in routing, by no rule TcpExtIPReversePathFilter rose by * the reverse-path filter")
		labtest.Shell(t, l.NodeB, "ip route del 172.20.10.66")

		labtest.Check(t, l.NodeB.SetSysctls("net.ipv4.ip_forward=0", "net.ipv6.conf.all.forwarding=0"))
		r = start(t, l.NodeB, "shop/web")
		fails(t, l.A1, web)
		fails(t, l.A1, web6)
		r.end(t, 1, "IpInAddrErrors rose by * forwarding is off", "Ip6InAddrErrors rose by", "2 dropped")

		labtest.Shell(t, l.NodeA, "ip route add blackhole 172.20.10.130")
		r = start(t, l.NodeA, "shop/web")
		fails(t, l.Outside, lab.TCP("10.62.66.223:30080"))
		r.end(t, 1, "translated to 172.20.10.130:8080 dropped in routing, by no rule * no counter rose look for a blackhole")
	})
}

func TestFaultsOfTheBridgeGetAHint(t *testing.T) {
	eachCluster(t, func(t *testing.T, l *lab.Lab) {
		near := lab.TCP("172.21.1.2:80")
		labtest.Shell(t, l.NodeA, "ip link set veth-a2 type bridge_slave hairpin off")
		r := start(t, l.NodeA, "near")
		fails(t, l.A2, near)
		r.end(t, 1, "the client was sent to itself, which takes hairpin mode")

		labtest.Shell(t, l.NodeA, "ip link set docker0 type bridge nf_call_iptables 0")
		labtest.Check(t, l.NodeA.SetSysctls("net.bridge.bridge-nf-call-iptables=0"))
		r = start(t, l.NodeA, "near")
		fails(t, l.A1, near)
		r.end(t, 0, "reply none * a reply may go straight to the client")
	})
}

func TestSCTPAndAPacketThatIsTooLarge(t *testing.T) {
	eachCluster(t, func(t *testing.T, l *lab.Lab) {
		r := start(t, l.NodeA, "172.20.10.130:2905/sctp")
		sender, err := l.A1.ListenPacket("ip4:132", "")
		labtest.Check(t, err)
		defer sender.Close()
		packet := []byte{
			0x9c, 0x40, 0x0b, 0x59, 0, 0, 0, 0, 0, 0, 0, 0, // ports 40000 and 2905, tag, checksum
			1, 0, 0, 20, 0, 0, 0, 7, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1, // INIT
		}
		binary.LittleEndian.PutUint32(packet[8:], crc32.Checksum(packet, crc32.MakeTable(crc32.Castagnoli)))
		_, err = sender.WriteTo(packet, &net.IPAddr{IP: l.B1.IP.AsSlice()})
		labtest.Check(t, err)
		r.end(t, 0, "sctp 172.20.10.66:40000 → 172.20.10.130:2905: * in docker0 out flannel.1 reply")

		labtest.Shell(t, l.NodeA, "ip link set flannel.1 mtu 1000")
		r = start(t, l.NodeA, "172.21.1.1:53 --udp")
		conn, err := l.A1.Dial("udp", "172.21.1.1:53")
		labtest.Check(t, err)
		defer conn.Close()
		_, err = conn.Write(make([]byte, 1200))
		labtest.Check(t, err)
		r.end(t, 1, "IpFragFails rose by 1: the packet is larger than the next link's MTU")
	})
}

func TestAProbeNamesTheRuleThatItsPacketsMet(t *testing.T) {
	labtest.NeedTools(t, "nft")
	eachCluster(t, func(t *testing.T, l *lab.Lab) {
		pid, err := l.A1.PID()
		labtest.Check(t, err, l.NodeA.Feed("table inet guard { chain late { type filter hook postrouting priority 0; ct status dnat drop; }; }\n", "nft", "-f", "-"))
		probe := func(args string) lab.Result {
			return l.NodeA.Stillproxy(strings.Fields("explain --probe --timeout 500ms " + args)...)
		}
		for _, args := range []string{"172.21.1.1:80", "[fd00:21::1]:53 --udp --netns " + strconv.Itoa(pid)} {
			if got := probe(args); got.Code != 1 || !strings.Contains(got.Stdout, "on this host: the request was dropped by nftables table inet guard, chain late") {
				t.Errorf("%s: status %d\n%s%s", args, got.Code, got.Stdout, got.Stderr)
			}
		}
		// Beside a trace, it does without.
		r := start(t, l.NodeA, "shop/web")
		if got := probe("172.21.1.1:80"); got.Code != 1 || !strings.Contains(got.Stdout, "1 timeout") {
			t.Errorf("status %d\n%s%s", got.Code, got.Stdout, got.Stderr)
		}
		r.end(t, 1, "ct status dnat drop")
	})
}

func TestALaterPacketsDropIsSeen(t *testing.T) {
	eachCluster(t, func(t *testing.T, l *lab.Lab) {
		labtest.Shell(t, l.NodeA, "iptables -I FORWARD -p tcp --dport 8080 --tcp-flags PSH PSH -j DROP")
		r := start(t, l.NodeA, "shop/web")
		held := labtest.Hold(t, l.A1, web)
		held.Timeout = brief
		if held.Ask().Err == nil {
			t.Error("the request was answered")
		}
		r.end(t, 1, "--tcp-flags PSH PSH -j DROP * of * traced packets reply in flannel.1, out docker0")
	})
}
