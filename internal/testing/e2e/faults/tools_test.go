package faults

import (
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// expectKeptThenApplied makes two changes while the kernel cannot be written.
func (s *scene) expectKeptThenApplied(cause string, fix func()) {
	s.t.Helper()
	expectNoLoss := s.traffic()
	s.move(s.A2)
	s.expectProblem(s.awaitState("failing"), cause)
	labtest.Expect(s.t, s.A1, moving, "b1")
	s.move(s.B2)
	fix()
	labtest.Await(s.t, s.A1, moving, "b2")
	s.awaitState("ok")
	expectNoLoss()
}

func TestFailingRestoreLosesNoChange(t *testing.T) {
	eachIPTablesScene(t, rarelySync, func(t *testing.T, s *scene) {
		labtest.Check(t, s.node.ReplaceTool("iptables-restore", "echo 'out of memory' >&2; exit 4"))
		s.expectKeptThenApplied("out of memory", func() {
			if r := s.node.Stillproxy("reload"); r.Code != 1 || !strings.Contains(r.Stderr, "out of memory") {
				t.Errorf("reload: status %d, %q", r.Code, r.Stderr)
			}
			labtest.Check(t, s.node.RestoreTool("iptables-restore"))
		})
	})
}

func TestHangingRestoreIsEnded(t *testing.T) {
	eachIPTablesScene(t, rarelySync, func(t *testing.T, s *scene) {
		once := s.node.Path("hung")
		labtest.Check(t, s.node.ReplaceTool("iptables-restore", `[ -e `+once+`.over ] && exec "$REAL" "$@"; echo $$ >>`+once+`; sleep 600; exit 1`))
		s.expectKeptThenApplied("did not finish", func() {
			labtest.Shell(t, s.node, "touch "+once+".over; ! kill -0 $(head -n1 "+once+")")
		})
	})
}

func TestHangingJumpCallIsEnded(t *testing.T) {
	eachIPTablesScene(t, rarelySync, func(t *testing.T, s *scene) {
		want, hung := s.rules(), s.node.Path("hung")
		// Only the first write hangs. The checks beside the loop call the program too.
		labtest.Check(t, s.node.ReplaceTool("iptables", `case "$*" in *"-j STILL-INPUT"*) ;; *) exec "$REAL" "$@" ;; esac
			[ -e `+hung+` ] && exec "$REAL" "$@"; echo $$ >`+hung+`; sleep 600; exit 1`))
		labtest.Check(t, s.node.Run(s.node.RealTool("iptables"), "-w", "-D", "INPUT", "-j", "STILL-INPUT"))
		labtest.Check(t, s.daemon.WaitLog("iptables did not finish"))
		s.awaitRules(want)
		// It stays a zombie until a goroutine that the daemon does not wait for has reaped it.
		labtest.Eventually(t, func() error { return s.node.Run("sh", "-c", "! kill -0 $(cat "+hung+")") })
	})
}

func TestHeldLockLosesNoChange(t *testing.T) {
	eachIPTablesScene(t, rarelySync, func(t *testing.T, s *scene) {
		lock, err := os.OpenFile(s.node.LockFile(), os.O_CREATE|os.O_RDONLY, 0o600)
		labtest.Check(t, err)
		defer lock.Close()
		labtest.Check(t, unix.Flock(int(lock.Fd()), unix.LOCK_EX))
		if s.node.Backend == lab.NFT {
			// nftables has transactions in place of the lock.
			s.move(s.B2)
			labtest.Await(t, s.A1, moving, "b2")
			return
		}
		s.expectKeptThenApplied("xtables lock", func() { labtest.Check(t, unix.Flock(int(lock.Fd()), unix.LOCK_UN)) })
	})
}

func TestFaultInOneFamilyDoesNotHoldUpTheOther(t *testing.T) {
	eachIPTablesScene(t, rarelySync, func(t *testing.T, s *scene) {
		labtest.Check(t, s.node.ReplaceTool("iptables-restore", "exit 4"))
		labtest.Check(t, s.node.WriteSource("steady.toml", strings.NewReplacer("::130", "::131", `["172.20.10.130",`, `["172.20.10.131",`).Replace(steadyServices)))
		s.awaitState("failing")
		labtest.Expect(t, s.A1, web6, "b2")
		labtest.Expect(t, s.A1, web, "b1")
	})
}

func TestWriteThatStopsBetweenTablesBreaksNothing(t *testing.T) {
	eachIPTablesScene(t, rarelySync, func(t *testing.T, s *scene) {
		s.admitLocalEndpoint()
		labtest.Shell(t, s.node, "iptables -w -P FORWARD DROP")
		labtest.Check(t, s.node.ReplaceTool("iptables-restore", `sed '/^\*nat/,$d' | "$REAL" "$@"; exit 1`))
		expectNoLoss := s.traffic()
		labtest.Check(t, s.node.WriteSettings(rarelySync+"\nservice_cidr = '172.21.0.0/17'\ncluster_cidr = ['172.20.0.0/15', 'fd00:20::/32']"))
		s.awaitState("failing")
		labtest.Expect(t, s.A1, web, "b1")
		labtest.Check(t, s.node.RestoreTool("iptables-restore"))
		s.awaitState("ok")
		expectNoLoss()
	})
}

func TestDNSAndHealthPortFollowTheKernelWhileAWriteFails(t *testing.T) {
	eachIPTablesScene(t, rarelySync+"\n[dns]\naddress = '172.21.0.10'\nupstream = '10.62.66.1'", func(t *testing.T, s *scene) {
		labtest.NeedTools(t, "dig", "curl")
		expectAnswers := func(want string) {
			t.Helper()
			const name = " web.default.svc.cluster.local "
			if got := strings.Fields(labtest.Shell(t, s.A1, "dig +short @172.21.0.10"+name+"A"+name+"AAAA")); strings.Join(got, " ") != want {
				t.Errorf("DNS gives %q, want %q", got, want)
			}
		}
		moved := strings.NewReplacer(`"172.21.1.1"`, `"172.21.1.9"`, "fd00:21::1", "fd00:21::9").Replace(steadyServices)
		labtest.Check(t, s.node.ReplaceTool("iptables-restore", "exit 4"), s.node.WriteSource("steady.toml", moved))
		s.awaitState("failing")
		expectAnswers("172.21.1.1 fd00:21::9")
		labtest.Shell(t, s.Outside, "curl --fail --noproxy '*' http://10.62.66.223:10256/healthz")
		labtest.Check(t, s.node.RestoreTool("iptables-restore"))
		s.awaitState("ok")
		expectAnswers("172.21.1.9 fd00:21::9")
	})
}
