package faults

import (
	"fmt"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// With an hour between periodic syncs, only the quick checks can repair in time.
const rarelySync = "sync_period = '1h'"

func TestFlushedRulesAreRepaired(t *testing.T) {
	eachIPTablesScene(t, rarelySync, func(t *testing.T, s *scene) {
		want := s.rules()
		for i, damage := range []string{
			"iptables -w -F",
			"iptables -w -t nat -F",
			"ip6tables -w -t nat -F",
			"iptables -w -t nat -D OUTPUT -j STILL-SERVICES",
			"iptables -w -t nat -D STILL-ADDRESSES 1",
			// What firewalld and iptables.service do on a reload.
			`printf '*nat\nCOMMIT\n*filter\n:FORWARD DROP [0:0]\n-A FORWARD -j REJECT\nCOMMIT\n' | iptables-restore -w`,
		} {
			labtest.Shell(t, s.node, damage)
			s.awaitRules(want)
			labtest.Eventually(t, func() error {
				if n := strings.Count(s.daemon.Log(), "repaired rules"); n <= i {
					return fmt.Errorf("%s: %d repairs are logged", damage, n)
				}
				return nil
			})
			labtest.Expect(t, s.A1, web, "b1")
			labtest.Expect(t, s.A1, web6, "b1")
			labtest.Expect(t, s.node, web, "b1")
		}
	})
}

func TestUDPClientThatBeganDuringAFlushRecovers(t *testing.T) {
	eachIPTablesScene(t, rarelySync, func(t *testing.T, s *scene) {
		gate := s.node.Path("gate")
		labtest.Check(t, s.node.ReplaceTool("iptables-save", `until [ -e `+gate+` ]; do sleep 0.05; done; exec "$REAL" "$@"`))
		labtest.Shell(t, s.node, "iptables -w -t nat -F PREROUTING")
		client := labtest.Hold(t, s.A1, webUDP.Within(lab.Patience/200))
		if answer := client.Ask(); answer.Outcome == lab.Answered {
			t.Fatalf("with no rules the client got %s", answer)
		}
		labtest.Shell(t, s.node, "touch "+gate)
		labtest.Eventually(t, func() error { return client.Ask().Err })
	})
}

func TestEditedRuleIsRepaired(t *testing.T) {
	eachIPTablesScene(t, "sync_period = '1s'", func(t *testing.T, s *scene) {
		want, expectNoLoss := s.rules(), s.traffic()
		// The same size and count: on legacy only a full read shows it.
		labtest.Shell(t, s.node, `
			chain=$(iptables-save | sed -n 's/.*"default.moving" -g //p')
			iptables -w -t nat -R $chain 1 -p tcp -j DNAT --to-destination 172.20.10.131:8080`)
		s.awaitRules(want)
		labtest.Check(t, s.daemon.WaitLog("repaired rules"))
		labtest.Expect(t, s.A1, moving, "b1")
		expectNoLoss()
	})
}

func TestFirewallAddedLaterIsPassed(t *testing.T) {
	eachScene(t, rarelySync, func(t *testing.T, s *scene) {
		labtest.Check(t, s.node.LiftICMPLimits()) // The flows before the repair would use them up.
		labtest.Shell(t, s.node, "iptables -w -I FORWARD -j REJECT")
		labtest.Await(t, s.A1, web, "b1")
		labtest.Expect(t, s.A1, lab.TCP("172.20.10.130:8080"), "refused")
	})
}

func TestRouteIsRepaired(t *testing.T) {
	eachScene(t, rarelySync, func(t *testing.T, s *scene) {
		want, expectNoLoss := s.rules(), s.traffic()
		labtest.Shell(t, s.node, "ip route del 172.21.0.0/16")
		s.awaitRules(want)
		labtest.Check(t, s.daemon.WaitLog("repaired a service route"))
		expectNoLoss()

		labtest.Shell(t, s.node, "ip link set docker0 down; ip link set docker0 up")
		s.awaitRules(want)
		labtest.Await(t, s.A1, web, "b1")
		labtest.Expect(t, s.node, web, "b1")
	})
}

func TestPodRangeOutlastsARestartOfFlannel(t *testing.T) {
	eachScene(t, rarelySync, func(t *testing.T, s *scene) {
		labtest.Check(t, s.WriteFlannelEnv(s.node), s.node.WriteSettings("service_cidr = '172.21.0.0/16'"))
		labtest.Stillproxy(t, s.node, "reload")
		want := s.rules()
		labtest.Shell(t, s.node, "rm "+s.node.FlannelEnv())
		labtest.Stillproxy(t, s.node, "reload")
		if got := s.rules(); got != want || !strings.Contains(got, " 172.20.0.0/16") {
			t.Errorf("the kernel has\n%s\nand had\n%s", got, want)
		}
		labtest.Stillproxy(t, s.node, "diff")
	})
}
