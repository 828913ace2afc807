package passive

import (
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// brief lasts until a second SYN.
var brief = web.Within(1500 * time.Millisecond)

func TestEndpointStaysForTheClientThatAPolicyLetsIn(t *testing.T) {
	withService(t, onePort+two, func(t *testing.T, l *lab.Lab) {
		// a1 then connects no more, and a2 was never let in.
		holdAtB1(t, l.A1, web)
		labtest.Shell(t, l.B1, "iptables -w -A INPUT -p tcp ! -s 172.20.10.66 -j DROP")
		probes := countSYNs(t, l.B1, fromNode)
		connect(t, l.A2, brief)
		expectKept(t, l, probes, secondExam)
		labtest.Expect(t, l.A1, web, "b1 b2")
	})
}

func TestEndpointStaysWhenANewPolicyRejectsAClient(t *testing.T) {
	withService(t, onePort+two, func(t *testing.T, l *lab.Lab) {
		labtest.Expect(t, l.A1, web, "b1 b2")
		labtest.Expect(t, l.A2, web, "b1 b2")
		stop := connect(t, l.A1, web)
		labtest.Shell(t, l.B1, "iptables -w -A INPUT -p tcp ! -s 172.20.10.66 -j REJECT --reject-with tcp-reset")
		probes := countSYNs(t, l.B1, fromNode)
		connect(t, l.A2, brief)
		expectKept(t, l, probes, secondExam)
		if answers := stop(); answers.Backends() != "b1 b2" {
			t.Errorf("the client that is let in met %s", answers.Backends())
		}
	})
}

func TestClientThatFailsAloneTakesNothingOut(t *testing.T) {
	withService(t, onePort+two, func(t *testing.T, l *lab.Lab) {
		labtest.Shell(t, l.B1, "iptables -w -A INPUT -p tcp -s 172.20.10.66 -j DROP")
		labtest.Shell(t, l.B1, "iptables -w -A INPUT -p tcp -s 172.20.10.67 -j REJECT --reject-with tcp-reset")
		probes := countSYNs(t, l.B1, fromNode)
		connect(t, l.A1, brief)
		connect(t, l.A2, brief)
		expectKept(t, l, probes, secondExam)
	})
}

func TestLastEndpointStays(t *testing.T) {
	for name, keys := range map[string]string{
		"ready": `endpoints = [
  "172.20.10.130", { address = "172.20.10.131", backup = true }, { address = "172.20.10.67", state = "draining" },
]`,
		"local": `endpoints = [{ address = "172.20.10.130", node = "node-a" }, { address = "172.20.10.131", node = "node-b" }]
internal_traffic_policy = "Local"`,
	} {
		t.Run(name, func(t *testing.T) {
			withService(t, onePort+keys, func(t *testing.T, l *lab.Lab) {
				l.B1.Echo.Stop()
				probes := countSYNs(t, l.B1, fromNode)
				stop := connect(t, l.A1, web)
				expectKept(t, l, probes, secondExam)
				if met := stop().Backends(); met != "refused" {
					t.Errorf("connections met %s", met)
				}
				labtest.Check(t, l.B1.Echo.Start())
				labtest.Expect(t, l.A1, web, "b1")
			})
		})
	}
}

func TestKeyTurnsItOff(t *testing.T) {
	withService(t, onePort+two+"passive_check = false", func(t *testing.T, l *lab.Lab) {
		l.B1.Echo.Stop()
		probes := countSYNs(t, l.B1, fromNode)
		clients := countSYNs(t, l.B2, "")
		connect(t, l.A1, web)
		expectKept(t, l, clients, 20)
		if n := probes(); n > 0 {
			t.Errorf("%d probes came", n)
		}
		labtest.Check(t, l.NodeA.WriteSettings(lab.Ranges+"[overrides.\"*/*\"]\npassive_check = true\n"))
		awaitLog(t, l, "endpoint is down", 1)
		expectIn(t, labtest.Stillproxy(t, l.NodeA, "history", "shop/web"), "passive_check false → true")
	})
}
