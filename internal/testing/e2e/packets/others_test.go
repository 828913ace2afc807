package packets

import (
	"slices"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// addOtherPrograms gives node-a rules and routes like Docker's and an operator's.
func (c cluster) addOtherPrograms() {
	c.iptables(c.NodeA, `
		-t nat -N DOCKER
		-t nat -A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
		-t nat -A OUTPUT -m addrtype --dst-type LOCAL -j DOCKER
		-t nat -N KUBE-MARK-DROP
		-t nat -N STILLNESS
		-t mangle -A PREROUTING -p tcp --dport 179 -j MARK --set-mark 1
		-N DOCKER-USER
		-A DOCKER-USER -j RETURN
		-A FORWARD -j DOCKER-USER
		-A INPUT -p udp --dport 9 -m comment --comment "not stillproxy's" -j DROP
		-A INPUT -p udp --dport 9001 -m comment --comment counter
		-P FORWARD DROP`)
	c.shell(c.NodeA, `
		ip route add 198.51.100.0/24 via 10.62.66.1
		ip route add 172.21.200.0/24 via 10.62.66.1
		ip -6 route del default`)
}

func TestCleanupLeavesTheHostAsItWas(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.addOtherPrograms()
		c.set(c.NodeA, "[dns]\naddress = \"172.21.0.10\"\nupstream = \"10.62.66.1\"")
		for _, node := range []*lab.Host{c.NodeA, c.Master} {
			before := c.kernel(node)
			daemon := c.serve(node, plain(2, "")+web("$a2, $b1")+"session_affinity = \"ClientIP\"\nallow_from = \"172.20.0.0/16\"")
			c.expect(path{node, "$2:8080", "refused"})
			daemon.Kill()
			for range 2 { // The second finds nothing to do.
				labtest.Stillproxy(t, node, "cleanup")
				if after := c.kernel(node); after != before {
					t.Errorf("%s before:\n%s\nafter:\n%s", node.Name, before, after)
				}
			}
		}
	})
}

func TestOtherProgramsRulesAndRoutesAreUntouched(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.addOtherPrograms()
		labtest.Check(t, c.NodeA.Echo.Serve(9001))
		c.expect(path{c.Outside, "$node-a:9001/udp", "node-a"})
		before, packets := c.kernel(c.NodeA), c.counted(c.NodeA, "counter")

		c.serve(c.NodeA, web("$a2, $b1"))
		c.change(c.NodeA, web("$b2")+plain(2, "$a2"))
		c.expect(path{c.A1, "$1:80", "b2"}, path{c.A1, "$2:8080", "a2"})

		ours := func(line string) bool {
			return strings.Contains(line, "STILL-") || strings.HasSuffix(line, " stillproxy\n") || strings.HasPrefix(line, "172.21.0.0/16 ") || strings.HasPrefix(line, "fd00:21::/112 ")
		}
		if after := strings.Join(slices.DeleteFunc(slices.Collect(strings.Lines(c.kernel(c.NodeA))), ours), ""); after != before {
			t.Errorf("before:\n%s\nafter, without stillproxy's own:\n%s", before, after)
		}
		if after := c.counted(c.NodeA, "counter"); packets == 0 || after != packets {
			t.Errorf("another's counter went from %d to %d", packets, after)
		}
	})
}

func TestOtherProgramsFlowsAreUntouched(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		// Once its rule is gone, each of these flows lives by its conntrack entry alone. They resemble
		// the service's own: by the endpoint, and by the node port's number on an address elsewhere.
		c.routeFromOutside()
		c.shell(c.NodeA, `
			iptables -t nat -A PREROUTING -p udp -j DNAT --to 172.20.10.66:8080
			ip6tables -t nat -A PREROUTING -p udp -j DNAT --to [fd00:20:64::66]:8080`)
		foreign := held{t, map[string]*lab.Conn{}}
		for _, f := range slices.Concat(c.to("$node-a:5353/udp"), c.to("$x9:30080/udp"), c.to("$x1:81/udp")) {
			foreign.conns[f.String()] = labtest.Hold(t, c.Outside, f)
		}
		labtest.Check(t, c.NodeA.SetSysctls("net.netfilter.nf_conntrack_udp_timeout=900"))
		foreign.expect("at first", "a1")
		c.iptables(c.NodeA, "-t nat -A OUTPUT -p udp --dport 9 -j REDIRECT\n-t nat -F PREROUTING")

		daemon := c.serve(c.NodeA, web("$a1"))
		c.change(c.NodeA, web("$a2"))
		c.change(c.NodeA, plain(2, "$a2"))
		labtest.Check(t, daemon.Stop())
		labtest.Stillproxy(t, c.NodeA, "cleanup")
		foreign.expect("in the end", "a1")
	})
}

func TestAnothersRouteForTheRangeIsLeftAndReported(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.shell(c.NodeA, "ip route add 172.21.0.0/16 via 10.62.66.1")
		before := c.shell(c.NodeA, "ip route")
		expectSameRoutes := func() {
			t.Helper()
			if after := c.shell(c.NodeA, "ip route"); after != before {
				t.Errorf("before:\n%s\nafter:\n%s", before, after)
			}
		}
		daemon := c.serve(c.NodeA, web("$b1"))
		c.expect(path{c.NodeA, "$1:80", "b1"}, path{c.A1, "$1:80", "b1"})
		expectSameRoutes()
		c.expectText("the status", c.NodeA.Stillproxy("status").Stdout, "172.21.0.0/16", "route")

		labtest.Check(t, daemon.Stop())
		labtest.Stillproxy(t, c.NodeA, "cleanup")
		expectSameRoutes()
	})
}
