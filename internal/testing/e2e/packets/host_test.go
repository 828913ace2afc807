package packets

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"

	"golang.org/x/net/ipv6"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// awaitRoute waits until the IPv4 service range has one route, through the given link.
func (c cluster) awaitRoute(node *lab.Host, link string) {
	c.t.Helper()
	labtest.Eventually(c.t, func() error {
		routes, err := node.Output("ip", "route", "show", lab.ServiceRange.String())
		if strings.Count(routes, "\n") != 1 || !strings.Contains(routes, "dev "+link+" ") {
			return fmt.Errorf("%s should route the service range to %s: got %q (%v)", node.Name, link, routes, err)
		}
		return nil
	})
}

func TestServiceOnThePodsOwnBridge(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		labtest.Check(t, c.NodeA.SetSysctls("net.ipv4.ip_forward=0", "net.ipv6.conf.all.forwarding=0"))
		c.iptables(c.NodeA, "-P FORWARD DROP")
		guest, otherGuest := c.plugIntoOtherBridge(1), c.plugIntoOtherBridge(2)
		direct := []path{
			{c.A1, "$a2:8080", "a2:8080/kept"},
			{c.A1, "$a2:8080/udp", "a2:8080/kept"},
			{guest, "192.168.122.2:8080", otherGuest.Name},
			{guest, "[fd00:122::2]:8080", otherGuest.Name},
		}
		c.expect(direct...)

		daemon := c.serve(c.NodeA, web("$a2"))
		c.expect(append(direct, path{c.A1, "$1:80", "a2:8080/kept"}, path{c.A1, "$1:80/udp", "a2:8080/kept"})...)
		c.expectSysctl(c.NodeA, "net.ipv4.ip_forward", "1")
		c.expectSysctl(c.NodeA, "net.ipv6.conf.all.forwarding", "1")
		c.expectSysctl(c.NodeA, "net.bridge.bridge-nf-call-iptables", "0")
		c.expectSysctl(c.NodeA, "net.bridge.bridge-nf-call-ip6tables", "0")
		c.expectText("the log", daemon.Log(), "forward", "nf_call_iptables")
	})
}

// plugIntoOtherBridge adds a guest to a bridge of node-a that has nothing to do with pods.
func (c cluster) plugIntoOtherBridge(n int) *lab.Host {
	if n == 1 {
		labtest.Check(c.t, c.NodeA.AddBridge("virbr0"))
	}
	guest, err := lab.NewHost(fmt.Sprint("guest-", n), lab.Options{Backend: c.NodeA.Backend})
	labtest.Check(c.t, err)
	c.t.Cleanup(func() { labtest.Check(c.t, guest.Close()) })
	v4, v6 := netip.MustParsePrefix(fmt.Sprintf("192.168.122.%d/24", n)), netip.MustParsePrefix(fmt.Sprintf("fd00:122::%d/64", n))
	labtest.Check(c.t, c.NodeA.Plug(guest, "virbr0", 1500, v4, v6), guest.Echo.Serve(8080))
	return guest
}

func TestForwardingKeepsAnAdvertisedDefaultRoute(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.shell(c.NodeA, "ip -6 route del default")
		labtest.Check(t, c.NodeA.SetSysctls("net.ipv6.conf.all.forwarding=0", "net.ipv6.conf.eth0.accept_ra=1"))
		learned := func() error {
			if route := c.shell(c.NodeA, "ip -6 route show default"); !strings.Contains(route, "proto ra") {
				return fmt.Errorf("no default route by advertisement: %q", route)
			}
			return nil
		}
		c.advertiseRouter()
		labtest.Eventually(t, learned)

		c.serve(c.NodeA, web("$b1"))
		labtest.Check(t, learned())
		c.expect(path{c.A1, "$1:80", "b1"})

		// It would expire unless later advertisements still count.
		c.shell(c.NodeA, "ip -6 route del default")
		c.advertiseRouter()
		labtest.Eventually(t, learned)
	})
}

// advertiseRouter announces the outside host as a default router to the LAN.
func (c cluster) advertiseRouter() {
	socket, err := c.Outside.ListenPacket("ip6:ipv6-icmp", "::")
	labtest.Check(c.t, err)
	defer socket.Close()
	link, err := c.Outside.Netlink.LinkByName(lab.Uplink)
	labtest.Check(c.t, err)
	advertisement := [16]byte{0: byte(ipv6.ICMPTypeRouterAdvertisement), 6: 0x07} // a lifetime of 1,792 s
	way := &ipv6.ControlMessage{HopLimit: 255, IfIndex: link.Attrs().Index}
	_, err = ipv6.NewPacketConn(socket).WriteTo(advertisement[:], way, &net.IPAddr{IP: net.IPv6linklocalallnodes})
	labtest.Check(c.t, err)
}

