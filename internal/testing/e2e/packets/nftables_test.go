package packets

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestAffinityHoldsManyClientsAndAFloodEndsOnlyThatOfNewOnes(t *testing.T) {
	nftablesCluster(t, func(t *testing.T, c cluster) {
		sticky := func(n int, endpoints string) string {
			return strings.Replace(plain(n, endpoints), "[8080]", `[8080, "53/udp"]`, 1) + "session_affinity = 'ClientIP'\n"
		}
		daemon := c.serve(c.NodeA, sticky(1, "$b1")+sticky(2, "$b1"))
		labtest.ManyClients(t, c.A2, "172.21.1.1:53", 65_000)
		c.expect(path{c.A1, "$1:8080", "b1"})
		if status := labtest.Stillproxy(t, c.NodeA, "status"); strings.Contains(status, "is full") {
			t.Errorf("with room for every client the status is\n%s", status)
		}
		labtest.ManyClients(t, c.A2, "172.21.1.1:53", 75_000)
		c.expect(path{c.A2, "$1:8080", "b1"}, path{c.A2, "$2:8080", "b1"})
		labtest.Eventually(t, func() error {
			status := c.NodeA.Stillproxy("status").Stdout
			if !strings.Contains(status, "service default/s1: a session affinity set is full") || strings.Contains(status, "s2: a session") {
				return fmt.Errorf("the status is\n%s", status)
			}
			return nil
		})
		daemon.Kill()
		c.serve(c.NodeA, sticky(1, "$b1, $b2{weight = 1000}")+sticky(2, "$b1, $b2{weight = 1000}"))
		c.expect(path{c.A1, "$1:8080", "b1"}, path{c.A2, "$2:8080", "b1"})

		// All of these clients are written again for another timeout, and are deleted when their endpoint comes back.
		// A crowd keeps every set of clients in use meanwhile.
		longer := "session_affinity_timeout = '4h'\n"
		longer += "[services.crowd]\ncluster_ip = '172.21.9.9'\nports = 80\nsession_affinity = 'ClientIP'\nendpoints = ["
		for port := range 1000 {
			longer += fmt.Sprintf("'172.20.10.131:%d', ", 1+port)
		}
		longer += "]"
		c.change(c.NodeA, sticky(1, "$b1, $b2{weight = 1000}")+longer)
		c.expect(path{c.A1, "$1:8080", "b1"})
		c.change(c.NodeA, sticky(1, "$b2")+longer)
		c.expect(path{c.A1, "$1:8080", "b2"})
		c.change(c.NodeA, sticky(1, "$b1{weight = 1000}, $b2")+longer)
		c.expect(path{c.A1, "$1:8080", "b2"})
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
			ruleset := c.shell(c.NodeA, "nft list ruleset")
			if found := regexp.MustCompile(`66 \. 0x\w+ timeout `+timeout+" ").FindAllString(ruleset, -1); len(found) != 2 {
				t.Errorf("with a timeout of %s the client is in %q of\n%s", timeout, found, ruleset)
			}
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
