package faults

import (
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// expectOK asks doctor too, as the daemon shows a finding only after a moment.
func (s *scene) expectOK() {
	labtest.Stillproxy(s.t, s.node, "reload")
	s.awaitState("ok")
	if report := s.node.Stillproxy("doctor").Stdout; strings.Contains(report, "endpoint-route:") {
		s.t.Error(report)
	}
}

func TestDeadOverlayIsNotOK(t *testing.T) {
	eachScene(t, "", func(t *testing.T, s *scene) {
		const restoreRoute = "ip route add 172.20.10.128/26 via 172.20.10.128 dev flannel.1 onlink"
		peer := labtest.Shell(t, s.node, "ip neigh show 172.20.10.128 dev flannel.1 | grep -o 'lladdr [0-9a-f:]*'")

		labtest.Shell(t, s.node, "ip link set flannel.1 down")
		s.expectProblem(s.awaitState("degraded"), "the overlay flannel.1 is down")
		labtest.Expect(t, s.A1, web, "timeout")
		s.move(s.A2)
		labtest.Await(t, s.A1, moving, "a2")

		// The routes do not come back with the link, and a daemon that starts now sees that too.
		labtest.Shell(t, s.node, "ip link set flannel.1 up")
		labtest.Check(t, s.daemon.Stop())
		s.daemon = labtest.Start(t, s.node)
		s.expectProblem(s.awaitState("degraded"), "the overlay flannel.1 has no routes")
		labtest.Expect(t, s.A1, web, "timeout")

		labtest.Shell(t, s.node, restoreRoute+"; ip neigh replace 172.20.10.128 dev flannel.1 "+peer)
		s.awaitState("ok")
		labtest.Expect(t, s.A1, web, "b1")
	})
}

// With no periodic check to come, only the route's own event can change the state.
func TestRoutesOfARoutingDaemonCount(t *testing.T) {
	nftablesScene(t, "sync_period = '1h'\n", func(t *testing.T, s *scene) {
		const route = "172.20.10.128/26 via 172.20.10.128 dev flannel.1 onlink"
		labtest.Shell(t, s.node, "ip -4 route flush dev flannel.1")
		for _, protocol := range []string{"bird", "bgp", "zebra"} {
			s.expectProblem(s.awaitState("degraded"), "the overlay flannel.1 has no routes")
			labtest.Shell(t, s.node, "ip route add "+route+" proto "+protocol)
			s.awaitState("ok")
			labtest.Expect(t, s.A1, web, "b1")
			labtest.Shell(t, s.node, "ip route del "+route)
		}
		// A route that avoids the overlay serves as well.
		s.awaitState("degraded")
		labtest.Shell(t, s.node, "ip route add 172.20.10.128/26 via 10.62.66.224 proto bird")
		s.awaitState("ok")
	})
}

func TestIdleOverlayIsOK(t *testing.T) {
	nftablesScene(t, "", func(t *testing.T, s *scene) {
		// Direct routing: the nodes reach each other's pods over the LAN.
		labtest.Shell(t, s.node, "ip link set flannel.1 down; ip route add 172.20.10.128/26 via 10.62.66.224")
		labtest.Shell(t, s.NodeB, "ip route replace 172.20.10.64/26 via 10.62.66.223")
		s.expectOK()
		labtest.Expect(t, s.A1, web, "b1")

		// A node that is alone has only its own pods.
		labtest.Shell(t, s.node, "ip route del 172.20.10.128/26")
		s.awaitState("degraded")
		s.move(s.A2)
		labtest.Check(t, s.node.WriteSource("steady.toml", "# none\n"))
		s.expectOK()
		labtest.Expect(t, s.A1, moving, "a2")

		// One changed service is enough, with no event on the host.
		s.move(s.B1)
		s.expectProblem(s.awaitState("degraded"), "the overlay flannel.1 is down")
		s.move(s.A2)
		s.awaitState("ok")
	})
}

func TestDownLinkMattersWhereNoOtherRouteLeadsToItsEndpoints(t *testing.T) {
	nftablesScene(t, "", func(t *testing.T, s *scene) {
		labtest.Check(t, s.node.WriteSource("db.toml", "[services.db]\ncluster_ip = '172.21.1.9'\nports = [5432]\nendpoints = '10.70.0.2'\n"))
		labtest.Shell(t, s.node, "ip link add storage type bridge; ip address add 10.70.0.1/24 dev storage")
		s.expectOK()

		labtest.Shell(t, s.node, "ip route del default")
		s.expectProblem(s.awaitState("degraded"), "the link storage is down")
		labtest.Expect(t, s.A1, lab.TCP("172.21.1.9:5432"), "unreachable")
		labtest.Expect(t, s.A1, web, "b1")

		labtest.Shell(t, s.node, "ip link set storage up")
		s.awaitState("ok")
	})
}
