package packets

import (
	"flag"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) {
	// These tests mostly wait for packets that must not come. A flag on the command line still wins.
	if err := flag.Set("test.parallel", "6"); err != nil {
		panic(err)
	}
	labtest.Main(m)
}

// cluster is a lab for one test on one back end.
type cluster struct {
	*lab.Lab
	t *testing.T
}

func eachCluster(t *testing.T, test func(t *testing.T, c cluster)) {
	clusters(t, labtest.EachBackend, test)
}

// eachIPTablesCluster is for what concerns only iptables chains.
func eachIPTablesCluster(t *testing.T, test func(t *testing.T, c cluster)) {
	clusters(t, labtest.EachVariant, test)
}

func nftablesCluster(t *testing.T, test func(t *testing.T, c cluster)) {
	clusters(t, func(t *testing.T, test func(*testing.T, lab.Backend)) { test(t, lab.Native) }, test)
}

func clusters(t *testing.T, each func(*testing.T, func(*testing.T, lab.Backend)), test func(t *testing.T, c cluster)) {
	t.Parallel()
	each(t, func(t *testing.T, backend lab.Backend) {
		labtest.NeedTools(t, "ip", "nft")
		test(t, cluster{labtest.New(t, lab.Options{Backend: backend, OverlayMasquerade: true}), t})
	})
}

// Services are written with shorthands that stand for an IPv4 and an IPv6 value side by side:
//
//	$7               cluster IPs 172.21.1.7 and fd00:21::7
//	$x7              external IPs 192.0.2.7 and 2001:db8::7
//	$b1              the addresses of a host
//	$b1{weight = 3}  the same as endpoint tables
var shorthand = regexp.MustCompile(`\$([a-z0-9-]+)(?:\{(.*?)\})?`)

func (c cluster) expand(text string) string {
	return shorthand.ReplaceAllStringFunc(text, func(match string) string {
		parts := shorthand.FindStringSubmatch(match)
		v4, v6 := c.addresses(parts[1])
		if keys := parts[2]; keys != "" {
			return fmt.Sprintf(`{ address = "%s", %s }, { address = "%s", %s }`, v4, keys, v6, keys)
		}
		return fmt.Sprintf(`"%s", "%s"`, v4, v6)
	})
}

func (c cluster) addresses(name string) (v4, v6 netip.Addr) {
	if h := c.Host(name); h != nil {
		return h.IP, h.IP6
	}
	if n, external := strings.CutPrefix(name, "x"); external {
		return netip.MustParseAddr("192.0.2." + n), netip.MustParseAddr("2001:db8::" + n)
	}
	return netip.MustParseAddr("172.21.1." + name), netip.MustParseAddr("fd00:21::" + name)
}

// to turns "$7:80" or "$node-a:30053/udp" into a flow for each family, and a plain address into one.
func (c cluster) to(target string) []lab.Flow {
	address, udp := strings.CutSuffix(target, "/udp")
	flow := lab.TCP
	if udp {
		flow = lab.UDP
	}
	short, isShort := strings.CutPrefix(address, "$")
	if !isShort {
		return []lab.Flow{flow(address)}
	}
	name, port, _ := strings.Cut(short, ":")
	v4, v6 := c.addresses(name)
	return []lab.Flow{flow(fmt.Sprintf("%s:%s", v4, port)), flow(fmt.Sprintf("[%s]:%s", v6, port))}
}

// serve starts a daemon with the services on a node.
func (c cluster) serve(node *lab.Host, services string) *lab.Daemon {
	c.t.Helper()
	c.write(node, services)
	return labtest.Start(c.t, node)
}

func (c cluster) write(node *lab.Host, services string) {
	c.t.Helper()
	labtest.Check(c.t, node.WriteSource("services.toml", c.expand(services)))
}

// change replaces a node's services, and returns once its daemon has applied them.
func (c cluster) change(node *lab.Host, services string) {
	c.t.Helper()
	c.write(node, services)
	labtest.Stillproxy(c.t, node, "reload")
}

// set gives a node the cluster's ranges and further settings.
func (c cluster) set(node *lab.Host, settings string) {
	c.t.Helper()
	labtest.Check(c.t, node.WriteSettings(lab.Ranges+settings))
}

func (c cluster) shell(h *lab.Host, script string) string {
	c.t.Helper()
	return labtest.Shell(c.t, h, script)
}