func TestHostWithNoDefaultRoute(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		for _, node := range []*lab.Host{c.NodeA, c.Master} {
			c.shell(node, "ip route del default; ip -6 route del default")
			c.expect(path{node, "$1:80", "unreachable"})
			c.serve(node, web("$b1")+plain(2, "$master"))
			c.expect(path{node, "$1:80", "b1"}, path{node, "$1:80/udp", "b1"}, path{node, "$2:8080", "master"}, path{node, "$9:80", "refused"})
		}
		c.expect(path{c.A1, "$1:80", "b1:8080/kept"}, path{c.A1, "$9:80", "refused"})
	})
}

func TestIPv6RangeIsRoutedOnlyWhereNoRouteCoversIt(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.serve(c.NodeA, web("$b1"))
		if route := c.shell(c.NodeA, "ip -6 route show fd00:21::/112"); route != "" {
			t.Errorf("beside a default route: got %s", route)
		}
		c.shell(c.NodeA, "ip -6 route del default")
		c.await(path{c.NodeA, "$1:80", "b1"})
	})
}

func TestRouteFollowsTheBridge(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.shell(c.Master, "ip route del default; ip -6 route del default")
		c.set(c.Master, `sync_period = "1h"`) // Only events can do it.
		c.serve(c.Master, web("$b1")+plain(2, `"172.20.10.194", "fd00:20:192::194"`))
		works := path{c.Master, "$1:80", "b1"}
		c.expect(works)

		for round := range 2 {
			labtest.Check(t, c.Master.AddBridge(lab.Bridge,
				netip.MustParsePrefix("172.20.10.193/26"), netip.MustParsePrefix("fd00:20:192::193/64")))
			c.awaitRoute(c.Master, lab.Bridge)
			c.await(works) // The bridge is still empty.

			pod, err := c.AddPod(c.Master, fmt.Sprint("m", round), 194)
			labtest.Check(t, err)
			c.await(path{pod, "$1:80", "b1:8080/kept"}, path{pod, "$2:8080", pod.Name + ":8080/rewritten"})

			c.shell(c.Master, "ip link del docker0")
			c.await(works)
		}
	})
}

func TestBridgeSetting(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		labtest.Check(t, c.NodeA.AddBridge("cni0"), c.NodeA.AddBridge("br7", netip.MustParsePrefix("172.20.77.1/24")))
		c.serve(c.NodeA, web("$b1"))
		c.awaitRoute(c.NodeA, "docker0") // cni0 would come first, but it has no address.

		c.set(c.NodeA, `bridge = "br7"`)
		c.awaitRoute(c.NodeA, "br7")

		c.set(c.NodeA, `bridge = "none"`)
		labtest.Stillproxy(t, c.NodeA, "reload")
		if route := c.shell(c.NodeA, "ip route show 172.21.0.0/16"); route != "" {
			t.Errorf("with no bridge wanted: got %s", route)
		}
		c.expect(path{c.NodeA, "$1:80", "b1"})
	})
}

func TestSysctlsThatStayAsTheyAre(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		const conntrackMax = "net.netfilter.nf_conntrack_max"
		before, err := c.NodeA.Sysctl(conntrackMax)
		labtest.Check(t, err)
		daemon := c.serve(c.NodeA, web("$b1"))
		_, err = daemon.WaitState("ok")
		labtest.Check(t, err)
		c.expectSysctl(c.NodeA, conntrackMax, before) // It is the machine's, and this is not its first namespace.
		for _, link := range []string{"all", "default", "lo", lab.Uplink, lab.Bridge, lab.Overlay} {
			c.expectSysctl(c.NodeA, "net/ipv4/conf/"+link+"/route_localnet", "0")
		}
	})
}

func TestIPv4OnlyHostNeedsNoIP6Tables(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		for _, tool := range []string{"ip6tables", "ip6tables-save", "ip6tables-restore"} {
			labtest.Check(t, os.Remove(c.NodeA.Path("bin", tool)))
		}
		c.NodeA.Setenv("PATH", c.NodeA.Path("bin"))
		labtest.Check(t, c.NodeA.WriteSettings(`service_cidr = "172.21.0.0/16"`))
		daemon := c.serve(c.NodeA, "[services.web]\ncluster_ip = \"172.21.1.1\"\nports = [8080]\nendpoints = [\"172.20.10.130\"]")
		_, err := daemon.WaitState("ok")
		labtest.Check(t, err)
		c.expect(path{c.A1, "172.21.1.1:8080", "b1:8080/kept"}) // The pod range is the bridge's subnet.
		labtest.Check(t, daemon.Stop())
		labtest.Stillproxy(t, c.NodeA, "cleanup")
	})
}
