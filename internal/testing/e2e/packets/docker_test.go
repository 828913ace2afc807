package packets

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// dockerRules are the filter rules of Docker's releases: once, and for each BRIDGE.
var dockerRules = map[string]struct{ once, each string }{
	"17.06 to 27": {`
		-N DOCKER-ISOLATION-STAGE-1
		-N DOCKER-ISOLATION-STAGE-2`, `
		-A DOCKER-ISOLATION-STAGE-1 -i BRIDGE ! -o BRIDGE -j DOCKER-ISOLATION-STAGE-2
		-A DOCKER-ISOLATION-STAGE-2 -o BRIDGE -j DROP
		-I FORWARD -i BRIDGE -j ACCEPT
		-I FORWARD -o BRIDGE -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
		-D FORWARD -j DOCKER-ISOLATION-STAGE-1 || true
		-I FORWARD -j DOCKER-ISOLATION-STAGE-1`},
	"28": {`
		-N DOCKER-FORWARD
		-I FORWARD -j DOCKER-FORWARD`, `
		-I DOCKER-FORWARD ! -i BRIDGE -o BRIDGE -j DROP
		-I DOCKER-FORWARD -o BRIDGE -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
		-A DOCKER-FORWARD -i BRIDGE -j ACCEPT`},
}

// composeUp makes the network 172.N.0.0/16 on node-a, with containers at .2 and .3.
func (c cluster) composeUp(release string, n int) (containers []*lab.Host) {
	bridge := fmt.Sprintf("br-%012x", n)
	at := func(last int) []netip.Prefix {
		return []netip.Prefix{
			netip.MustParsePrefix(fmt.Sprintf("172.%d.0.%d/16", n, last)), netip.MustParsePrefix(fmt.Sprintf("fd00:%d::%d/64", n, last)),
		}
	}
	labtest.Check(c.t, c.NodeA.AddBridge(bridge, at(1)...))
	for _, last := range []int{2, 3} {
		h := c.newMachine(fmt.Sprintf("c%d-%d", n, last))
		labtest.Check(c.t, c.NodeA.Plug(h, bridge, 1450, at(last)...))
		c.shell(h, fmt.Sprintf("ip route add default via %s; ip route add default via %s", at(1)[0].Addr(), at(1)[1].Addr()))
		if release == "28" {
			c.shell(c.NodeA, fmt.Sprintf("iptables -w -t raw -A PREROUTING -d %s ! -i %s -j DROP", at(last)[0].Addr(), bridge))
		}
		containers = append(containers, h)
	}
	c.iptables(c.NodeA, strings.ReplaceAll(dockerRules[release].each, "BRIDGE", bridge)+`
		-D FORWARD -j DOCKER-USER
		-I FORWARD -j DOCKER-USER`)
	return containers
}

// The networks have no masquerading rules of Docker's, so nothing here counts on those.
func TestContainersOnDockerNetworks(t *testing.T) {
	t.Parallel()
	for release, rules := range dockerRules {
		t.Run(release, func(t *testing.T) {
			eachCluster(t, func(t *testing.T, c cluster) {
				c.iptables(c.NodeA, "-P FORWARD DROP"+rules.once+`
					-N DOCKER-USER
					-A DOCKER-USER -p tcp --dport 8443 -j DROP
					-I FORWARD -j DOCKER-USER
					-N POLICY
					-A POLICY -p tcp --dport 9000 -j DROP
					-A FORWARD -j POLICY`)
				c.set(c.NodeA, "[dns]\naddress = \"172.21.0.10\"\nupstream = \"10.62.66.1\"")
				first := c.composeUp(release, 18)
				labtest.Check(t, first[0].Echo.Serve(8443))
				c.serve(c.NodeA, web(`"172.18.0.2", "fd00:18::2"`)+plain(2, "$b1")+`
					[services.local]
					cluster_ip = [$3]
					ports = [8080, 8443]
					internal_traffic_policy = "Local"
					endpoints = ["172.18.0.2", "fd00:18::2"]
					[services.policed]
					cluster_ip = [$4]
					ports = [{ port = 9000, node_port = 30900 }]
					endpoints = [$b1]`+"\n"+plain(5, `"172.19.0.2", "fd00:19::2"`))
				later := c.composeUp(release, 19)
				c.await(path{later[0], "$1:80", "c18-2"}, path{later[0], "$5:8080", "c19-2"})
				c.expect(
					path{first[0], "$1:80", "c18-2:8080/rewritten"},
					path{first[1], "$1:80", "c18-2:8080/kept"},
					path{first[1], "172.18.0.2:8080", "c18-2"},
					path{later[1], "$1:80/udp", "c18-2"},
					path{later[1], "$node-a:30080", "c18-2"},
					path{later[1], "$3:8080", "c18-2"},
					path{later[1], "$2:8080", "b1:8080/rewritten"},
					path{c.Outside, "$node-a:30080", "c18-2"},
					path{later[1], "$3:8443", "timeout"},
					path{c.Outside, "$node-a:30900", "timeout"},
					path{later[1], "172.18.0.2:8080", "timeout"},
					path{later[1], "[fd00:18::2]:8080", "timeout"},
				)
				labtest.Eventually(t, func() error { return resolves(later[1], "udp", "web.default.svc.cluster.local.", "172.21.1.1") })
				labtest.Stillproxy(t, c.NodeA, "reload")
				labtest.Stillproxy(t, c.NodeA, "diff")
				if report := c.NodeA.Stillproxy("doctor").Stdout; strings.Contains(report, "DOCKER-FORWARD") || strings.Contains(report, "ISOLATION") {
					t.Errorf("doctor blames Docker's isolation:\n%s", report)
				}
				c.expectText("explain", labtest.Stillproxy(t, c.NodeA, "explain", "--from", "172.19.0.3", "172.21.1.1:80"), "masqueraded")
			})
		})
	}
}