// iptables runs each line as the arguments of both iptables and ip6tables.
func (c cluster) iptables(h *lab.Host, lines string) {
	c.t.Helper()
	var script strings.Builder
	for line := range strings.Lines(strings.TrimSpace(lines)) {
		fmt.Fprintf(&script, "iptables -w %[1]s\nip6tables -w %[1]s\n", strings.TrimSpace(line))
	}
	c.shell(h, script.String())
}

// routeFromOutside makes node-a the outside host's way to cluster IPs, external IPs and its pods.
func (c cluster) routeFromOutside() {
	c.t.Helper()
	labtest.Check(c.t,
		c.Outside.AddRoute(lab.ServiceRange, c.NodeA.IP), c.Outside.AddRoute(lab.ServiceRange6, c.NodeA.IP6),
		c.Outside.AddRoute(lab.PodRange, c.NodeA.IP), c.Outside.AddRoute(lab.PodRange6, c.NodeA.IP6),
		c.Outside.AddRoute(netip.MustParsePrefix("2001:db8::/64"), c.NodeA.IP6),
	)
}

// A path is a client, a target as cluster.to takes it, and an outcome as labtest.Meets takes it.
type path struct {
	client       *lab.Host
	target, want string
}

// expect tries all paths at once, in both families.
func (c cluster) expect(paths ...path) {
	c.t.Helper()
	var flows sync.WaitGroup
	errs := make(chan error, 2*len(paths))
	for _, p := range paths {
		for _, f := range c.to(p.target) {
			flows.Go(func() { errs <- labtest.Meets(p.client, f, p.want) })
		}
	}
	flows.Wait()
	close(errs)
	for err := range errs {
		if err != nil {
			c.t.Error(err)
		}
	}
}

// await waits until the paths give their outcomes.
func (c cluster) await(paths ...path) {
	c.t.Helper()
	for _, p := range paths {
		for _, f := range c.to(p.target) {
			labtest.Await(c.t, p.client, f, p.want)
		}
	}
}

// counted returns how many packets the rules with a comment have matched, in both families.
func (c cluster) counted(h *lab.Host, comment string) (packets int) {
	c.t.Helper()
	rule := regexp.MustCompile(`(?m)^\[(\d+):\d+\] .*--comment "?` + comment + `\b`)
	matches := rule.FindAllStringSubmatch(c.shell(h, "iptables-save -c; ip6tables-save -c"), -1)
	if len(matches) == 0 {
		c.t.Fatalf("%s has no rule with the comment %s", h.Name, comment)
	}
	for _, match := range matches {
		n, err := strconv.Atoi(match[1])
		labtest.Check(c.t, err)
		packets += n
	}
	return packets
}

// kernel returns a host's rules and routes.
func (c cluster) kernel(h *lab.Host) string {
	c.t.Helper()
	// iptables-save would also show whether an empty table was ever used, which nothing can undo.
	return c.shell(h, `
		for table in raw mangle nat filter; do iptables -w -t $table -S; ip6tables -w -t $table -S; done
		nft list tables | grep stillproxy || true
		ip -4 route show table all; ip -6 route show table all`)
}

func (c cluster) expectSysctl(h *lab.Host, key, want string) {
	c.t.Helper()
	if got, err := h.Sysctl(key); err != nil || got != want {
		c.t.Errorf("%s on %s: got %q (%v), want %q", key, h.Name, got, err, want)
	}
}

func (c cluster) expectText(what, text string, wanted ...string) {
	c.t.Helper()
	for _, want := range wanted {
		if !strings.Contains(text, want) {
			c.t.Errorf("%s lacks %q:\n%s", what, want, text)
		}
	}
}

// web is a service at $1 and node port 30080, for TCP and UDP, with the given endpoints.
func web(endpoints string) string {
	return `
		[services.web]
		cluster_ip = [$1]
		external_ips = [$x1]
		ports = [
			{ name = "tcp", port = 80, target_port = 8080, node_port = 30080 },
			{ name = "udp", port = 80, target_port = 8080, node_port = 30080, protocol = "udp" },
		]
		endpoints = [` + endpoints + "]\n"
}

// plain is a service on TCP port 8080 of cluster IP $n, with the given endpoints.
func plain(n int, endpoints string) string {
	return fmt.Sprintf("[services.s%d]\ncluster_ip = [$%[1]d]\nports = [8080]\nendpoints = [%s]\n", n, endpoints)
}
