package floating

import (
	"fmt"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestAnAddressLeavesAFailedNodeAndDoesNotReturn(t *testing.T) {
	t.Parallel()
	signal := func(s syscall.Signal) func(*cluster) {
		return func(c *cluster) { labtest.Check(c.t, daemon(c.NodeA).Signal(s)) }
	}
	for name, event := range map[string]struct{ fail, repair func(*cluster) }{
		"crash":  {func(c *cluster) { daemon(c.NodeA).Kill() }, func(c *cluster) { labtest.Start(c.t, c.NodeA) }},
		"freeze": {signal(syscall.SIGSTOP), signal(syscall.SIGCONT)},
		"link": {
			func(c *cluster) { c.port(c.NodeA, "down"); c.awaitProblem(c.NodeA, "the link of eth0 is down") },
			func(c *cluster) { c.port(c.NodeA, "up") },
		},
		"death": {
			func(c *cluster) { c.port(c.NodeA, "down"); daemon(c.NodeA).Kill() },
			func(c *cluster) { c.port(c.NodeA, "up"); labtest.Start(c.t, c.NodeA) },
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := running(t, 2)
			event.fail(c)
			c.awaitHolder(c.NodeB, both...)
			contains(t, daemon(c.NodeB).Log(), "node-a does not answer")

			// A thawed daemon first answers the questions that waited for it.
			tr := &traffic{t: t}
			if name != "freeze" {
				tr = c.allTraffic()
			}
			event.repair(c)
			c.awaitOK()
			tr.more(120) // longer than a node waits before it takes an address
			c.awaitAnnounced(c.NodeA)
			c.awaitHolder(c.NodeB, both...)
			tr.end(0)
		})
	}
}

func TestAClientThatMissesTheFirstAnnouncementsHearsALaterOne(t *testing.T) {
	c := running(t, 2)
	// A permanent entry ignores them, and a reachable one never asks.
	pin := func(state string) {
		for _, addr := range both {
			labtest.Shell(t, c.Outside, fmt.Sprintf("ip neighbour replace %s dev eth0 lladdr %s nud %s", addr, macOf(t, c.NodeA), state))
		}
	}
	pin("permanent")
	daemon(c.NodeA).Kill()
	c.awaitAnnounced(c.NodeB, both...)
	c.awaitAnswers(both[0], c.NodeB)
	pin("reachable")
	c.awaitHolder(c.NodeB, both...)
}

func TestARestartMovesNothingAndAStopDoesAfterTenSeconds(t *testing.T) {
	c := running(t, 3)
	tr := c.allTraffic()
	labtest.Check(t, daemon(c.NodeA).Stop())
	// These start while node-a cannot tell them what it holds: one remembers it, and one is told.
	labtest.Check(t, daemon(c.NodeB).Stop())
	labtest.Start(t, c.NodeB)
	daemon(c.Master).Kill()
	labtest.Start(t, c.Master)
	// Longer than a fail-over. So many requests could outlast the peers' wait on a busy machine.
	for began := time.Now(); time.Since(began) < 2600*time.Millisecond; {
		tr.more(5)
	}
	c.start(c.NodeA)
	c.awaitHolder(c.NodeA, both...)
	tr.end(0)

	stopped := time.Now()
	labtest.Check(t, daemon(c.NodeA).Stop())
	c.awaitAnnounced(c.NodeB, both[0])
	if waited := time.Since(stopped); waited < 10*time.Second {
		t.Errorf("the peers waited only %v", waited)
	}
	c.awaitHolder(c.NodeB, both[0])
	c.awaitHolder(c.Master, both[1])
	c.start(c.NodeA)
	c.awaitAnnounced(c.NodeA)
}

