package floating

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// withBackNetwork returns a running pair with a second link each, behind which the endpoint is.
// The holder is node-a, and both[0] is the only address.
func withBackNetwork(t *testing.T, peers string) (c *cluster, back *lab.Host) {
	t.Parallel()
	c = newCluster(t, lab.NFT, 2)
	back = c.web
	labtest.Shell(t, back, "ip link add back type bridge && ip address add 10.63.0.50/24 dev back && ip link set back up")
	for i, h := range c.nodes {
		// The far end is made in the namespace of a process that the other host runs.
		holder := back.Command("sleep", "600")
		labtest.Check(t, holder.Start())
		labtest.Shell(t, h, fmt.Sprintf("ip link add eth1 type veth peer name %s netns %d && "+
			"ip address add 10.63.0.%d/24 dev eth1 && ip link set eth1 up", h.Name, holder.Process.Pid, i+1))
		labtest.Shell(t, back, "ip link set "+h.Name+" master back up")
		c.settings(h, ranges+"\n"+peers)
	}
	c.write(service(1, `endpoints = ["10.63.0.50"]`, both[0]))
	labtest.Start(t, c.NodeA)
	c.awaitHolder(c.NodeA, both[0])
	c.start(c.NodeB)
	return c, back
}

const backPeers = "peers = ['10.63.0.1', '10.63.0.2']"

// awaitMove waits until node-b has taken both[0] and serves it. A client keeps trying meanwhile.
func (c *cluster) awaitMove(why string) {
	c.t.Helper()
	began := time.Now()
	client := c.Outside.StartTraffic(http(both[0]).Within(3*time.Second), pause)
	defer client.Stop()
	labtest.Check(c.t, daemon(c.NodeB).WaitLog("to=node-b"))
	c.t.Log("moved after", time.Since(began))
	c.awaitHolder(c.NodeB, both[0])
	labtest.Check(c.t, daemon(c.NodeB).WaitLog(why))
}

// staysWith requires that no node sees a move for longer than any fault takes to settle.
func (c *cluster) staysWith(holder *lab.Host, d time.Duration, addrs ...netip.Addr) {
	c.t.Helper()
	before := moves(c.NodeA) + moves(c.NodeB)
	time.Sleep(d)
	if moves(c.NodeA)+moves(c.NodeB) != before {
		c.t.Errorf("an address moved:\n%s\n%s", daemon(c.NodeA).Log(), daemon(c.NodeB).Log())
	}
	c.awaitAnnounced(holder, addrs...)
}

func TestAHolderThatLosesItsWayHandsOver(t *testing.T) {
	t.Parallel()
	const endpoints = "node-a cannot reach the endpoints"
	for name, fault := range map[string]struct{ peers, onNode, onSwitch, why string }{
		"link down":             {"", "ip link set eth1 down", "", endpoints},
		"cable pulled":          {"", "", "ip link set node-a down", endpoints},
		"silent port":           {"", "", "ip link set node-a nomaster", endpoints},
		"the peers' link too":   {backPeers, "", "ip link set node-a down", "node-a does not answer"},
		"default route deleted": {"", "ip route del default", "", "node-a has lost its default route"},
		"firewall":              {"", "iptables -t raw -I PREROUTING -d 10.62.66.100 -j DROP", "", "node-a drops its clients' packets"},
	} {
		t.Run(name, func(t *testing.T) {
			c, back := withBackNetwork(t, fault.peers)
			labtest.Shell(t, c.NodeA, fault.onNode)
			labtest.Shell(t, back, fault.onSwitch)
			c.awaitMove(fault.why)
		})
	}
}

func TestAHolderThatLosesItsOverlayHandsOver(t *testing.T) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		c := newCluster(t, backend, 2)
		c.write(service(1, fmt.Sprintf("endpoints = ['%s']", c.B1.IP), both[0]))
		labtest.Start(t, c.NodeA)
		c.awaitHolder(c.NodeA, both[0])
		c.start(c.NodeB)
		labtest.Shell(t, c.NodeA, "ip link del "+lab.Overlay)
		c.awaitMove("node-a cannot reach the endpoints")
	})
}

func TestAFaultThatBothNodesHaveMovesNothing(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]struct{ peers, onNodes, onSwitch string }{
		"dead endpoint": {"", "", "ip address flush dev back"},
		"dead switch":   {backPeers, "", "ip link set node-a down; ip link set node-b down"},
		"firewall":      {"", "iptables -I FORWARD -j DROP", ""},
	} {
		t.Run(name, func(t *testing.T) {
			c, back := withBackNetwork(t, fault.peers)
			defer c.Outside.StartTraffic(http(both[0]).Within(3*time.Second), pause).Stop()
			labtest.Shell(t, c.NodeB, fault.onNodes)
			labtest.Shell(t, c.NodeA, fault.onNodes)
			labtest.Shell(t, back, fault.onSwitch)
			c.staysWith(c.NodeA, 12*time.Second, both[0])
		})
	}
}

