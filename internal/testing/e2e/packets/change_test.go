package packets

import (
	"fmt"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// held is a set of open flows to the web service: by each kind of address, in both families.
type held struct {
	t     *testing.T
	conns map[string]*lab.Conn
}

func (c cluster) hold(protocol string) held {
	h := held{c.t, map[string]*lab.Conn{}}
	for _, p := range []path{
		{client: c.A1, target: "$1:80"},
		{client: c.NodeA, target: "$1:80"},
		{client: c.Outside, target: "$x1:80"},
		{client: c.Outside, target: "$node-a:30080"},
	} {
		for _, f := range c.to(p.target + protocol) {
			h.conns[p.client.Name+" to "+f.String()] = labtest.Hold(c.t, p.client, f)
		}
	}
	return h
}

func (h held) expect(when, backend string) {
	h.t.Helper()
	for name, conn := range h.conns {
		conn.Timeout = 10 * time.Second
		if got := conn.Ask(); got.Backend != backend {
			h.t.Errorf("%s, %s: got %s, want %s", when, name, got, backend)
		}
	}
}

// await keeps asking, which keeps a stale conntrack entry alive: only its deletion moves a flow.
func (h held) await(when, backend string) {
	h.t.Helper()
	for name, conn := range h.conns {
		conn.Timeout = 300 * time.Millisecond
		labtest.Eventually(h.t, func() error {
			if got := conn.Ask(); got.Backend != backend {
				return fmt.Errorf("%s, %s: got %s, want %s", when, name, got, backend)
			}
			return nil
		})
	}
}

func (h held) expectNoAnswer(when string) {
	h.t.Helper()
	for name, conn := range h.conns {
		conn.Timeout = 100 * time.Millisecond
		if got := conn.Ask(); got.Outcome == lab.Answered {
			h.t.Errorf("%s, %s: got %s", when, name, got)
		}
	}
}

func TestOpenTCPConnectionsGoOn(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.routeFromOutside()
		c.iptables(c.NodeA, "-P FORWARD DROP") // They must also stay let through.
		other := plain(2, "$b2")
		c.serve(c.NodeA, other+web("$b1"))
		open := c.hold("")
		for _, step := range []struct{ when, services, newFlows string }{
			{"drained", web(`$b1{state = "draining"}, $b2`), "b2"},
			{"removed", web("$a2"), "a2"},
			{"with no endpoint left", web(""), "refused"},
			{"with the service deleted", "", "refused"},
		} {
			c.change(c.NodeA, other+step.services)
			open.expect(step.when, "b1")
			c.expect(path{c.A1, "$1:80", step.newFlows})
		}
	})
}

func TestUDPClientWithOneSocketMoves(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.routeFromOutside()
		// No entry expires by itself during the test. Another program's rule has conntrack running.
		c.iptables(c.NodeA, "-A INPUT -m conntrack --ctstate ESTABLISHED")
		labtest.Check(t, c.NodeA.SetSysctls("net.netfilter.nf_conntrack_udp_timeout=900"))
		open := c.hold("/udp")
		open.expectNoAnswer("before the first start")

		// A reload returns after its sync, so the very next datagram must go the new way.
		daemon := c.serve(c.NodeA, web("$b1"))
		open.await("at the first start", "b1")

		c.change(c.NodeA, web("$b1, $b2{weight = 1000}"))
		open.expect("with an endpoint added", "b1")

		c.change(c.NodeA, web("$b2"))
		open.expect("with its endpoint removed", "b2")

		c.change(c.NodeA, web("$a2"))
		open.expect("with its endpoint replaced", "a2")

		c.change(c.NodeA, web(""))
		open.expectNoAnswer("with no endpoint")

		c.change(c.NodeA, web("$b1"))
		open.await("with a first endpoint", "b1") // A refusal may still wait in the socket.

		labtest.Check(t, daemon.Stop())
		c.serve(c.NodeA, web("$b2"))
		open.expect("after a change while the daemon was down", "b2")

		c.change(c.NodeA, plain(2, "$b1"))
		open.expectNoAnswer("with the service deleted")
	})
}

func TestUDPClientLeavesADeadEndpoint(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.routeFromOutside()
		c.serve(c.NodeA, web("$b1, $b2{backup = true}")+`health_check = { type = "tcp", interval = "200ms", timeout = "2s", fall = 2 }`)
		open := c.hold("/udp")
		open.await("at first", "b1")
		c.B1.Echo.Stop()
		open.await("with its endpoint dead", "b2")
	})
}
