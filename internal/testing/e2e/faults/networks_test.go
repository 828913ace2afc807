package faults

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// nodeLocalDNS does what NodeLocal DNSCache does, with port 8053 for 53.
func nodeLocalDNS(t *testing.T, node *lab.Host, link, address string) {
	labtest.Shell(t, node, fmt.Sprintf(`
		ip link show %[1]s >/dev/null 2>&1 || ip link add %[1]s type bridge
		ip address add %[2]s/32 dev %[1]s
		for protocol in udp tcp; do
			iptables -w -t raw -A PREROUTING -d %[2]s -p $protocol --dport 8053 -j NOTRACK
			iptables -w -t raw -A OUTPUT -d %[2]s -p $protocol --dport 8053 -j NOTRACK
			iptables -w -t raw -A OUTPUT -s %[2]s -p $protocol --sport 8053 -j NOTRACK
		done`, link, address))
}

func TestHostKeepsASingleAddressInTheServiceRange(t *testing.T) {
	eachScene(t, rarelySync, func(t *testing.T, s *scene) {
		labtest.Check(t, s.node.Echo.Serve(8053, 8080))
		for i, link := range []string{"nodelocaldns", "lo", "eth0", "kube-dummy-if"} {
			address := fmt.Sprintf("172.21.0.%d", 10+i)
			nodeLocalDNS(t, s.node, link, address)
			labtest.Check(t, s.node.WriteSource("dns.toml", "[services.dns]\ncluster_ip = '"+address+"'\nports = ['8053/udp', '9000/tcp']\nendpoints = '172.20.10.131'"))
			if i%2 == 0 {
				labtest.Stillproxy(t, s.node, "reload")
			} else {
				s.daemon.Kill()
				s.daemon = labtest.Start(t, s.node)
			}
			s.awaitState("ok")
			for _, client := range []*lab.Host{s.A1, s.node} {
				labtest.Expect(t, client, lab.UDP(address+":8053"), "node-a")
				labtest.Expect(t, client, lab.TCP(address+":8080"), "node-a")
				labtest.Expect(t, client, lab.TCP(address+":9000"), "b2")
				labtest.Expect(t, client, web, "b1")
				labtest.Expect(t, client, lab.TCP("172.21.0.9:80"), "refused")
			}
		}
	})
}

func TestHostKeepsASubnetInTheServiceRange(t *testing.T) {
	for _, bits := range []int{24, 16, 15} {
		t.Run(fmt.Sprint(bits), func(t *testing.T) {
			eachScene(t, rarelySync, func(t *testing.T, s *scene) {
				// The /15 also holds the pods, whose routes are narrower.
				at := func(address string) netip.Prefix { return netip.PrefixFrom(netip.MustParseAddr(address), bits) }
				container := labtest.NewHost(t, s.node.Backend)
				labtest.Check(t, s.node.AddBridge("br-compose", at("172.21.1.254")), s.node.Plug(container, "br-compose", 1500, at("172.21.1.200")), container.Echo.Serve(8080))
				expectServed := func(to *lab.Host) {
					t.Helper()
					s.move(to)
					labtest.Await(t, s.A1, moving, to.Name)
					labtest.Await(t, s.node, moving, to.Name)
					s.expectProblem(s.awaitState("degraded"), "on br-compose")
				}
				if bits == 15 {
					labtest.Shell(t, s.node, "ip route replace 172.20.10.128/26 via 172.20.10.128 dev flannel.1 onlink")
				}
				expectServed(s.B2)
				labtest.Await(t, s.node, lab.TCP("172.21.1.200:8080"), "host:8080/kept")
				if bits == 24 {
					labtest.Expect(t, s.A1, lab.TCP("172.21.2.200:8080"), "refused")
				}
				labtest.Stillproxy(t, s.node, "diff")

				s.daemon.Kill()
				labtest.Shell(t, s.node, "iptables -w -t nat -F; ip link set br-compose down")
				s.daemon = labtest.Start(t, s.node)
				expectServed(s.B1)
				labtest.Shell(t, s.node, "ip link set br-compose up")
				labtest.Await(t, s.node, lab.TCP("172.21.1.200:8080"), "host:8080/kept")

				labtest.Shell(t, s.node, "ip link del br-compose")
				s.awaitState("ok")
				labtest.Await(t, s.A1, lab.TCP("172.21.1.200:8080"), "refused")
			})
		})
	}
}

func TestHostKeepsANetworkThatItRoutesElsewhere(t *testing.T) {
	eachScene(t, rarelySync, func(t *testing.T, s *scene) {
		labtest.Shell(t, s.Master, "ip address add 172.21.200.1/24 dev lo")
		labtest.Shell(t, s.node, "ip route add 172.21.200.0/24 via 10.62.66.254")
		labtest.Await(t, s.node, lab.TCP("172.21.200.1:8080"), "master")
		labtest.Expect(t, s.A1, web, "b1")
		labtest.Eventually(t, func() error {
			if out := labtest.Stillproxy(t, s.node, "status"); !strings.Contains(out, "172.21.200.0/24 on eth0") {
				return fmt.Errorf("status says\n%s", out)
			}
			return nil
		})
	})
}