func TestAHolderInTheWrongVLANHandsOver(t *testing.T) {
	c, _ := withBackNetwork(t, backPeers)
	labtest.Shell(t, c.Outside, "ip link add other up type bridge && ip address add 10.64.0.1/24 dev other")
	c.port(c.NodeA, "master other")
	c.awaitMove("node-a does not hear its LAN")
	c.awaitProblem(c.NodeA, "reaches no other machine on the LAN at eth0")
	c.port(c.NodeA, "master "+lab.Uplink)
	c.awaitOK()
	c.awaitAnnounced(c.NodeB, both[0])
}

func TestAStandbyThatHearsBadlyTakesNothing(t *testing.T) {
	t.Parallel()
	labtest.NeedTools(t, "nft")
	// The loss of ARP is a fixed pattern, so that no run of luck decides the test. The peers' own packets are all lost.
	for name, match := range map[string]string{"60%": "numgen inc mod 5 < 3", "all": ""} {
		t.Run(name, func(t *testing.T) {
			c := running(t, 2)
			labtest.Shell(t, c.NodeB, fmt.Sprintf(`nft 'add table netdev loss
				add chain netdev loss in { type filter hook ingress device eth0 priority 0; }
				add rule netdev loss in ether type != arp ether type != ip6 drop
				add rule netdev loss in %s drop'`, match))
			tr := c.allTraffic()
			time.Sleep(12 * time.Second)
			tr.end(0)
			if log := daemon(c.NodeB).Log(); strings.Contains(log, "to=node-b") {
				t.Errorf("the standby took an address:\n%s", log)
			}
		})
	}
}

func localService(n, port int, pods ...*lab.Host) string {
	var list string
	for _, pod := range pods {
		list += fmt.Sprintf("{ address = '%s', node = 'node-%c' }, ", pod.IP, pod.Name[0])
	}
	return fmt.Sprintf("[services.s%d]\ncluster_ip = '172.21.1.%[1]d'\nexternal_ips = ['%s']\nexternal_traffic_policy = 'Local'\n"+
		"ports = [{ port = %d, target_port = 8080 }]\nendpoints = [%s]\n", n, both[0], port, list)
}

func TestLocalServicesThatNoNodeCanServeTogetherAreAProblem(t *testing.T) {
	t.Parallel()
	c := newCluster(t, lab.NFT, 2)
	c.write(localService(1, 80, c.A1) + localService(2, 81, c.B1))
	for _, h := range c.nodes {
		labtest.Start(t, h)
	}
	c.awaitProblem(c.NodeA, "every Local service at 10.62.66.100, and this node has none for default/s2")
	c.awaitProblem(c.NodeB, "has none for default/s1")

	c.write(localService(1, 80, c.A1, c.B2) + localService(2, 81, c.B1))
	c.awaitHolder(c.NodeB, both[0])
	c.awaitOK()
	labtest.Expect(t, c.Outside, lab.TCP("10.62.66.100:81"), "b1:8080/kept")
}

func TestALocalServiceIsHandedOverBeforeItsRulesChange(t *testing.T) {
	t.Parallel()
	// A datagram is never sent again, and no move catches one half way, so each that is dropped shows.
	files := func(pods ...*lab.Host) string {
		return localService(1, 80, pods...) + strings.Replace(localService(2, 53, pods...), "8080", "8080, protocol = 'udp'", 1)
	}
	for name, drain := range map[string]func(*cluster){
		"maintenance": func(c *cluster) { c.settings(c.NodeA, ranges, "maintenance = ['node-a']") },
		"edit":        func(c *cluster) { labtest.Check(c.t, c.NodeA.WriteSource("services.toml", files(c.B1))) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := newCluster(t, lab.NFT, 2)
			c.write(files(c.A1, c.B1))
			labtest.Start(t, c.NodeA)
			c.awaitHolder(c.NodeA, both[0])
			c.start(c.NodeB)
			tr := &traffic{t, []*lab.Traffic{c.Outside.StartTraffic(lab.UDP("10.62.66.100:53"), time.Millisecond)}}
			tr.more(10)
			drain(c)
			c.awaitHolder(c.NodeB, both[0])
			tr.end(0)
		})
	}
}

// With STILLPROXY_TEST_PEER_BINARY set to another release, this tries a group of both.
func TestAnAddressMovesThereAndBack(t *testing.T) {
	t.Parallel()
	c := newCluster(t, lab.NFT, 2)
	if path := os.Getenv("STILLPROXY_TEST_PEER_BINARY"); path != "" {
		c.NodeB.UseBinary(path)
	}
	c.startInTurn()
	labtest.Shell(t, c.NodeA, "ip route del default")
	c.awaitHolder(c.NodeB, both[0])
	c.awaitAnnounced(c.NodeA, both[1])

	labtest.Shell(t, c.NodeA, "ip route add default via "+c.Outside.IP.String())
	c.settings(c.NodeB, ranges, "maintenance = ['node-b']")
	c.awaitHolder(c.NodeA, both...)
	c.settings(c.NodeB, ranges)
	daemon(c.NodeA).Kill()
	c.awaitHolder(c.NodeB, both...)
	c.start(c.NodeA)
	daemon(c.NodeB).Kill()
	c.awaitHolder(c.NodeA, both...)
}
