package faults

import (
	"fmt"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestAnyChangeToOurTableIsRepaired(t *testing.T) {
	nftablesScene(t, rarelySync, func(t *testing.T, s *scene) {
		want := s.rules()
		for i, damage := range []string{
			"flush ruleset",
			"delete table ip6 stillproxy",
			"flush table ip stillproxy",
			"add table ip stillproxy { flags dormant; }",
			"delete element ip stillproxy address-slot-0 { 172.21.1.1 . tcp . 80 }; add element ip stillproxy address-slot-0 { 172.21.1.1 . tcp . 80 : 172.20.10.131 . 8080 }",
			"add element ip stillproxy address-slot-1 { 172.21.1.1 . tcp . 80 : 172.20.10.131 . 8080 }",
			"insert rule ip stillproxy services tcp dport { 80, 81 } drop",
			"add chain ip stillproxy forward-guard { policy drop; }",
			"add chain ip stillproxy extra { type filter hook forward priority 0; policy drop; }; add map ip stillproxy m { type inet_service : verdict; elements = { 1 : goto refuse } }",
		} {
			labtest.Check(t, s.node.Run("nft", damage))
			s.awaitRules(want)
			labtest.Eventually(t, func() error {
				if n := strings.Count(s.daemon.Log(), "repaired rules"); n <= i {
					return fmt.Errorf("%s: %d repairs are logged", damage, n)
				}
				return nil
			})
			labtest.Expect(t, s.A1, web, "b1")
			labtest.Expect(t, s.A1, web6, "b1")
		}
	})
}

func TestUDPClientThatBeganWithoutOurTableRecovers(t *testing.T) {
	nftablesScene(t, rarelySync, func(t *testing.T, s *scene) {
		s.daemon.Kill()
		labtest.Shell(t, s.node, "nft delete table ip stillproxy")
		client := labtest.Hold(t, s.A1, webUDP.Within(lab.Patience/200))
		if answer := client.Ask(); answer.Outcome == lab.Answered {
			t.Fatalf("with no rules the client got %s", answer)
		}
		labtest.Start(t, s.node)
		labtest.Eventually(t, func() error { return client.Ask().Err })
	})
}

func TestTableThatWasSavedAndLoadedAtBootIsCorrected(t *testing.T) {
	nftablesScene(t, "", func(t *testing.T, s *scene) {
		chosen, saved := s.A1.Ask(sticky).Backend, s.node.Path("nftables.conf")
		s.daemon.Kill()
		labtest.Shell(t, s.node, "{ echo flush ruleset; nft list ruleset; } >"+saved+"; nft -f "+saved)
		expectNoLoss := s.traffic()
		s.daemon = labtest.Start(t, s.node)
		if log := s.daemon.Log(); !strings.Contains(log, "chains_written=0 read") {
			t.Errorf("a start with nothing changed logged\n%s", log)
		}
		s.daemon.Kill()
		s.move(s.B2)
		labtest.Start(t, s.node)
		labtest.Expect(t, s.A1, moving, "b2")
		if got := s.A1.Sample(sticky, 30).Backends(); got != chosen {
			t.Errorf("the client went from %s to %s", chosen, got)
		}
		expectNoLoss()
	})
}

func TestNFTablesModeRunsNoProgram(t *testing.T) {
	t.Parallel()
	l := labtest.New(t, lab.Options{Backend: lab.Native})
	node := l.NodeA
	node.Setenv("PATH", t.TempDir())
	labtest.Check(t, node.WriteSource("steady.toml", steadyServices))
	daemon := labtest.Start(t, node)
	labtest.Expect(t, l.A1, web, "b1")
	labtest.Expect(t, l.A1, web6, "b1")
	labtest.Stillproxy(t, node, "status", "web")
	labtest.Check(t, daemon.Stop())
	labtest.Stillproxy(t, node, "cleanup")

	labtest.Check(t, node.WriteSettings(lab.Ranges+"proxy_mode = 'iptables'"))
	if r := node.Stillproxy("apply"); r.Code != 1 || !strings.Contains(r.Stderr, `proxy_mode = "nftables"`) {
		t.Errorf("without iptables: status %d, %q", r.Code, r.Stderr)
	}
}

func TestChangingTheModeLosesNoConnectionAndLeavesNothing(t *testing.T) {
	for name, firewall := range map[string]string{"open": "true", "firewall": "iptables -w -P FORWARD DROP; ip6tables -w -A FORWARD -j REJECT"} {
		t.Run(name, func(t *testing.T) {
			eachIPTablesScene(t, rarelySync, func(t *testing.T, s *scene) {
				labtest.Shell(t, s.node, firewall)
				labtest.Stillproxy(t, s.node, "reload")
				want, expectNoLoss := s.rules(), s.traffic()
				for _, restart := range []bool{false, true} {
					use := func(mode string) {
						if restart {
							s.daemon.Kill()
						}
						labtest.Check(t, s.node.WriteSettings(lab.Ranges+rarelySync+"\nproxy_mode = '"+mode+"'"))
						if restart {
							s.daemon = labtest.Start(t, s.node)
						}
						labtest.Stillproxy(t, s.node, "reload")
						labtest.Expect(t, s.Outside, lab.TCP("10.62.66.223:30080"), "b1:8080/rewritten")
					}
					use("nftables")
					got := s.rules()
					if !strings.Contains(got, "table ip stillproxy") || strings.Contains(got, "STILL-SERVICES") || strings.Contains(got, "STILL-GUARD") ||
						strings.Contains(got, "STILL-") != (name == "firewall") {
						t.Errorf("in nftables mode the kernel has\n%s", got)
					}
					use("iptables")
					s.awaitRules(want)
				}
				expectNoLoss()
			})
		})
	}
}

func TestAcceptsComeAndGoWithTheFirewall(t *testing.T) {
	eachIPTablesScene(t, rarelySync+"\nproxy_mode = 'nftables'", func(t *testing.T, s *scene) {
		want := s.rules()
		for range 2 {
			labtest.Shell(t, s.node, "iptables -w -P FORWARD DROP")
			labtest.Await(t, s.A1, web, "b1")
			labtest.Await(t, s.Outside, lab.TCP("10.62.66.223:30080"), "b1")
			labtest.Expect(t, s.A1, lab.TCP("172.20.10.130:8080"), "timeout")
			labtest.Shell(t, s.node, "iptables -w -P FORWARD ACCEPT")
			labtest.Stillproxy(t, s.node, "reload")
			s.awaitRules(want)
		}
		if strings.Contains(s.daemon.Log(), "repaired") {
			t.Errorf("it logged\n%s", s.daemon.Log())
		}
	})
}

func TestFirewallThatCannotBeOpenedIsAProblem(t *testing.T) {
	nftablesScene(t, rarelySync, func(t *testing.T, s *scene) {
		s.daemon.Kill()
		labtest.Shell(t, s.node, "iptables -w -A INPUT -p tcp --dport 9 -j DROP")
		s.node.Setenv("PATH", t.TempDir())
		s.daemon = labtest.Start(t, s.node)
		s.expectProblem(s.awaitState("degraded"), "install the iptables package")
		s.move(s.B2)
		labtest.Await(t, s.A1, moving, "b2")
	})
}

func TestTableThatCannotBeWrittenLosesNoChange(t *testing.T) {
	nftablesScene(t, rarelySync, func(t *testing.T, s *scene) {
		cause, unblock, err := s.node.BlockWrites()
		labtest.Check(t, err)
		s.expectProblem(s.awaitState("failing"), cause)
		s.move(s.B2)
		labtest.Expect(t, s.A1, web6, "b1")
		labtest.Check(t, unblock())
		labtest.Await(t, s.A1, moving, "b2")
		s.awaitState("ok")
	})
}
