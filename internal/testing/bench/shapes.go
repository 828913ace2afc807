package main

import (
	"fmt"
	"net/netip"
	"strings"

	"stillproxy/internal/testing/lab"
)

// shape is one kind of input. It is measured at its large size, and at a tenth of that.
type shape struct {
	name, title string
	large       int
	build       func(c *catalog, n int)
}

// ownName is the node_name in every shape.
const ownName = "node-0"

// shapes begins with the one that the others are compared with.
var shapes = []shape{
	{"plain", "plain", 2000, with()},
	{"affinity", "`ClientIP` affinity", 2000, with(key(`session_affinity = "ClientIP"`))},
	{"allow-same", "50 ranges in `allow_from`, one list", 2000, sameRanges},
	{"allow-each", "50 ranges, a list for each", 2000, with(ownRanges)},
	{"endpoints", "17 endpoints", 2000, func(c *catalog, n int) {
		for range n {
			c.add(c.around(17))
		}
	}},
	{"weights", "weights", 2000, with(weights)},
	{"dual", "dual stack", 2000, with(dualStack)},
	{"external", "node ports and external IPs", 2000, with(nodePort, (*catalog).expose)},
	{"local", "`Local` policies", 2000, with(nodePort, localPolicies)},
	{"round-robin", "`round_robin`", 2000, with(key(`balance = "round_robin"`))},
	{"source", "`balance = \"source\"`", 2000, with(key(`balance = "source"`))},
	{"client", "the same, keeping the client's address", 2000,
		with((*catalog).expose, key(`balance = "source"`), key(`source_address = "client"`))},
	{"source-list", "a list in `source_address`", 2000, with((*catalog).expose, sourceList)},
	{"checks", "failing health checks", 2000, with(failingCheck)},
	{"port-ranges", "port ranges", 2000, with(portRange)},
	{"overrides", "5,000 services and pattern overrides", 5000, overrides},
	{"maintenance", "2,000 `maintenance` entries", 2000, maintenance},
	{"wide", "one service of 20,000 endpoints", 20_000, func(c *catalog, n int) { c.add(n) }},
	{"ports", "one service of 3,000 ports", 3000, manyPorts},
	{"files", "10,000 files", 10_000, func(c *catalog, n int) {
		with()(c, n)
		c.perFile = 1
	}},
}

type trait func(c *catalog, s *service)

// with builds services of about 5 endpoints.
func with(traits ...trait) func(*catalog, int) {
	return func(c *catalog, n int) {
		for range n {
			s := c.add(c.around(5))
			for _, trait := range traits {
				trait(c, s)
			}
		}
	}
}

func key(line string) trait {
	return func(_ *catalog, s *service) { s.set("%s", line) }
}

func sameRanges(c *catalog, n int) {
	with(key("allow_from = "+c.ranges(50)))(c, n)
	c.entries = 50 * n
}

func ownRanges(c *catalog, s *service) {
	s.set("allow_from = %s", c.ranges(50))
	c.entries += 50
}

func weights(c *catalog, s *service) {
	most := pick(c, []int{3, 10, 100, 1000})
	s.describeEndpoint = func(int) string { return fmt.Sprintf("weight = %d", 1+c.IntN(most)) }
}

func dualStack(_ *catalog, s *service) {
	s.clusterIPs = append(s.clusterIPs, quoted(inIPv6(lab.ServiceRange6, s.flow.Addr())))
	for _, address := range s.addresses {
		s.addresses = append(s.addresses, inIPv6(lab.PodRange6, address))
	}
}

func nodePort(c *catalog, s *service) {
	port := firstNodePort + len(c.services)*1009%2768
	s.ports[0] = fmt.Sprintf("{ port = %d, target_port = %d, node_port = %d }", s.flow.Port(), s.target, port)
}

func localPolicies(c *catalog, s *service) {
	s.set(`external_traffic_policy = "Local"`)
	if c.IntN(2) == 0 {
		s.set(`internal_traffic_policy = "Local"`)
	}
	// The first endpoint is on this node, and a quarter of the others.
	s.describeEndpoint = func(e int) string { return fmt.Sprintf(`node = "node-%d"`, min(e, 1)*c.IntN(4)) }
}

func sourceList(c *catalog, s *service) {
	var sources []string
	for _, n := range c.Perm(6)[:2+c.IntN(4)] {
		sources = append(sources, quoted(nth(sourceRange, 1+n)))
	}
	s.set("source_address = %s", list(sources))
}

// failingCheck asks a closed port.
func failingCheck(c *catalog, s *service) {
	s.set(`health_check = { port = %d, send = "PING\r\n", expect = "+PONG", interval = "60s", when_all_fail = "use" }`,
		7000+c.IntN(100))
}

func portRange(c *catalog, s *service) {
	s.flow = netip.AddrPortFrom(s.flow.Addr(), s.target)
	s.ports[0] = fmt.Sprintf(`"%d-%d"`, int(s.target)-c.IntN(100), int(s.target)+1+c.IntN(1000))
}

// overrides has patterns with the star at either end of the name, and for the namespace.
func overrides(c *catalog, n int) {
	with()(c, n)
	for _, s := range c.services {
		namespace, name, _ := strings.Cut(s.name, "/")
		pattern := pick(c, []string{s.name + "*", "*/" + name, namespace + "/*" + name[1:], "*/*" + name[1:] + "*"})
		c.settings += fmt.Sprintf("[overrides.%q]\nsession_affinity_timeout = \"%ds\"\n", pattern, 1+c.IntN(9999))
	}
	c.entries = n
}

// maintenance lists addresses, ranges and node names.
func maintenance(c *catalog, n int) {
	with(func(c *catalog, s *service) {
		s.describeEndpoint = func(int) string { return fmt.Sprintf(`node = "rack-%d"`, c.IntN(10*n)) }
	})(c, n)
	var entries []string
	for i, s := range c.services {
		address := s.addresses[0]
		entries = append(entries, quoted(pick(c, []any{address, netip.PrefixFrom(address, 30).Masked(), fmt.Sprint("rack-", i)})))
	}
	c.settings, c.entries = "maintenance = "+list(entries)+"\n", n
}

func manyPorts(c *catalog, n int) {
	s := c.add(5)
	for _, port := range c.Perm(40_000)[:n-1] {
		s.ports = append(s.ports, fmt.Sprintf("{ port = %d, target_port = %d }", 20_000+port, pick(c, servedPorts)))
	}
}
