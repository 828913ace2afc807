package floating

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) {
	// These tests mostly wait for the daemons' timers.
	_ = flag.Set("test.parallel", "6")
	labtest.Main(m)
}

// both are the addresses of the usual service, one in each family.
var both = []netip.Addr{netip.MustParseAddr("10.62.66.100"), netip.MustParseAddr("fd00:62::100")}

const (
	ranges = `addresses = ["10.62.66.100", "10.62.66.112/28", "fd00:62::100/120"]`
	// The endpoint is a plain host on the LAN. It sees the address of the node that carried the connection.
	onLAN = `endpoints = ["10.62.66.50", "fd00:62::50"]`
)

func service(n int, rest string, addrs ...netip.Addr) string {
	list, _ := json.Marshal(append([]netip.Addr{}, addrs...))
	return fmt.Sprintf(`[services.s%d]
cluster_ip = ["172.21.1.%[1]d", "fd00:21::%[1]d"]
external_ips = %s
ports = [{ port = 80, target_port = 8080 }, { port = 53, target_port = 8080, protocol = "udp" }]
%s
`, n, list, rest)
}

// cluster is a lab whose outside host is both the switch and the client.
type cluster struct {
	*lab.Lab
	t     testing.TB
	nodes []*lab.Host
	web   *lab.Host
}

// newCluster gives the first nodes of node-a, node-b and master the usual service, and starts nothing.
func newCluster(t testing.TB, backend lab.Backend, nodes int) *cluster {
	l := labtest.New(t, lab.Options{Backend: backend})
	web, err := l.AddHost("web", 50)
	labtest.Check(t, err)
	c := &cluster{l, t, l.Nodes()[:nodes], web}
	for _, h := range c.nodes {
		c.key(h, "secret")
		c.settings(h, ranges)
		c.systemIs(h, "running")
	}
	c.write(service(1, onLAN, both...))
	return c
}

// running returns a cluster in which node-a holds both addresses.
func running(t *testing.T, nodes int) *cluster {
	t.Parallel()
	c := newCluster(t, lab.NFT, nodes)
	c.startInTurn()
	return c
}

func (c *cluster) startInTurn() {
	labtest.Start(c.t, c.NodeA)
	c.awaitHolder(c.NodeA, both...)
	c.start(c.nodes[1:]...)
}

// start starts daemons, and waits until each has met all the others.
func (c *cluster) start(hosts ...*lab.Host) {
	for _, h := range hosts {
		_, err := h.LaunchDaemon()
		labtest.Check(c.t, err)
	}
	c.awaitOK()
}

func (c *cluster) awaitOK() {
	c.t.Helper()
	for _, h := range c.nodes {
		c.awaitStatus(h, "ok with all its peers", func(s status) bool {
			return s.State == "ok" && len(s.Peers) == len(c.nodes)-1 && !slices.Contains(s.Peers, peer{Up: false})
		})
	}
}

func (c *cluster) settings(h *lab.Host, announce string, others ...string) {
	if !strings.Contains(announce, "peers") {
		var peers []netip.Addr
		for _, node := range c.nodes {
			peers = append(peers, node.IP)
		}
		list, _ := json.Marshal(peers)
		announce += "\npeers = " + string(list)
	}
	labtest.Check(c.t, h.WriteSettings(lab.Ranges+strings.Join(others, "\n")+"\nmax_removal = 1\n[announce]\nkey_file = 'announce.key'\n"+announce))
}

func (c *cluster) key(h *lab.Host, text string) {
	labtest.Check(c.t, h.WriteKey(text))
}

// systemIs sets what "systemctl is-system-running" prints on a host.
func (c *cluster) systemIs(h *lab.Host, state string) {
	labtest.Check(c.t, h.SystemIs(state))
}

func (c *cluster) write(services string) {
	for _, h := range c.nodes {
		labtest.Check(c.t, h.WriteSource("services.toml", services))
	}
}

// port sets a host's port on the switch: "down" takes its link away, and "nomaster" only its traffic.
func (c *cluster) port(h *lab.Host, setting string) {
	labtest.Shell(c.t, c.Outside, "ip link set veth-"+h.Name+" "+setting)
}

func daemon(h *lab.Host) *lab.Daemon { return h.Daemon() }

func moves(h *lab.Host) int { return strings.Count(daemon(h).Log(), "floating address moved") }

type peer struct{ Up bool }

type status struct {
	State              string
	Announced          []netip.Addr
	Peers              []peer
	Problems, Warnings []struct{ Message string }
}

