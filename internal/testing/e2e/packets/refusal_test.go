package packets

import (
	"fmt"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestPortWithNoEndpointIsRefusedAtEveryAddress(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.routeFromOutside()
		labtest.Check(t, c.NodeA.Echo.Serve(30080)) // A local listener must not get the flows instead.
		c.serve(c.NodeA, web("")+"load_balancer_ips = [$x2]")
		clients := []*lab.Host{c.A1, c.NodeA, c.Outside}
		everywhere := func(protocol string) (paths []path) {
			for _, client := range clients {
				for _, target := range []string{"$1:80", "$x1:80", "$x2:80", "$node-a:30080"} {
					paths = append(paths, path{client, target + protocol, "refused"})
				}
			}
			return paths
		}
		labtest.Check(t, c.NodeA.LiftICMPLimits())
		c.expect(everywhere("/udp")...)

		// With ICMP errors kept from the clients, only a reset can refuse.
		for _, client := range clients {
			c.shell(client, `
				iptables -w -t raw -A PREROUTING -p icmp --icmp-type destination-unreachable -j DROP
				ip6tables -w -t raw -A PREROUTING -p icmpv6 --icmpv6-type destination-unreachable -j DROP`)
		}
		c.expect(everywhere("")...)
	})
}

func TestRefusedNodePortStillServesAsASourcePort(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.serve(c.NodeA, web(""))
		for _, f := range append(c.to("$master:8080"), c.to("$master:8080/udp")...) {
			if got := c.NodeA.Ask(f.FromPort(30080)); got.Backend != "master" {
				t.Errorf("%s from port 30080: got %s", f, got)
			}
		}
	})
}

func TestUnusedServiceAddressIsRefusedAndStaysOnTheHost(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		for _, neighbour := range []*lab.Host{c.Outside, c.A2} {
			c.shell(neighbour, `
				iptables -t raw -A PREROUTING -d 172.21.0.0/16 -m comment --comment leaked
				ip6tables -t raw -A PREROUTING -d fd00:21::/112 -m comment --comment leaked`)
		}
		for _, node := range []*lab.Host{c.NodeA, c.Master} {
			labtest.Check(t, node.LiftICMPLimits())
			c.serve(node, plain(1, "$b1"))
		}
		var paths []path
		for _, client := range []*lab.Host{c.A1, c.NodeA, c.Master} {
			for _, target := range []string{"$9:8080", "$9:8080/udp", "$1:8081", "$1:8080/udp"} {
				paths = append(paths, path{client, target, "refused"})
			}
		}
		c.expect(paths...)
		if leaked := c.counted(c.Outside, "leaked") + c.counted(c.A2, "leaked"); leaked > 0 {
			t.Errorf("%d packets for the service range left their node", leaked)
		}
	})
}

// The service route leads out of the bridge that a pod's packet came in by, which invites a
// redirect. In IPv4 that uses up the ICMP rate limit, and in IPv6 it leads the pod astray.
func TestNoRedirectIsSentForAServiceRange(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.shell(c.NodeA, "ip -6 route del default")
		c.shell(c.A1, `
			iptables -t raw -A PREROUTING -p icmp --icmp-type redirect -m comment --comment redirect
			ip6tables -t raw -A PREROUTING -p icmpv6 --icmpv6-type redirect -m comment --comment redirect`)
		c.serve(c.NodeA, web("")+plain(2, "$a2, $b1"))
		c.expect(path{c.A1, "$1:80", "refused"}, path{c.A1, "$9:80", "refused"}, path{c.A1, "$2:8080", "a2 b1"})
		c.expect(path{c.A1, "172.21.1.1:80/udp", "refused"})
		// IPv6 charges a redirect to the rate limit before any rule can drop it, so a refusal may have to wait.
		// The flows go one at a time, as the limit may never have room for two.
		labtest.Eventually(t, func() error {
			if got := c.A1.Ask(lab.UDP("[fd00:21::1]:80").Within(time.Second)); got.Outcome != lab.Refused {
				return fmt.Errorf("UDP in IPv6: got %s, want a refusal", got)
			}
			return nil
		})

		c.change(c.NodeA, web("$b1"))
		c.expect(path{c.A1, "$1:80", "b1"})
		if redirects := c.counted(c.A1, "redirect"); redirects > 0 {
			t.Errorf("the pod got %d redirects", redirects)
		}
	})
}
