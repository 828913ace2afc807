package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stillproxy/internal/testing/lab"
)

var (
	externalRange = netip.MustParsePrefix("198.18.0.0/16")
	sourceRange   = netip.MustParsePrefix("10.63.0.0/29") // the node has these addresses
	clientRange   = netip.MustParsePrefix("100.64.0.0/10")
	servedPorts   = []uint16{targetPort, 3000, 5432, 8443, 9000}
	namespaces    = []string{"default", "shop", "billing", "data-platform", "ml", "kube-system", "team-checkout-staging"}
	words         = []string{"api", "web", "cache", "orders", "search-indexer", "db", "queue", "auth", "image-resizer"}
)

// catalog is an irregular input, the same in every run: names, addresses, ports
// and the numbers of endpoints all vary.
type catalog struct {
	*rand.Rand
	services []*service
	settings string
	perFile  int
	entries  int // ranges, overrides and maintenance entries
	taken    map[netip.Addr]bool
}

// service holds its values as TOML.
type service struct {
	name              string
	flow              netip.AddrPort // where it answers
	target            uint16
	clusterIPs, ports []string
	addresses         []netip.Addr
	keys              []string
	describeEndpoint  func(e int) string // further keys of an endpoint; may be nil
}

func newCatalog() *catalog {
	return &catalog{Rand: rand.New(rand.NewPCG(25, 1)), perFile: servicesPerFile, taken: map[netip.Addr]bool{}}
}

func pick[T any](c *catalog, from []T) T { return from[c.IntN(len(from))] }

// fresh returns an address of an IPv4 range that it has not returned before.
// It leaves the range's first 256 for other uses.
func (c *catalog) fresh(r netip.Prefix) netip.Addr {
	for {
		address := nth(r, 256+c.IntN(1<<(32-r.Bits())-257))
		if !c.taken[address] {
			c.taken[address] = true
			return address
		}
	}
}

// around returns a number whose mean is given, and which is up to four fifths more or less.
func (c *catalog) around(mean int) int {
	spread := mean * 4 / 5
	return mean - spread + c.IntN(2*spread+1)
}

// add makes a service of one port.
func (c *catalog) add(endpoints int) *service {
	s := &service{
		name:   fmt.Sprintf("%s/%s-%x", pick(c, namespaces), pick(c, words), len(c.services)),
		flow:   netip.AddrPortFrom(c.fresh(lab.ServiceRange), pick(c, []uint16{80, 80, 443, 6379, uint16(1024 + c.IntN(9000))})),
		target: pick(c, servedPorts),
	}
	s.clusterIPs = []string{quoted(s.flow.Addr())}
	s.ports = []string{fmt.Sprintf("{ port = %d, target_port = %d }", s.flow.Port(), s.target)}
	for range endpoints {
		s.addresses = append(s.addresses, c.fresh(oldEndpoints))
	}
	c.services = append(c.services, s)
	return s
}

// expose gives a service an external IP, at which it is then tried.
func (c *catalog) expose(s *service) {
	s.flow = netip.AddrPortFrom(c.fresh(externalRange), s.flow.Port())
	s.set("external_ips = %q", s.flow.Addr())
}

// ranges returns n ranges of varied lengths, as a TOML list. The first admits the pod.
func (c *catalog) ranges(n int) string {
	ranges := []string{quoted(netip.PrefixFrom(nodeSubnet.Addr(), 16))}
	for range n - 1 {
		ranges = append(ranges, quoted(netip.PrefixFrom(nth(clientRange, c.IntN(1<<22)), 22+c.IntN(11)).Masked()))
	}
	return list(ranges)
}

// size is what a cost is divided by: each endpoint once for each port, and the further entries.
func (c *catalog) size() int {
	size := c.entries
	for _, s := range c.services {
		size += len(s.ports) * len(s.addresses)
	}
	return size
}

func (s *service) set(format string, values ...any) {
	s.keys = append(s.keys, fmt.Sprintf(format, values...)+"\n")
}

func (s *service) String() string {
	var endpoints []string
	for e, address := range s.addresses {
		if s.describeEndpoint == nil {
			endpoints = append(endpoints, quoted(address))
		} else {
			endpoints = append(endpoints, fmt.Sprintf("{ address = %q, %s }", address, s.describeEndpoint(e)))
		}
	}
	return fmt.Sprintf("[services.%q]\ncluster_ip = %s\nports = %s\nendpoints = %s\n%s\n",
		s.name, list(s.clusterIPs), list(s.ports), list(endpoints), strings.Join(s.keys, ""))
}

func quoted(value any) string { return fmt.Sprintf("%q", value) }

func list(values []string) string { return "[" + strings.Join(values, ", ") + "]" }

// inIPv6 puts an IPv4 address's last bytes into an IPv6 range.
func inIPv6(r netip.Prefix, address netip.Addr) netip.Addr {
	bytes, from := r.Addr().As16(), max(r.Bits()/8, 12)
	copy(bytes[from:], address.AsSlice()[from-12:])
	return netip.AddrFrom16(bytes)
}

func (c *catalog) settingsFile() string {
	return fmt.Sprintf("service_cidr = [%q, %q]\ncluster_cidr = [%q, %q]\nnode_name = %q\n%s",
		lab.ServiceRange, lab.ServiceRange6, podRange, lab.PodRange6, ownName, c.settings)
}

func (c *catalog) writeServices(dir string) error {
	err := os.MkdirAll(dir, 0o755)
	for services := range slices.Chunk(c.services, c.perFile) {
		var text []byte
		for _, s := range services {
			text = append(text, s.String()...)
		}
		name := strings.ReplaceAll(services[0].name, "/", "_") + ".toml"
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, name), text, 0o644))
	}
	return err
}

func (c *catalog) writeTo(dir string) error {
	return errors.Join(c.writeServices(filepath.Join(dir, "services.d")),
		os.WriteFile(filepath.Join(dir, "stillproxy.toml"), []byte(c.settingsFile()), 0o644))
}

// writeInputs leaves each chosen shape's files in a directory of their own, for profiling.
func writeInputs(o options) (err error) {
	for _, shape := range shapes {
		if !o.wantsShape(shape) {
			continue
		}
		for _, n := range []int{shape.large / 10, shape.large} {
			c := newCatalog()
			shape.build(c, n)
			err = errors.Join(err, c.writeTo(filepath.Join(o.inputs, fmt.Sprintf("%s-%d", shape.name, n))))
		}
	}
	return err
}
