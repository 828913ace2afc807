package samples

import (
	"fmt"
	"strings"
	"testing"

	"stillproxy/internal/netfilter"
	"stillproxy/internal/plan"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

var good = lab.TCP("172.21.1.1:80")

func node(t *testing.T, backend lab.Backend) *lab.Lab {
	l := labtest.New(t, lab.Options{Backend: backend})
	labtest.Check(t, l.NodeA.WriteSource("web.toml", web))
	return l
}

// logRules counts the IPv4 rules that log samples: in iptables, and in our nftables table.
func logRules(t *testing.T, h *lab.Host) string {
	return strings.Join(strings.Fields(labtest.Shell(t, h, `iptables-save | grep -c NFLOG || true
		nft list table ip stillproxy 2>/dev/null | grep -c 'log group' || true`)), " ")
}

func TestRulesAreRepairedAndRemoved(t *testing.T) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := node(t, backend)
		h := l.NodeA
		whole, other, otherMode := "7 0", "0 7", "nftables"
		damages := []string{"iptables -t mangle -F STILL-SERVICES", "iptables -t mangle -D OUTPUT 1", "iptables -t mangle -I PREROUTING -j ACCEPT"}
		if backend == lab.Native {
			whole, other, otherMode = other, whole, "iptables"
			damages = []string{"nft flush chain ip stillproxy watch"}
		}
		labtest.Stillproxy(t, h, "apply")
		labtest.Expect(t, l.A1, good, "b1")
		if backend == lab.Native {
			// The limits now hold elements, and a saved ruleset must still load.
			labtest.Shell(t, h, "cd "+h.Path()+"; (echo flush ruleset; nft list ruleset) >saved; grep -q 'expires' saved; nft -f saved")
		}
		labtest.Stillproxy(t, h, "diff")
		labtest.Shell(t, h, damages[0])
		if result := h.Stillproxy("diff"); !strings.Contains(result.Stdout, "54123") {
			t.Errorf("diff does not show the missing rules:\n%s", result.Stdout)
		}
		daemon := labtest.Start(t, h)
		for _, damage := range damages {
			labtest.Shell(t, h, damage)
			labtest.Eventually(t, func() error { return h.Stillproxy("diff").Err })
		}
		if got := logRules(t, h); got != whole {
			t.Errorf("rules after repairs: %s, want %s", got, whole)
		}
		labtest.Check(t, daemon.Stop(), h.WriteSettings(lab.Ranges+fmt.Sprintf("proxy_mode = %q", otherMode)))
		labtest.Stillproxy(t, h, "apply")
		if got := logRules(t, h); got != other {
			t.Errorf("rules after a change of mode: %s, want %s", got, other)
		}
		labtest.Stillproxy(t, h, "cleanup")
		if got := logRules(t, h); got != "0 0" {
			t.Errorf("rules after cleanup: %s", got)
		}
	})
}

func awaitWarning(t *testing.T, h *lab.Host, want bool) {
	t.Helper()
	labtest.Eventually(t, func() error {
		status := labtest.Stillproxy(t, h, "status", "--json")
		if strings.Contains(status, "connections-not-watched") != want {
			return fmt.Errorf("want the warning: %v\n%s", want, status)
		}
		return nil
	})
}

func TestAKernelWithoutTheRulesStillServes(t *testing.T) {
	t.Parallel()
	labtest.EachVariant(t, func(t *testing.T, backend lab.Backend) {
		l := node(t, backend)
		h := l.NodeA
		labtest.Check(t, h.ReplaceTool("iptables-restore", `sed 's/-j NFLOG/-j MISSING/' | `+h.RealTool("iptables-restore")+` "$@"`))
		labtest.Start(t, h)
		labtest.Expect(t, l.A1, good, "b1")
		awaitWarning(t, h, true)
		labtest.Stillproxy(t, h, "diff")
		labtest.Check(t, h.RestoreTool("iptables-restore"))
		labtest.Stillproxy(t, h, "reload")
		awaitWarning(t, h, false)
	})
}

func TestATakenGroupIsAWarning(t *testing.T) {
	t.Parallel()
	l := node(t, lab.Native)
	var other *netfilter.Events
	labtest.Check(t, l.NodeA.Do(func() (err error) {
		other, err = netfilter.SubscribeToLog(plan.SampleReset.Group())
		return err
	}))
	labtest.Start(t, l.NodeA)
	labtest.Expect(t, l.A1, good, "b1")
	awaitWarning(t, l.NodeA, true)
	other.Close()
	awaitWarning(t, l.NodeA, false)
}
