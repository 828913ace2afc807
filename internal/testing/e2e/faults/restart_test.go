package faults

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

var writingTools = []string{"iptables", "ip6tables", "iptables-restore", "ip6tables-restore"}

func TestRestartsLoseNoConnectionAndKeepAffinity(t *testing.T) {
	eachScene(t, "", func(t *testing.T, s *scene) {
		chosen := s.A1.Ask(sticky).Backend
		expectNoLoss := s.traffic()
		for i, to := range []*lab.Host{s.B2, s.B1, s.B2, s.B1} {
			if i%2 == 0 {
				labtest.Check(t, s.daemon.Stop())
			} else {
				s.daemon.Kill()
			}
			s.move(to)
			// A new time-out has the sticky service's own chain written again.
			labtest.Check(t, s.node.WriteSource("steady.toml", steadyServices+fmt.Sprintf("session_affinity_timeout = %d", 600+i)))
			s.daemon = labtest.Start(t, s.node)
			labtest.Expect(t, s.A1, moving, to.Name)
			if got := s.A1.Sample(sticky, 30).Backends(); got != chosen {
				t.Errorf("the client went from %s to %s", chosen, got)
			}
		}
		expectNoLoss()
	})
}

func TestStartWithNothingChangedWritesNothing(t *testing.T) {
	eachIPTablesScene(t, "", func(t *testing.T, s *scene) {
		s.daemon.Kill()
		log := s.node.Path("writes")
		for _, tool := range writingTools {
			labtest.Check(t, s.node.ReplaceTool(tool, `[ "$1" = --version ] || echo "$0 $*" >>`+log+`; exec "$REAL" "$@"`))
		}
		s.daemon = labtest.Start(t, s.node)
		labtest.Stillproxy(t, s.node, "reload")
		if writes, err := os.ReadFile(log); err == nil || strings.Contains(s.daemon.Log(), "route set") {
			t.Errorf("it ran\n%s\nand logged\n%s", writes, s.daemon.Log())
		}
		s.move(s.B2)
		labtest.Stillproxy(t, s.node, "reload")
		if writes, _ := os.ReadFile(log); strings.Count(string(writes), "\n") != 1 {
			t.Errorf("one change ran\n%s", writes)
		}
	})
}

func TestKillAfterAnyWriteOfAFirstStartConverges(t *testing.T) {
	eachIPTablesScene(t, "", func(t *testing.T, s *scene) {
		want := s.rules()
		labtest.Check(t, s.daemon.Stop())
		labtest.Stillproxy(t, s.node, "cleanup")
		for _, tool := range writingTools {
			labtest.Check(t, s.node.ReplaceTool(tool, `"$REAL" "$@" || exit; [ "$1" = --version ] || kill -9 $PPID`))
		}
		kills := 0
		for ; kills < 50; kills++ {
			daemon, err := s.node.LaunchDaemon()
			labtest.Check(t, err)
			if daemon.WaitReady() == nil {
				break
			}
			<-daemon.Done()
		}
		if kills < 10 || kills == 50 {
			t.Fatalf("it took %d kills", kills)
		}
		s.awaitRules(want)
		labtest.Expect(t, s.node, web, "b1")
	})
}

func TestNextStartRemovesLeftovers(t *testing.T) {
	eachScene(t, "", func(t *testing.T, s *scene) {
		want := s.rules()
		labtest.Check(t, s.node.WriteSource("extra.toml", "[services.extra]\ncluster_ip = '172.21.1.9'\nports = 8080\nendpoints = '172.20.10.66'"))
		labtest.Await(t, s.node, lab.TCP("172.21.1.9:8080"), "a1")
		expectNoLoss := s.traffic()
		s.daemon.Kill()
		labtest.Check(t, s.node.RemoveSource("extra.toml"))
		labtest.Shell(t, s.node, `
			iptables -w -t nat -N STILL-SVC-HALFDONE
			iptables -w -t nat -N STILL-SERVICES || true
			iptables -w -t nat -A PREROUTING -j STILL-SERVICES
			ip route add 172.29.0.0/16 dev docker0 proto 115`)
		labtest.Start(t, s.node)
		if got := s.rules(); got != want {
			t.Errorf("the kernel has\n%s\nand should have\n%s", got, want)
		}
		expectNoLoss()
	})
}

func TestSecondWriterIsRefused(t *testing.T) {
	eachScene(t, "", func(t *testing.T, s *scene) {
		for _, command := range []string{"run", "apply", "cleanup"} {
			if r := s.node.Stillproxy(command); r.Code != 1 || !strings.Contains(r.Stderr, fmt.Sprintf("process %d", s.daemon.PID())) {
				t.Errorf("%s beside a daemon: status %d, %q", command, r.Code, r.Stderr)
			}
		}
		labtest.Start(t, s.NodeB)
		s.awaitState("ok")
	})
}

func TestStatusFindsTheDaemonAfterRunDirChanged(t *testing.T) {
	eachScene(t, "", func(t *testing.T, s *scene) {
		labtest.Check(t, s.node.WriteSettings(lab.Ranges+fmt.Sprintf("run_dir = %q", s.node.Path("elsewhere"))))
		labtest.Stillproxy(t, s.node, "reload")
		if out := labtest.Stillproxy(t, s.node, "status"); !strings.Contains(out, "needs a restart") {
			t.Errorf("status says\n%s", out)
		}
	})
}
