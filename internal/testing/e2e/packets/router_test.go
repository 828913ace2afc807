package packets

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// newMachine returns a host with no link yet, which answers on port 8080.
func (c cluster) newMachine(name string) *lab.Host {
	h, err := lab.NewHost(name, lab.Options{Backend: c.NodeA.Backend})
	labtest.Check(c.t, err)
	c.t.Cleanup(func() { labtest.Check(c.t, h.Close()) })
	labtest.Check(c.t, h.Echo.Serve(8080))
	return h
}

// addNetwork gives node-a the link ethN to a LAN 10.N.0.0/24, and returns the machine at .2 there.
// That machine and the outside host route to each other through node-a.
func (c cluster) addNetwork(n int) *lab.Host {
	h := c.newMachine(fmt.Sprint("back", n))
	pid, err := h.PID()
	labtest.Check(c.t, err)
	script := strings.NewReplacer("N", fmt.Sprint(n), "PID", fmt.Sprint(pid)).Replace
	c.shell(c.NodeA, script(`ip link add ethN up type veth peer name eth0 netns PID
		ip address add 10.N.0.1/24 dev ethN; ip address add fd00:N::1/64 dev ethN`))
	c.shell(h, script(`ip link set eth0 up; ip address add 10.N.0.2/24 dev eth0; ip address add fd00:N::2/64 dev eth0
		ip route add default via 10.N.0.1; ip route add default via fd00:N::1`))
	c.shell(c.Outside, script("ip route add 10.N.0.0/24 via 10.62.66.223; ip route add fd00:N::/64 via fd00:62::223"))
	c.await(path{c.NodeA, script("10.N.0.2:8080"), h.Name}, path{c.NodeA, script("[fd00:N::2]:8080"), h.Name})
	return h
}

func (c cluster) stopForwarding() {
	labtest.Check(c.t, c.NodeA.SetSysctls("net.ipv4.ip_forward=0", "net.ipv6.conf.all.forwarding=0"))
}

// direct returns the paths from the outside host straight to the machine of addNetwork.
func (c cluster) direct(n int, want string) []path {
	return []path{{c.Outside, fmt.Sprintf("10.%d.0.2:8080", n), want}, {c.Outside, fmt.Sprintf("[fd00:%d::2]:8080", n), want}}
}

const backEndpoints = `"10.7.0.2", "fd00:7::2"`

func TestHostDoesNotBecomeARouter(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.stopForwarding()
		back := c.addNetwork(7)
		c.routeFromOutside()
		daemon := c.serve(c.NodeA, web(backEndpoints)+plain(2, "$master"))
		c.expect(append(c.direct(7, "timeout"),
			path{c.Outside, "10.7.0.2:8080/udp", "timeout"},
			path{c.Outside, "$node-a:30080", "back7"},
			path{c.Outside, "$1:80/udp", "back7"},
			path{back, "$2:8080", "master"},
			path{c.Outside, "$9:80", "refused"},
			path{c.Outside, "$a1:8080", "a1"},
			path{back, "$a1:8080", "a1"},
			path{c.A1, "$b1:8080", "b1"},
		)...)
		labtest.Stillproxy(t, c.NodeA, "diff")
		c.expectText("doctor", labtest.Stillproxy(t, c.NodeA, "doctor"), "only service traffic passes between eth0, eth7")
		c.expectText("explain", labtest.Stillproxy(t, c.NodeA, "explain", "--from", "10.62.66.1", "10.62.66.223:30080"), "10.7.0.2")

		labtest.Check(t, daemon.Stop())
		labtest.Stillproxy(t, c.NodeA, "apply")
		labtest.Start(t, c.NodeA)
		c.addNetwork(8)
		labtest.Stillproxy(t, c.NodeA, "reload")
		c.expect(append(c.direct(7, "timeout"), c.direct(8, "timeout")...)...)

		// This is what doctor's note says to do.
		labtest.Check(t, c.NodeA.SetSysctls("net.ipv4.conf.lo.forwarding=1", "net.ipv6.conf.lo.forwarding=1"))
		labtest.Stillproxy(t, c.NodeA, "reload")
		c.await(c.direct(7, "back7")...)
	})
}

func TestServiceAtItsEndpointsAddressPassesBetweenLANs(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.stopForwarding()
		c.serve(c.NodeA, fmt.Sprintf("[services.own]\ncluster_ip = [$1]\nports = [9000]\nexternal_ips = [%s]\nendpoints = [%[1]s]", backEndpoints))
		labtest.Check(t, c.addNetwork(7).Echo.Serve(9000))
		labtest.Stillproxy(t, c.NodeA, "reload")
		c.expect(append(c.direct(7, "timeout"), path{c.Outside, "10.7.0.2:9000", "back7"}, path{c.Outside, "[fd00:7::2]:9000", "back7"})...)
		labtest.Stillproxy(t, c.NodeA, "diff")
	})
}

func TestRulesForLinksAreSpeltAsNFTCompilesThem(t *testing.T) {
	nftablesCluster(t, func(t *testing.T, c cluster) {
		c.stopForwarding()
		c.addNetwork(7)
		labtest.Check(t, c.NodeA.AddBridge("br-0123456789ab", netip.MustParsePrefix("172.18.0.1/16")))
		c.write(c.NodeA, web(backEndpoints))
		labtest.Stillproxy(t, c.NodeA, "apply")
		text := labtest.Stillproxy(t, c.NodeA, "render")
		c.expectText("render", text, `iifname "eth7"`, `oifname != "br-0123456789ab"`)
		c.shell(c.NodeA, "nft delete table ip stillproxy")
		labtest.Check(t, c.NodeA.Feed(text, "nft", "-f", "-"))
		labtest.Stillproxy(t, c.NodeA, "diff")
	})
}

func TestRouterStaysOne(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.addNetwork(7)
		// IPv4 goes by the links' own switches here, and IPv6 by the general one.
		labtest.Check(t, c.NodeA.SetSysctls("net.ipv4.ip_forward=0", "net.ipv4.conf.eth0.forwarding=1", "net.ipv4.conf.eth7.forwarding=1"))
		c.write(c.NodeA, web(backEndpoints))
		for _, command := range []string{"apply", "apply", "cleanup"} {
			labtest.Stillproxy(t, c.NodeA, command)
			c.expect(c.direct(7, "back7")...)
		}
	})
}

func TestCleanupLeavesNoRouterUnsaid(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.stopForwarding()
		c.addNetwork(7)
		c.write(c.NodeA, web(backEndpoints))
		labtest.Stillproxy(t, c.NodeA, "apply")
		c.expectText("cleanup", c.NodeA.Stillproxy("cleanup").Stderr, "now routes between its networks")
		c.expect(path{c.A1, "$b1:8080", "b1"})

		c.shell(c.NodeA, "ip link del docker0; ip link del flannel.1")
		labtest.Stillproxy(t, c.NodeA, "apply")
		c.expect(c.direct(7, "timeout")...)
		labtest.Stillproxy(t, c.NodeA, "cleanup")
		c.expectSysctl(c.NodeA, "net.ipv4.ip_forward", "0")
		c.expectSysctl(c.NodeA, "net.ipv6.conf.all.forwarding", "0")
	})
}