func TestAShutdownHandsOverBeforeTheDaemonEnds(t *testing.T) {
	c := running(t, 2)
	tr := c.newConnections()
	c.systemIs(c.NodeA, "stopping")
	labtest.Check(t, daemon(c.NodeA).Stop())
	contains(t, daemon(c.NodeA).Log(), "node-a is shutting down")
	c.port(c.NodeA, "down")
	c.awaitHolder(c.NodeB, both...)
	tr.end(1)
}

func TestMaintenanceHandsOverAndItsEndMovesNothing(t *testing.T) {
	c := running(t, 2)
	set := func(line string) {
		for _, h := range c.nodes {
			c.settings(h, ranges, line)
			labtest.Stillproxy(t, h, "reload")
		}
	}
	tr := c.newConnections()
	set("maintenance = ['node-a']")
	c.awaitHolder(c.NodeB, both...)
	tr.end(1)
	contains(t, daemon(c.NodeB).Log(), "node-a is in maintenance")

	tr = c.allTraffic()
	set("")
	tr.more(50)
	c.awaitAnnounced(c.NodeB, both...)
	tr.end(0)

	// node-a holds nothing now, and its name is known all the same.
	labtest.Check(t, daemon(c.NodeB).Stop())
	c.start(c.NodeB)
	set("maintenance = ['node-a']")
	c.awaitStatus(c.NodeB, "sure of node-a", func(s status) bool { return !strings.Contains(fmt.Sprint(s.Warnings), "matches no") })
}

func TestAFailingNodeHandsOverUnlessAllAreFailing(t *testing.T) {
	c := running(t, 2)
	fail := func(h *lab.Host) {
		labtest.Check(t, h.ReplaceTool("iptables-restore", "exit 1"), h.WriteSource("more.toml", service(2, onLAN)))
		_, err := daemon(h).WaitState("failing")
		labtest.Check(t, err)
	}
	tr := c.newConnections()
	fail(c.NodeA)
	c.awaitHolder(c.NodeB, both...)
	contains(t, daemon(c.NodeB).Log(), "node-a is failing")
	tr.end(1)

	tr = c.allTraffic()
	fail(c.NodeB)
	tr.more(50)
	c.awaitAnnounced(c.NodeB, both...)
	tr.end(0)
}

func TestANodeThatLosesItsTableHandsOver(t *testing.T) {
	t.Parallel()
	labtest.NeedTools(t, "nft")
	c := newCluster(t, lab.Native, 2)
	c.startInTurn()
	_, unblock, err := c.NodeA.BlockWrites()
	labtest.Check(t, err)
	c.awaitHolder(c.NodeB, both...)
	contains(t, daemon(c.NodeB).Log(), "node-a is failing")

	tr := c.allTraffic()
	labtest.Check(t, unblock())
	c.awaitOK()
	c.awaitAnnounced(c.NodeB, both...)
	tr.end(0)
}

func TestALocalPolicyFollowsTheEndpoints(t *testing.T) {
	t.Parallel()
	c := newCluster(t, lab.NFT, 2)
	local := func(pods ...*lab.Host) string {
		var list string
		for _, pod := range pods {
			list += fmt.Sprintf("'%s', '%s', ", pod.IP, pod.IP6)
		}
		return service(1, "external_traffic_policy = 'Local'\nhealth_check = { type = 'tcp', port = 8080, interval = '200ms' }\nendpoints = ["+list+"]", both...)
	}
	c.write(local(c.B1))
	c.start(c.nodes...)
	c.awaitHolder(c.NodeB, both...)

	c.write(local(c.A1, c.B1))
	labtest.Stillproxy(t, c.NodeA, "reload")
	c.B1.Echo.Stop()
	c.awaitHolder(c.NodeA, both...)
	contains(t, daemon(c.NodeA).Log(), "node-b has no usable local endpoint")
	for _, addr := range both {
		labtest.Expect(t, c.Outside, http(addr), "a1:8080/kept")
	}

	// No node has this endpoint. The holder learns of it last, so that no other is fit meanwhile.
	for _, h := range []*lab.Host{c.NodeB, c.NodeA} {
		labtest.Check(t, h.WriteSource("services.toml", local(c.web)))
		labtest.Stillproxy(t, h, "reload")
	}
	for _, addr := range both {
		c.awaitAnswers(addr, c.NodeA)
	}
	c.awaitAnnounced(c.NodeA, both...)
}