func (c *cluster) awaitStatus(h *lab.Host, want string, ok func(status) bool) {
	c.t.Helper()
	labtest.Eventually(c.t, func() error {
		var s status
		result := h.Stillproxy("status", "--json")
		if err := json.Unmarshal([]byte(result.Stdout), &s); err != nil || !ok(s) {
			return errors.Join(fmt.Errorf("%s is not %s: %+v", h.Name, want, s), result.Err)
		}
		return nil
	})
}

func (c *cluster) awaitProblem(h *lab.Host, text string) {
	c.t.Helper()
	c.awaitStatus(h, "degraded by "+text, func(s status) bool { return s.State == "degraded" && strings.Contains(fmt.Sprint(s.Problems), text) })
}

func (c *cluster) awaitAnnounced(h *lab.Host, addrs ...netip.Addr) {
	c.t.Helper()
	c.awaitStatus(h, fmt.Sprint("announcing ", addrs), func(s status) bool { return slices.Equal(s.Announced, addrs) })
}

// awaitHolder waits until the host alone answers for the addresses, and carries the client's connections.
func (c *cluster) awaitHolder(h *lab.Host, addrs ...netip.Addr) {
	c.t.Helper()
	c.awaitStatus(h, fmt.Sprint("announcing ", addrs), func(s status) bool {
		return !slices.ContainsFunc(addrs, func(a netip.Addr) bool { return !slices.Contains(s.Announced, a) })
	})
	for _, addr := range addrs {
		// Before the client is made to ask, so that only an announcement can have told it.
		labtest.Eventually(c.t, func() error {
			if mac := c.cached(addr); mac != "" && mac != macOf(c.t, h) {
				return fmt.Errorf("the client has %s at %s, not at %s", addr, mac, h.Name)
			}
			return nil
		})
		c.awaitAnswers(addr, h)
		labtest.Eventually(c.t, func() error { return c.Outside.Ask(http(addr).Within(time.Second)).Err })
	}
}

func http(addr netip.Addr) lab.Flow { return lab.TCP(netip.AddrPortFrom(addr, 80).String()) }

// cached returns what the client's neighbour cache has for an address.
func (c *cluster) cached(addr netip.Addr) string {
	entries, err := c.Outside.Netlink.NeighList(0, 0)
	labtest.Check(c.t, err)
	for _, e := range entries {
		if e.IP.Equal(addr.AsSlice()) {
			return e.HardwareAddr.String()
		}
	}
	return ""
}

func macOf(t testing.TB, h *lab.Host) string {
	link, err := h.Netlink.LinkByName(lab.Uplink)
	labtest.Check(t, err)
	return link.Attrs().HardwareAddr.String()
}

// awaitAnswers waits until exactly these hosts answer ARP or NDP for an address.
func (c *cluster) awaitAnswers(addr netip.Addr, hosts ...*lab.Host) {
	c.t.Helper()
	labtest.AwaitAnswers(c.t, c.web, addr, hosts...)
}

// traffic is what the client does during an event, in both families.
type traffic struct {
	t       testing.TB
	streams []*lab.Traffic
}

const pause = 20 * time.Millisecond

// newConnections starts making one connection after another.
func (c *cluster) newConnections() *traffic {
	tr := &traffic{t: c.t}
	for _, addr := range both {
		tr.streams = append(tr.streams, c.Outside.StartTraffic(http(addr), pause))
	}
	tr.more(1)
	return tr
}

// allTraffic adds requests on connections that stay open, which any move would reset.
func (c *cluster) allTraffic() *traffic {
	tr := c.newConnections()
	for _, addr := range both {
		tr.streams = append(tr.streams, labtest.Hold(c.t, c.Outside, http(addr)).StartTraffic(pause))
	}
	return tr
}

// more waits for further requests on each stream, which take at least a pause each.
func (tr *traffic) more(requests int) {
	tr.t.Helper()
	count := func(s *lab.Traffic) int { t := s.Tally(); return t.Answered + len(t.Failures) }
	var wanted []int
	for _, s := range tr.streams {
		wanted = append(wanted, count(s)+requests)
	}
	for i, s := range tr.streams {
		labtest.Eventually(tr.t, func() error {
			if count(s) < wanted[i] {
				return errors.New("the traffic has stalled")
			}
			return nil
		})
	}
}

// end requires that nothing failed, but for the one connection that each move may catch open.
func (tr *traffic) end(moves int) {
	tr.t.Helper()
	tr.more(10)
	for _, s := range tr.streams {
		if tally := s.Stop(); len(tally.Failures) > moves {
			tr.t.Error(tally.Err())
		}
	}
}
