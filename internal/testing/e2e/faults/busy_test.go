package faults

import (
	"flag"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"stillproxy/internal/testing/fixtures"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

var manyServices = flag.Int("services", 1500, "how many services stand beside a busy program")

// keepBusy rewrites a chain of its own, up to so many times a second, until the test ends.
func keepBusy(t *testing.T, node *lab.Host, perSecond int) {
	busy := node.Command("sh", "-c", fmt.Sprintf(`for i in $(seq 20000); do
		printf '*nat\n:BUSY - [0:0]\n-A BUSY -p tcp --dport %%d -j RETURN\nCOMMIT\n' $i | %s -w --noflush &
		sleep %f; [ $((i %% 5)) != 0 ] || wait
	done`, node.RealTool("iptables-restore"), 1/float64(perSecond)))
	labtest.Check(t, busy.Start())
	t.Cleanup(func() {
		_ = syscall.Kill(-busy.Process.Pid, syscall.SIGKILL)
		_ = busy.Wait()
	})
}

func TestExportIsServedBesideADNSCacheAndABusyProgram(t *testing.T) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend, OverlayMasquerade: true})
		s := &scene{Lab: l, t: t, node: l.NodeA}
		s.node.UseBinary(labtest.StaticBinary(t))
		var many strings.Builder
		for i := range *manyServices {
			fmt.Fprintf(&many, "[services.s%d]\ncluster_ip = '172.21.%d.%d'\nports = 8080\nendpoints = ['172.20.10.130', '172.20.10.131', '172.20.10.66', '172.20.10.67']\n", i, 200+i/250, 1+i%250)
		}
		export, err := os.ReadFile(fixtures.Path("shop/kubectl.json"))
		labtest.Check(t, err, s.node.WriteSource("shop.json", string(export)), s.node.WriteSource("many.toml", many.String()), s.node.Echo.Serve(8053))
		nodeLocalDNS(t, s.node, "nodelocaldns", "172.21.0.10")
		keepBusy(t, s.node, 5)

		expectServed := func(web string) {
			t.Helper()
			labtest.Await(t, s.A1, lab.TCP("172.21.1.1:80"), web)
			labtest.Await(t, s.A1, lab.TCP("172.21.200.1:8080"), "a1 a2 b1 b2")
			labtest.Expect(t, s.A1, lab.UDP("172.21.0.10:8053"), "node-a")
			s.awaitState("ok")
		}
		s.daemon = labtest.Start(t, s.node)
		expectServed("a1 b1 b2")
		labtest.Check(t, s.node.WriteSource("shop.json", strings.ReplaceAll(string(export), "172.20.10.130", "172.20.10.66")))
		expectServed("a1 b2")
		if backend != lab.Legacy && strings.Contains(s.daemon.Log(), "repaired") {
			t.Error("the other program's writes led to a repair")
		}

		labtest.Shell(t, s.node, map[lab.Backend]string{
			lab.Legacy: "iptables -w -t nat -F", lab.NFT: "nft flush table ip nat", lab.Native: "nft delete table ip stillproxy",
		}[backend])
		labtest.Check(t, s.daemon.WaitLog("repaired rules"))
		expectServed("a1 b2")

		s.daemon.Kill()
		labtest.Check(t, s.node.WriteSource("shop.json", string(export)))
		s.daemon = labtest.Start(t, s.node)
		expectServed("a1 b1 b2")
		labtest.Stillproxy(t, s.node, "diff")
		labtest.Check(t, s.daemon.Stop())
		labtest.Stillproxy(t, s.node, "cleanup")
		labtest.Shell(t, s.node, "! iptables -w -t nat -S | grep STILL && ! nft list tables | grep stillproxy")
	})
}

func TestWriteNeverWaitsForAReadBack(t *testing.T) {
	eachIPTablesScene(t, "sync_period = '1s'", func(t *testing.T, s *scene) {
		gate, reading := s.node.Path("gate"), s.node.Path("reading")
		// What it prints is from before the writes below.
		labtest.Check(t, s.node.ReplaceTool("iptables-save", `"$REAL" "$@" >`+reading+`.new; mv `+reading+`.new `+reading+`; until [ -e `+gate+` ]; do sleep 0.05; done; cat `+reading))
		labtest.Shell(t, s.node, "iptables -w -t nat -F STILL-DROP")
		labtest.Eventually(t, func() error { _, err := os.Stat(reading); return err })
		s.move(s.B2)
		labtest.Await(t, s.A1, moving, "b2")
		if s.node.Backend == lab.Legacy && strings.Contains(s.daemon.Log(), "repaired") {
			t.Error("the write came after the read")
		}
		labtest.Shell(t, s.node, "touch "+gate)
		labtest.Check(t, s.daemon.WaitLog("repaired rules that someone else had changed chains_and_jumps=1\n"), s.node.RestoreTool("iptables-save"))
		labtest.Stillproxy(t, s.node, "diff")
	})
}

func TestRulesThatCannotBeReadBackAreAProblem(t *testing.T) {
	eachIPTablesScene(t, rarelySync, func(t *testing.T, s *scene) {
		want := s.rules()
		labtest.Check(t, s.node.ReplaceTool("iptables-save", "exit 1"))
		labtest.Shell(t, s.node, "iptables -w -t nat -F STILL-DROP")
		s.expectProblem(s.awaitState("degraded"), "cannot read the rules back")
		s.move(s.B2)
		labtest.Await(t, s.A1, moving, "b2")
		s.move(s.B1)
		labtest.Check(t, s.node.RestoreTool("iptables-save"))
		s.awaitRules(want)
		s.awaitState("ok")
	})
}