func TestAfterASplitTheNodeThatWasCutOffGivesWay(t *testing.T) {
	t.Parallel()
	for _, split := range []struct {
		nodes, cut, stays int
	}{{2, 0, 1}, {2, 1, 0}, {3, 2, 0}} {
		t.Run(fmt.Sprintf("node %d of %d", split.cut+1, split.nodes), func(t *testing.T) {
			c := running(t, split.nodes)
			cut, stays := c.nodes[split.cut], c.nodes[split.stays]
			c.port(cut, "nomaster")
			c.awaitHolder(stays, both...)
			c.awaitWarning(cut, "does not answer")
			c.awaitProblem(cut, "reaches no other machine")
			if split.cut == 0 {
				c.awaitAnnounced(cut, both...)
			} else {
				c.awaitAnnounced(cut)
			}
			// The client is as one that was on the other side.
			for _, addr := range both {
				labtest.Shell(t, c.Outside, fmt.Sprintf("ip neighbour replace %s dev eth0 lladdr %s nud reachable", addr, macOf(t, cut)))
			}
			c.port(cut, "master "+lab.Uplink)
			c.awaitAnnounced(cut)
			c.awaitHolder(stays, both...)
			c.awaitOK()
		})
	}
}

func TestPeersThatCannotTalkStillHaveOneHolder(t *testing.T) {
	t.Parallel()
	firewall := func(target string) func(*cluster) {
		return func(c *cluster) {
			for _, h := range c.nodes {
				labtest.Shell(c.t, h, fmt.Sprintf("for p in tcp udp; do iptables -A INPUT -p $p --dport 7956 -j %s; done", target))
			}
		}
	}
	for name, cause := range map[string]struct {
		make    func(*cluster)
		problem string
	}{
		"key":    {func(c *cluster) { c.key(c.NodeB, "another") }, "peer 10.62.66.223 has a different key"},
		"drop":   {firewall("DROP"), "a firewall probably blocks it: open TCP and UDP port 7956"},
		"reject": {firewall("REJECT"), "a firewall probably blocks it: open TCP and UDP port 7956"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := newCluster(t, lab.NFT, 2)
			cause.make(c)
			// Both take the addresses, and only then see each other.
			isolate := func(state string) {
				for _, h := range c.nodes {
					c.port(h, "type bridge_slave isolated "+state)
				}
			}
			isolate("on")
			for _, h := range c.nodes {
				labtest.Start(t, h)
			}
			for _, h := range c.nodes {
				c.awaitAnnounced(h, both...)
			}
			isolate("off")
			c.awaitAnnounced(c.NodeB)
			c.awaitHolder(c.NodeA, both...)

			tr := c.allTraffic()
			c.awaitProblem(c.NodeB, cause.problem)
			tr.more(100) // longer than an answer counts
			tr.end(0)

			daemon(c.NodeA).Kill()
			c.awaitHolder(c.NodeB, both...)
		})
	}
}

// It is not parallel, so as not to load the other tests.
func TestABusyMachineMovesNothing(t *testing.T) {
	c := newCluster(t, lab.NFT, 3)
	c.startInTurn()
	tr := c.allTraffic()
	for range 3 * runtime.NumCPU() {
		labtest.Check(t, c.web.Command("timeout", "--foreground", "60", "sh", "-c", "while :; do :; done").Start())
	}
	tr.more(250)
	tr.end(0)
	for _, h := range c.nodes {
		if moves(h) != len(both) {
			t.Errorf("%s saw %d moves, not only the first", h.Name, moves(h))
		}
	}
}
