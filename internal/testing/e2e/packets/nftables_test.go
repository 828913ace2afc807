package packets

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestAffinityHoldsManyClientsAndAFullSetStillConnects(t *testing.T) {
	nftablesCluster(t, func(t *testing.T, c cluster) {
		const sticky, set = "session_affinity = 'ClientIP'\n", "ip stillproxy clients/default/s1/172.20.10.130"
		fill := func(from, to int) {
			var script strings.Builder
			for i := from; i < to; i++ {
				fmt.Fprintf(&script, "%s timeout 1h,", netip.AddrFrom4([4]byte{100, 64, byte(i >> 8), byte(i)}))
			}
			labtest.Check(t, c.NodeA.WriteSource(".clients", "add element "+set+" { "+script.String()+" }\n"))
			c.shell(c.NodeA, "nft -f "+c.NodeA.SourceDir()+"/.clients")
		}
		daemon := c.serve(c.NodeA, plain(1, "$b1")+sticky)
		c.expect(path{c.A1, "$1:8080", "b1"})
		fill(1, 1<<16)
		daemon.Kill()
		c.write(c.NodeA, plain(1, "$b1, $b2{weight = 1000}")+sticky)
		labtest.Start(t, c.NodeA)
		c.expect(path{c.A1, "$1:8080", "b1"})
		if status := labtest.Stillproxy(t, c.NodeA, "status"); strings.Contains(status, "is full") {
			t.Errorf("with room for every client the status is\n%s", status)
		}
		c.change(c.NodeA, plain(1, "$b1")+sticky+"session_affinity_timeout = '2h'")
		c.expect(path{c.A2, "$1:8080", "b1"})
		labtest.Eventually(t, func() error {
			if status := c.NodeA.Stillproxy("status").Stdout; !strings.Contains(status, "service default/s1: a session affinity set is full") {
				return fmt.Errorf("the status is\n%s", status)
			}
			return nil
		})
	})
}

// Each size stands at an edge of how endpoints are picked: in slots, in one chain, or in a tree.
func TestEveryEndpointOfALargeServiceGetsItsShare(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		const each = 40
		daemon := c.serve(c.NodeA, "")
		for _, n := range []int{3, 16, 17, 70} {
			var endpoints []string
			for port := range uint16(n) {
				if port >= uint16(map[int]int{16: 3, 17: 16, 70: 17}[n]) {
					labtest.Check(t, c.B1.Echo.Serve(10000+port))
				}
				endpoints = append(endpoints, fmt.Sprintf(`"%s:%d"`, c.B1.IP, 10000+port))
			}
			c.change(c.NodeA, "[services.s]\ncluster_ip = '172.21.1.1'\nports = 80\nendpoints = ["+strings.Join(endpoints, ", ")+"]")
			got := map[uint16]int{}
			for range each * n {
				got[c.A1.Ask(lab.TCP("172.21.1.1:80")).Port]++
			}
			for port := range uint16(n) {
				// Less than one run in a million falls outside.
				if share := got[10000+port]; share < 8 || share > 90 {
					t.Fatalf("of %d endpoints, number %d got %d connections where %d are due\n%s", n, port, share, each, daemon.Log())
				}
			}
		}
	})
}

// The kernel refuses to load a client that has longer left than its timeout, and with it the host's whole firewall.
func TestRulesetLoadsAgainAfterTheAffinityTimeoutChanges(t *testing.T) {
	nftablesCluster(t, func(t *testing.T, c cluster) {
		const sticky = "session_affinity = 'ClientIP'\nsession_affinity_timeout = "
		expectKept := func(timeout string) {
			c.expect(path{c.A1, "$1:8080", "b1"})
			c.expectText("the ruleset", c.shell(c.NodeA, "nft list ruleset"), "172.20.10.66 timeout "+timeout+" ", "::66 timeout "+timeout+" ")
			c.shell(c.NodeA, "nft list ruleset | unshare --net nft -f -")
		}
		daemon := c.serve(c.NodeA, plain(1, "$b1")+sticky+"'10m'")
		expectKept("10m")
		c.change(c.NodeA, plain(1, "$b1, $b2{weight = 1000}")+sticky+"'1h'")
		expectKept("1h")
		daemon.Kill()
		c.serve(c.NodeA, plain(1, "$b1, $b2{weight = 1000}")+sticky+"'2h'")
		expectKept("2h")
	})
}
