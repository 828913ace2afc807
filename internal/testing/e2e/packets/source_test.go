package packets

import (
	"fmt"
	"net/netip"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestPodKeepsItsSourceUnlessMasqueradeAll(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.serve(c.NodeA, web("$a2, $b1"))
		c.expect(
			path{c.A1, "$1:80", "a2:8080/kept b1:8080/kept"},
			path{c.A1, "$1:80/udp", "a2:8080/kept b1:8080/kept"},
		)
		c.set(c.NodeA, "masquerade_all = true")
		labtest.Stillproxy(t, c.NodeA, "reload")
		c.expect(
			path{c.A1, "$1:80", "a2:8080/rewritten b1:8080/rewritten"},
			path{c.A1, "$1:80/udp", "a2:8080/rewritten b1:8080/rewritten"},
			path{c.A1, "$b1:8080", "b1:8080/kept"},
		)
	})
}

func TestHostAndOutsideClientsAreMasqueraded(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		_, err := c.AddHost("db", 50)
		labtest.Check(t, err)
		c.routeFromOutside()
		c.shell(c.NodeA, "iptables -t nat -F POSTROUTING") // The overlay's rule would hide a fault.
		c.serve(c.NodeA, web("$a2, $b1")+plain(2, "$db"))
		const both = "a2:8080/rewritten b1:8080/rewritten"
		c.expect(
			path{c.Outside, "$1:80", both},
			path{c.Outside, "$1:80/udp", both},
			path{c.Outside, "$x1:80", both},
			path{c.Outside, "$node-a:30080", both},
			path{c.Outside, "$node-a:30080/udp", both},
			path{c.Outside, "$2:8080", "db:8080/rewritten"},
			path{c.NodeA, "$1:80", "a2 b1"},
			path{c.NodeA, "$1:80/udp", "a2 b1"},
			path{c.NodeA, "$2:8080", "db"},
		)
		// A host on the LAN cannot answer the bridge's address, though it lies in the pod range.
		fromBridge := []netip.Addr{netip.MustParseAddr("172.20.10.65"), netip.MustParseAddr("fd00:20:64::65")}
		for i, f := range c.to("$2:8080") {
			labtest.Expect(t, c.NodeA, f.From(fromBridge[i]), "db:8080/rewritten")
		}
	})
}

func TestEndpointReachesItselfThroughItsService(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.serve(c.NodeA, web("$a1, $a2")+plain(2, `"172.20.10.68", "fd00:20:64::68"`))
		c.expect(
			path{c.A1, "$1:80", "a1:8080/rewritten a2:8080/kept"},
			path{c.A2, "$1:80/udp", "a1:8080/kept a2:8080/rewritten"},
			path{c.A1, "$node-a:30080", "a1:8080/rewritten a2:8080/rewritten"},
		)
		late, err := c.AddPod(c.NodeA, "a3", 68)
		labtest.Check(t, err)
		c.await(path{late, "$2:8080", "a3:8080/rewritten"})
		for _, port := range []string{"veth-a1", "veth-a3"} {
			c.expectText(port, c.shell(c.NodeA, "ip -d link show "+port), "hairpin on")
		}
	})
}

func TestMarkIsOneBitAndGoesBeforeEncapsulation(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.set(c.NodeA, "masquerade_bit = 5")
		// Service packets come with every other bit set, 14 too, and the overlay's must still have them.
		c.shell(c.NodeA, `
			iptables -t mangle -A OUTPUT -d 172.21.0.0/16 -j MARK --set-mark 0xffffffdf
			iptables -t mangle -A PREROUTING -p tcp --dport 30080 -j MARK --set-mark 0xffffffdf
			vxlan="iptables -t mangle -A POSTROUTING -p udp --dport 8472 -m comment --comment"
			$vxlan all
			$vxlan intact -m mark --mark 0xffffffdf`)
		c.serve(c.NodeA, web("$b1"))
		c.expect(path{c.NodeA, "172.21.1.1:80", "b1"}, path{c.Outside, "10.62.66.223:30080", "b1"})
		// A flow's last packet may pass between the two readings. One with a wrong mark shows for ever.
		labtest.Eventually(t, func() error {
			if intact, all := c.counted(c.NodeA, "intact"), c.counted(c.NodeA, "all"); all == 0 || intact != all {
				return fmt.Errorf("%d of %d overlay packets carry the mark that they came with", intact, all)
			}
			return nil
		})

		if c.NodeA.Backend == lab.Native {
			c.expectText("the table", c.shell(c.NodeA, "nft list table ip stillproxy"), "ct mark | 0x00000020")
			return
		}
		rules := c.shell(c.NodeA, "iptables-save -t nat; ip6tables-save -t nat")
		c.expectText("the nat table", rules, "0x20/0x20")
	})
}

func TestAllowFromGuardsEveryAddress(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		friend, err := c.AddHost("friend", 50)
		labtest.Check(t, err)
		c.routeFromOutside()
		c.serve(c.NodeA, web("$b1")+`
			load_balancer_ips = [$x2]
			allow_from = ["172.20.10.66/32", "fd00:20:64::66/128", "10.62.66.50/32", "fd00:62::50/128"]`)
		paths := []path{
			{friend, "$node-a:30080", "b1"},
			// The overlay masquerades this pod's IPv4 packets, so node-a sees node-b's address.
			{c.B2, "10.62.66.223:30080", "timeout"},
		}
		for _, target := range []string{"$1:80", "$1:80/udp", "$x1:80", "$x2:80", "$node-a:30080", "$node-a:30080/udp"} {
			paths = append(paths,
				path{c.A1, target, "b1"}, path{c.NodeA, target, "b1"},
				path{c.A2, target, "timeout"}, path{c.Outside, target, "timeout"})
		}
		c.expect(paths...)

		// A list with ranges of one family only lets nobody of the other family in.
		c.change(c.NodeA, web("$b1")+`allow_from = "10.62.66.224/32"`)
		c.expect(
			path{c.B2, "10.62.66.223:30080", "b1"},
			path{c.A1, "$1:80", "timeout"},
			path{c.NodeA, "$1:80", "b1"},
		)
	})
}

func TestSourceRangesGuardOnlyLoadBalancerIPs(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.routeFromOutside()
		c.serve(c.NodeA, web("$b1")+`
			load_balancer_ips = [$x2]
			load_balancer_source_ranges = ["10.62.66.2/32", "fd00:20:64::66/128"]`)
		labtest.Expect(t, c.Outside, lab.TCP("192.0.2.2:80").From(lab.OutsideIP2), "b1")
		c.expect(
			path{c.A1, "[2001:db8::2]:80", "b1"},
			path{c.A2, "$x2:80", "timeout"},
			path{c.Outside, "$x2:80", "timeout"},
			path{c.Outside, "$x1:80", "b1"},
			path{c.Outside, "$node-a:30080", "b1"},
			path{c.A2, "$1:80", "b1"},
		)
	})
}
