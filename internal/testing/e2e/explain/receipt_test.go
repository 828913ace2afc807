package explain

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

var movedWeb = strings.Replace(web, "8080", "9000", 1)

func TestTheReceiptOutlastsTheDaemonAndEndsWithCleanup(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.write(web + `health_check = { type = "tcp", interval = "200ms", timeout = "30s", fall = 2 }`)
		c.B1.Echo.Stop()
		daemon := labtest.Start(t, c.NodeA, "--masquerade-all")
		labtest.Await(t, c.A2, lab.TCP("172.21.1.1:80"), "a1")
		labtest.Check(t, daemon.Stop())
		c.says(0, "explain web", "172.20.10.130:8080 (fails its health check)", "!warning")
		if got, _ := c.run("doctor"); strings.Contains(got, "rules differ") {
			t.Error("the stopped daemon's flags or health results look like drift")
		}

		c.write("[broken")
		c.says(0, "explain web", "sent to 172.20.10.66:8080", "services.toml:1")
		c.shell(c.inMode("iptables -t nat -F STILL-NODEPORTS", "nft flush set ip stillproxy nodeports"))
		c.says(1, "doctor", "rules differ", "default/web")

		labtest.Stillproxy(t, c.NodeA, "cleanup")
		c.says(1, "explain web", "neither the files nor the rules")
	})
}

func TestDiffShowsRulesWhereThereIsNoReceipt(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.apply(web)
		labtest.Check(t, os.RemoveAll(c.NodeA.RunDir()))
		c.says(0, "diff", "no difference")
		c.write(movedWeb)
		c.says(1, "diff", "~ default/web - ", "9000", "1 service to change", "!target_port")
	})
}

func TestAReceiptIsNotBelievedInAnotherNamespace(t *testing.T) {
	t.Parallel()
	one, other := labtest.NewHost(t, lab.Native), labtest.NewHost(t, lab.Native)
	labtest.Check(t, one.WriteSettings("bridge = 'none'"), one.WriteSource("web.toml", web))
	labtest.Stillproxy(t, one, "apply")
	labtest.Check(t, one.RemoveSource("web.toml"))
	labtest.Stillproxy(t, one, "explain", "web")
	result := other.Command(labtest.Binary(t), "explain", "web", "--config", one.Config()).Result()
	if !strings.Contains(result.Stderr, "neither the files nor the rules") {
		t.Errorf("got %+v", result)
	}
}

func TestApplyRemovesTheReceiptOfAnEarlierBoot(t *testing.T) {
	t.Parallel()
	host := labtest.NewHost(t, lab.Native)
	old := filepath.Join(host.RunDir(), "receipt", "another-boot")
	labtest.Check(t, os.MkdirAll(old, 0o700), host.WriteSettings("bridge = 'none'"), host.WriteSource("web.toml", web))
	labtest.Stillproxy(t, host, "apply")
	if _, err := os.Stat(old); err == nil {
		t.Error("it is still there")
	}
}

func TestASyncDuringDiffIsNoDrift(t *testing.T) {
	t.Parallel()
	host := labtest.NewHost(t, lab.NFT)
	next := host.Path("next")
	labtest.Check(t, host.WriteSettings("bridge = 'none'"), host.WriteSource("web.toml", web), os.WriteFile(next, []byte(movedWeb), 0o600))
	// diff has read the files when it first calls this.
	labtest.Check(t, host.ReplaceTool("iptables-save", fmt.Sprintf(
		`grep -qzx diff /proc/$PPID/cmdline && mv %s %s/web.toml 2>/dev/null && %s reload --config %s >&2; exec "$REAL" "$@"`,
		next, host.SourceDir(), labtest.Binary(t), host.Config())))
	labtest.Start(t, host)
	labtest.Stillproxy(t, host, "diff")
	if _, err := os.Stat(next); err == nil {
		t.Error("no sync came in between")
	}
}
