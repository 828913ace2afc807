package floating

import (
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestAddressesSpreadAndAreShown(t *testing.T) {
	t.Parallel()
	c := newCluster(t, lab.NFT, 3)
	c.write(service(1, onLAN, netip.MustParseAddr("10.62.66.99")))
	// The port is not the default, and the peers talk IPv6.
	for _, h := range c.nodes {
		c.settings(h, ranges+"\nport = 7000\npeers = ['fd00:62::223', 'fd00:62::224', 'fd00:62::254']")
	}
	c.start(c.nodes...)
	var addrs []netip.Addr
	for _, text := range strings.Fields("10.62.66.112 10.62.66.115 10.62.66.118 fd00:62::110 fd00:62::120 fd00:62::130") {
		addrs = append(addrs, netip.MustParseAddr(text))
	}
	// A stranger keeps the addresses free until every node has the service.
	for _, addr := range addrs {
		labtest.Check(t, c.Outside.AddAddress(lab.Uplink, netip.PrefixFrom(addr, addr.BitLen())))
	}
	c.write(service(1, onLAN+"\nload_balancer_ips = ['10.62.66.112', '10.62.66.99']", addrs[1:]...))
	for _, h := range c.nodes {
		c.awaitProblem(h, "fd00:62::130")
	}
	labtest.Shell(t, c.Outside, "ip -4 address flush to 10.62.66.112/28; ip -6 address flush to fd00:62::100/120")

	for i, h := range c.nodes {
		c.awaitAnnounced(h, addrs[i], addrs[i+3])
		c.awaitHolder(h, addrs[i], addrs[i+3])
	}
	c.awaitAnswers(netip.MustParseAddr("10.62.66.99")) // used, but not listed
	c.awaitAnswers(both[0])                            // listed, but not used
	c.awaitOK()

	for command, wanted := range map[string][]string{
		"status":             {`10.62.66.112 node-a`, `fd00:62::120 node-b`, `10.62.66.118 master`},
		"nodes 10.62.66.224": {"node-b announces 10.62.66.115, fd00:62::120"},
	} {
		contains(t, labtest.Stillproxy(t, c.NodeA, strings.Fields(command)...), wanted...)
	}
	contains(t, labtest.Shell(t, c.NodeA, "curl -s --noproxy '*' http://127.0.0.1:10249/metrics"),
		`stillproxy_announced{address="10.62.66.112"} 1`, `stillproxy_announced{address="10.62.66.115"} 0`,
		`stillproxy_announce_peer_up{peer="fd00:62::224"} 1`, "stillproxy_announce_moves_total 6")
	contains(t, labtest.Stillproxy(t, c.NodeA, "history"), "moved", "floating address 10.62.66.112 nobody → node-a")
}

// contains ignores how much white space stands between words.
func contains(t *testing.T, text string, wanted ...string) {
	t.Helper()
	for _, want := range wanted {
		if !strings.Contains(strings.Join(strings.Fields(text), " "), want) {
			t.Errorf("no %q in:\n%s", want, text)
		}
	}
}

func TestNodesWithDifferentFilesLeaveTheAddressWithOneThatHasTheService(t *testing.T) {
	c := running(t, 2)
	other := netip.MustParseAddr("10.62.66.113")
	labtest.Check(t, c.NodeA.WriteSource("services.toml", service(2, onLAN, other)))
	c.awaitHolder(c.NodeB, both...)
	c.awaitHolder(c.NodeA, other)

	tr := c.allTraffic()
	c.write(service(1, onLAN, both...) + service(2, onLAN, other))
	labtest.Stillproxy(t, c.NodeA, "reload")
	tr.more(50)
	c.awaitAnnounced(c.NodeA, other)
	tr.end(0)
}

func TestAnAddressOfAnotherMachineIsNotTakenAndAHolderKeepsItsOwn(t *testing.T) {
	t.Parallel()
	c := newCluster(t, lab.NFT, 2)
	stranger, err := c.AddHost("stranger", 100)
	labtest.Check(t, err)
	for _, h := range c.nodes {
		labtest.Start(t, h)
	}
	for _, addr := range both {
		for _, h := range c.nodes {
			c.awaitProblem(h, fmt.Sprintf("%s is not announced, as another machine, %s,", addr, macOf(t, stranger)))
		}
		c.awaitAnswers(addr, stranger)
		labtest.Await(t, c.NodeA, lab.TCP(netip.AddrPortFrom(addr, 8080).String()), "stranger")
	}

	c.port(stranger, "nomaster")
	c.awaitHolder(c.NodeA, both[0])
	c.awaitHolder(c.NodeB, both[1])
	c.awaitOK()

	c.port(stranger, "master "+lab.Uplink)
	for i, addr := range both {
		c.awaitProblem(c.nodes[i], fmt.Sprintf("%s, also answers for %s", macOf(t, stranger), addr))
		c.awaitAnswers(addr, stranger, c.nodes[i])
	}
	c.port(stranger, "nomaster")
	c.awaitOK()
	for i, addr := range both {
		c.awaitHolder(c.nodes[i], addr)
		if moves(c.nodes[i]) != 2 {
			t.Errorf("%s saw %d moves, not only the first two", c.nodes[i].Name, moves(c.nodes[i]))
		}
	}
}

func TestANodesOwnAddressIsNeverAnnounced(t *testing.T) {
	t.Parallel()
	c := newCluster(t, lab.NFT, 2)
	offLAN := netip.MustParseAddr("192.0.2.9")
	for _, h := range c.nodes {
		c.settings(h, `addresses = ["10.62.66.0/24", "fd00:62::/64", "192.0.2.9"]`)
	}
	c.write(service(1, onLAN, c.NodeB.IP, c.NodeB.IP6, both[0], offLAN))
	labtest.Check(t, c.NodeB.Echo.Serve(8080))
	labtest.Start(t, c.NodeB)
	c.awaitHolder(c.NodeB, both[0])
	labtest.Start(t, c.NodeA)
	c.awaitProblem(c.NodeA, "192.0.2.9 is not announced, as no interface is in its subnet")
	for _, own := range []netip.Addr{c.NodeB.IP, c.NodeB.IP6} {
		c.awaitWarning(c.NodeA, own.String()+" is not announced, as it is a node's own")
		c.awaitAnswers(own, c.NodeB)
		labtest.Expect(t, c.NodeA, lab.TCP(netip.AddrPortFrom(own, 8080).String()), "node-b")
	}

	c.settings(c.NodeA, "addresses = '192.0.2.9'\ninterface = 'eth0'")
	c.awaitAnnounced(c.NodeA, offLAN)
	c.awaitAnswers(offLAN, c.NodeA)
}

func TestSettingsAndKeysChangeWithoutARestart(t *testing.T) {
	c := running(t, 2)
	tr := c.allTraffic()
	for _, keys := range []string{"secret\nnew", "new\nsecret", "new"} {
		for _, h := range c.nodes {
			c.key(h, keys)
			tr.more(60) // longer than the file goes unread
		}
	}
	labtest.Check(t, os.Remove(c.NodeA.Path("announce.key")))
	c.awaitProblem(c.NodeA, "cannot use key_file")
	c.key(c.NodeA, "new")
	c.awaitOK()
	tr.end(0)
	if log := daemon(c.NodeA).Log() + daemon(c.NodeB).Log(); strings.Contains(log, "different key") || moves(c.NodeB) != 2 {
		t.Error("the rotation was noticed")
	}

	labtest.Check(t, c.NodeA.WriteSettings(lab.Ranges))
	c.awaitHolder(c.NodeB, both...)
	c.awaitAnnounced(c.NodeA)
	if left := labtest.Shell(t, c.NodeA, "ss -Han0tu; iptables-save"); strings.Contains(left, "p_dgr") || strings.Contains(left, "icmp-type 8") ||
		slices.ContainsFunc(strings.Split(left, "\n"), func(line string) bool { return strings.Contains(line, "LISTEN") && strings.Contains(line, ":7956") }) {
		t.Errorf("with announcing off, there is still:\n%s", left)
	}
}

func TestTheExampleWithTheUnitsCapabilities(t *testing.T) {
	t.Parallel()
	labtest.NeedTools(t, "setpriv")
	unit, err := os.ReadFile(labtest.Root("packaging", "stillproxy.service"))
	labtest.Check(t, err)
	if regexp.MustCompile(`(?m)^RestrictAddressFamilies=`).Match(unit) {
		t.Error("the unit must leave AF_PACKET open")
	}
	capabilities := strings.NewReplacer("CAP_", ",+", " ", "").Replace(string(regexp.MustCompile(`CapabilityBoundingSet=(.*)`).FindSubmatch(unit)[1]))
	confined := fmt.Sprintf("#!/bin/sh\nexec setpriv --bounding-set=-all%s '%s' \"$@\"\n", strings.ToLower(capabilities), labtest.Binary(t))
	c := newCluster(t, lab.Legacy, 2)
	for _, h := range c.nodes {
		labtest.Check(t, h.RemoveSource("services.toml"), h.CopyConfig(labtest.Root("examples", "floating")), lab.WriteProgram(h.Path("confined"), []byte(confined)))
		h.UseBinary(h.Path("confined"))
	}
	_, err = c.AddHost("web2", 51)
	labtest.Check(t, err)
	c.start(c.nodes...)
	labtest.Await(t, c.Outside, http(both[0]), "web web2")
	daemon(c.NodeA).Kill()
	c.awaitHolder(c.NodeB, both[0])
}

// Clients refresh their caches by unicast, which the kernel would not deliver in IPv6.
func TestAClientsRefreshIsAnswered(t *testing.T) {
	c := running(t, 1)
	for _, addr := range both {
		labtest.Shell(t, c.web, fmt.Sprintf("ip neighbour replace %s dev eth0 lladdr %s nud probe", addr, macOf(t, c.NodeA)))
		labtest.Eventually(t, func() error {
			_, err := c.web.Shell(fmt.Sprintf("ip neighbour show %s | grep REACHABLE", addr))
			return err
		})
	}
}
