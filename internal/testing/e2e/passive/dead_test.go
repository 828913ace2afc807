package passive

import (
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestSilentEndpointFailsNoConnectionAndComesBack(t *testing.T) {
	withService(t, onePort+four, func(t *testing.T, l *lab.Lab) {
		labtest.Expect(t, l.A1, web, "a2 b1 b2 b3")
		// In this order, as nothing can save a connection that b1 has just accepted.
		labtest.Check(t, l.B1.Echo.Silence())
		stop := connect(t, l.A1, web)
		awaitLog(t, l, "endpoint is down", 1)
		if answers := stop(); failures(answers) > 0 {
			t.Errorf("%d of %d connections failed", failures(answers), len(answers))
		}
		labtest.Expect(t, l.A1, web, "a2 b2 b3")

		const why = "passive check: port 8080: no answer"
		expectIn(t, labtest.Stillproxy(t, l.NodeA, "status", "shop/web"), why)
		expectIn(t, labtest.Stillproxy(t, l.NodeA, "history", "shop/web"), "172.20.10.130", why)
		expectIn(t, metrics(t, l), `stillproxy_passive_check_out{reason="silent",service="shop/web",target="172.20.10.130:8080"} 1`)
		labtest.Stillproxy(t, l.NodeA, "diff")

		labtest.Check(t, l.B1.Echo.Start())
		awaitLog(t, l, "endpoint is up", 1)
		labtest.Expect(t, l.A1, web, "a2 b1 b2 b3")
	})
}

func TestRefusingEndpointIsOutUntilARestart(t *testing.T) {
	withService(t, onePort+four, func(t *testing.T, l *lab.Lab) {
		// Chance or a busy machine can spoil one try, but not all.
		for try := 1; ; try++ {
			labtest.Expect(t, l.A1, web, "a2 b1 b2 b3")
			stop := connect(t, l.A1, web)
			l.B1.Echo.Stop()
			awaitLog(t, l, "endpoint is down", try)
			failed := failures(stop())
			t.Logf("%d connections failed", failed)
			if failed <= 5 {
				break
			} else if try == 4 {
				t.Fatal("more than 5 connections failed in each try")
			}
			labtest.Check(t, l.B1.Echo.Start())
			awaitLog(t, l, "endpoint is up", try)
		}
		labtest.Expect(t, l.A1, web, "a2 b2 b3")
		expectIn(t, metrics(t, l), `stillproxy_passive_check_out{reason="refusing"`)

		labtest.Stillproxy(t, l.NodeA, "diff")
		l.NodeA.Daemons()[0].Kill()
		labtest.Check(t, l.B1.Echo.Start())
		labtest.Start(t, l.NodeA)
		labtest.Expect(t, l.A1, web, "a2 b1 b2 b3")
		labtest.Stillproxy(t, l.NodeA, "diff")
	})
}

func TestOnlyNewConnectionsToTheDeadPortMove(t *testing.T) {
	const ports = `ports = [
  { name = "web", port = 80, target_port = 8080 },
  { name = "datagrams", port = "80/udp", target_port = 8080 },
  { name = "admin", port = 90, target_port = 9000 },
]
`
	withService(t, addresses+ports+two, func(t *testing.T, l *lab.Lab) {
		held := []*lab.Conn{holdAtB1(t, l.A1, web), holdAtB1(t, l.A1, lab.UDP("172.21.1.1:80"))}
		labtest.Shell(t, l.B1, "iptables -w -A INPUT -p tcp --syn --dport 8080 -j DROP")
		stop := connect(t, l.A1, web)
		awaitLog(t, l, "endpoint is down", 1)
		stop()
		labtest.Expect(t, l.A1, web, "b2")
		labtest.Expect(t, l.A1, lab.TCP("172.21.1.1:90"), "b1 b2")
		labtest.Expect(t, l.A1, lab.UDP("172.21.1.1:80"), "b1 b2")
		for _, conn := range held {
			if answer := conn.Ask(); answer.Backend != "b1" {
				t.Errorf("an open connection met %s", answer)
			}
		}
	})
}

// The one connection is the only sign of the fault, and must itself be moved.
func TestWaitingClientWithAffinityMoves(t *testing.T) {
	const keys = `cluster_ip = "fd00:21::1"
ports = [{ port = 80, target_port = 8080 }]
endpoints = ["fd00:20:128::130", "fd00:20:128::131"]
session_affinity = "ClientIP"
`
	withService(t, keys, func(t *testing.T, l *lab.Lab) {
		flow := lab.TCP("[fd00:21::1]:80").Within(lab.Patience)
		was := l.NodeA.Ask(flow)
		labtest.Check(t, was.Err)
		labtest.Check(t, l.Host(was.Backend).Echo.Silence())
		now := l.NodeA.Ask(flow)
		labtest.Check(t, now.Err, l.Host(was.Backend).Echo.Start())
		awaitLog(t, l, "endpoint is up", 1)
		labtest.Expect(t, l.NodeA, flow, now.Backend)
	})
}

func TestFailuresBringAHealthCheckForward(t *testing.T) {
	withService(t, onePort+two+`health_check = { type = "tcp", interval = "1h" }`, func(t *testing.T, l *lab.Lab) {
		l.B2.Echo.Stop()
		stop := connect(t, l.A1, web)
		awaitLog(t, l, "endpoint is down", 1)
		stop()
		labtest.Expect(t, l.A1, web, "b1")
		if status := labtest.Stillproxy(t, l.NodeA, "status", "shop/web"); strings.Contains(status, "passive") {
			t.Errorf("the health check did not decide:\n%s", status)
		}
	})
}

func TestWaitingClientsMoveWhenAllEndpointsDrain(t *testing.T) {
	const endpoints = `endpoints = [{ address = "172.20.10.130", state = "draining" }, { address = "172.20.10.131", state = "draining" }]`
	withService(t, onePort+endpoints, func(t *testing.T, l *lab.Lab) {
		labtest.Check(t, l.B1.Echo.Silence())
		labtest.Expect(t, l.A1, web, "b2")
	})
}

func TestOutsideClientsLeaveAnEndpointWhoseFirewallRejectsAll(t *testing.T) {
	withService(t, addresses+"ports = [{ port = 80, target_port = 8080, node_port = 30080 }]\n"+two, func(t *testing.T, l *lab.Lab) {
		flow := lab.TCP("10.62.66.223:30080")
		labtest.Expect(t, l.Outside, flow.From(lab.OutsideIP2), "b1 b2")
		labtest.Shell(t, l.B1, "iptables -w -A INPUT -p tcp -j REJECT")
		labtest.Check(t, l.B1.LiftICMPLimits())
		stop := connect(t, l.Outside, flow)
		awaitLog(t, l, "endpoint is down", 1)
		t.Logf("%d connections failed", failures(stop()))
		labtest.Expect(t, l.Outside, flow, "b2")
	})
}
