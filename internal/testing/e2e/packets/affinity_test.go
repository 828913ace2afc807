package packets

import (
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"testing"

	"stillproxy/internal/plan"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/render"
	"stillproxy/services"
)

// stickyServices returns twelve services with affinity at $1 to $12, so that one client is assigned often.
// In body, %[1]d is a service's number.
func stickyServices(body string) string {
	var text strings.Builder
	for n := 1; n <= 12; n++ {
		fmt.Fprintf(&text, "[services.s%[1]d]\ncluster_ip = [$%[1]d]\nsession_affinity = 'ClientIP'\n"+body+"\n", n)
	}
	return text.String()
}

// dialSticky has a client dial the targets of each such service in turn, in both
// families, and hands on the answers. In a target, %d is the service's number.
func (c cluster) dialSticky(client *lab.Host, targets []string, right func(got []lab.Answer) bool) {
	c.t.Helper()
	for n := 1; n <= 12; n++ {
		for family := range 2 {
			var got []lab.Answer
			for _, target := range targets {
				answer := client.Ask(c.to(fmt.Sprintf(target, n))[family])
				labtest.Check(c.t, answer.Err)
				got = append(got, answer)
			}
			if !right(got) {
				c.t.Fatalf("%q of service %d gave %v", targets, n, got)
			}
		}
	}
}

func oneBackend(got []lab.Answer) bool {
	for _, answer := range got {
		if answer.Backend != got[0].Backend {
			return false
		}
	}
	return true
}

func TestAffinitySpansPortsRangesAndProtocols(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.serve(c.NodeA, stickyServices(`ports = [{ port = 21, target_port = 8080 }, "9000-9001", "8080/udp"]
			external_ips = [$x%[1]d]
			endpoints = [$a2, $b1, $b2]`))
		c.dialSticky(c.A1, []string{"$%d:21", "$%d:9000", "$%d:8080/udp", "$x%d:9001", "$%d:21"}, oneBackend)
	})
}

func TestAffinityOutlastsAChangeOfPorts(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.serve(c.NodeA, plain(1, "$b1")+"session_affinity = 'ClientIP'")
		c.expect(path{c.A1, "$1:8080", "b1"})
		other := strings.Replace(plain(1, "$b1, $b2{weight = 1000}"), "[8080]", "[8443, 9000]", 1)
		c.change(c.NodeA, other+"session_affinity = 'ClientIP'")
		c.expect(path{c.A1, "$1:9000", "b1"}, path{c.A1, "$1:8443", "b1"})
	})
}

func TestEndpointThatComesBackDoesNotTakeItsClientsBack(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		const sticky = "session_affinity = 'ClientIP'"
		c.serve(c.NodeA, plain(1, "$b1")+sticky)
		c.expect(path{c.A1, "$1:8080", "b1"})
		c.change(c.NodeA, plain(1, "$b2")+sticky)
		c.expect(path{c.A1, "$1:8080", "b2"})
		c.change(c.NodeA, plain(1, "$b1{weight = 1000}, $b2")+sticky)
		c.expect(path{c.A1, "$1:8080", "b2"})
	})
}

func TestPortThatItsEndpointLacksDoesNotMoveAClient(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.serve(c.NodeA, stickyServices(`ports = [{ name = "a", port = 8080 }, { name = "b", port = 8443 }, { name = "c", port = 9000 }]
			endpoints = [$a2, $b1, $b2{weight = 2, ports.a = 8080, ports.c = 9001}]`))
		c.dialSticky(c.A1, []string{"$%d:8080", "$%d:8443", "$%d:8080", "$%d:9000", "$%d:8443"}, func(got []lab.Answer) bool {
			first, second := got[0].Backend, got[1].Backend
			return got[2].Backend == first && got[3].Backend == first && got[4].Backend == second &&
				(second == first) == (first != "b2")
		})
	})
}

func TestAffinityUnderALocalPolicy(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.routeFromOutside()
		c.serve(c.NodeA, stickyServices(`ports = [8080, 9000]
			external_ips = [$x%[1]d]
			external_traffic_policy = "Local"
			endpoints = [$a1, $a2, $b1{weight = 2}]`))
		targets := []string{"$%d:8080", "$x%d:8080", "$x%d:9000", "$%d:9000", "$%d:8080"}
		c.dialSticky(c.Outside, targets, func(got []lab.Answer) bool {
			anywhere, local := got[0].Backend, got[1].Backend
			return local != "b1" && (local == anywhere || anywhere == "b1") &&
				got[2].Backend == local && got[3].Backend == anywhere && got[4].Backend == anywhere
		})
	})
}

func TestAffinityTellsServersAtOneAddressApart(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.serve(c.NodeA, plain(1, "$b1"))
		for _, test := range []struct {
			body    string
			targets []string
			next    map[uint16]uint16 // by the port that answered first
		}{
			{
				"ports = 1\nendpoints = [$b1{port = 8080}, $b1{port = 9000}]",
				[]string{"$%d:1", "$%d:1"}, map[uint16]uint16{8080: 8080, 9000: 9000},
			},
			{
				`ports = [{ name = "a", port = 1 }, { name = "b", port = 2 }]
				endpoints = [$b1{ports.a = 8080, ports.b = 9001}, $b1{ports.a = 9000, ports.b = 8443}]`,
				[]string{"$%d:1", "$%d:2"}, map[uint16]uint16{8080: 9001, 9000: 8443},
			},
		} {
			c.change(c.NodeA, stickyServices(test.body))
			seen := map[uint16]bool{}
			c.dialSticky(c.A1, test.targets, func(got []lab.Answer) bool {
				seen[got[0].Port] = true
				return got[1].Port == test.next[got[0].Port]
			})
			if len(seen) != 2 {
				t.Errorf("only %v got clients of\n%s", seen, test.body)
			}
		}
	})
}

// The rules are turned into those of a release that remembered clients for each port.
func TestClientsOfListsForEachPortAreTakenOver(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		const affinity, to = "session_affinity = 'ClientIP'\n", "172.21.1.1:8080"
		c.serve(c.NodeA, plain(1, "$b1")+affinity).Kill()
		if _, err := c.NodeA.Output("nft", "list", "table", "ip", "stillproxy"); err == nil {
			labtest.Check(t, c.NodeA.Feed(`delete table ip stillproxy
				table ip stillproxy {
					set clients/default/s1/tcp/172.20.10.130_8080 {
						type ipv4_addr; size 65536; flags dynamic,timeout; timeout 3h; elements = { 172.20.10.66 }
					}
				}
				`, "nft", "-f", "-"))
		} else {
			target := plan.Target{Address: netip.AddrPortFrom(c.B1.IP, 8080)}
			old := render.PortAffinityList(services.Name{Namespace: "default", Name: "s1"}, &plan.Port{}, target)
			rules := regexp.MustCompile(`--name \S+`).ReplaceAllString(c.shell(c.NodeA, "iptables-save -t nat"), "--name "+old)
			labtest.Check(t, c.NodeA.Feed(rules, "iptables-restore"))
			c.expect(path{c.A1, to, "b1"})
		}
		c.serve(c.NodeA, plain(1, "$b1, $b2{weight = 1000}")+affinity)
		c.expect(path{c.A1, to, "b1"})
	})
}
