package doctor

import (
	"os"
	"path/filepath"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// withNode is for what does not depend on the back end.
func withNode(t *testing.T, settings string) *lab.Host {
	t.Parallel()
	h := labtest.New(t, lab.Options{Backend: lab.NFT}).NodeA
	labtest.Check(t, h.WriteSettings(settings), h.WriteSource("shop.toml", shop))
	return h
}

func TestDaemonThatCannotBeAskedIsNotCalledStopped(t *testing.T) {
	h := withNode(t, ranges4)
	labtest.Start(t, h, "--masquerade-all")
	labtest.Check(t, os.Remove(filepath.Join(h.RunDir(), "control.sock")))
	expectFinding(t, h, "daemon", "has lost its socket")
}

func TestLastGoodContentThatOnlyTheDaemonKnowsIsNoDrift(t *testing.T) {
	h := withNode(t, ranges4+`state_dir = "/dev/null/state"`)
	labtest.Check(t, h.WriteSource("more.toml", "[services.more]\ncluster_ip = \"172.21.2.1\"\nports = 80\n"))
	labtest.Start(t, h)
	labtest.Check(t, h.WriteSource("shop.toml", "[services.web\n"))
	awaitProblem(t, h, "shop.toml:1")
	expectFinding(t, h, "problem", "")
}

func TestTypoThatTheDaemonHasNotReadIsFound(t *testing.T) {
	h := withNode(t, ranges4+"watch = false")
	labtest.Start(t, h)
	labtest.Check(t, h.WriteSource("shop.toml", "[services.web\n"))
	expectFinding(t, h, "problem", "shop.toml:1")
	h.Stillproxy("reload")
	if findings := expectFinding(t, h, "problem", "shop.toml:1"); len(findings) != 1 {
		t.Errorf("one typo gives %+v", findings)
	}
}

func TestPodRangeOverTheServiceRangeIsANote(t *testing.T) {
	h := withNode(t, "service_cidr = \"172.21.0.0/16\"\ncluster_cidr = \"172.16.0.0/12\"")
	labtest.Stillproxy(t, h, "apply")
	expectNote(t, expectSound(t, h), "the pod range 172.16.0.0/12 overlaps the service range 172.21.0.0/16")
}

func TestEmptyListsOfStatusAreLists(t *testing.T) {
	h := withNode(t, ranges4)
	labtest.Check(t, h.RemoveSource("shop.toml"))
	labtest.Start(t, h)
	expectText(t, labtest.Stillproxy(t, h, "status", "--json"), `"services": \[\]`)
	labtest.Check(t, h.WriteSource("idle.toml", "[services.idle]\ncluster_ip = \"172.21.2.1\"\nports = 80\n"))
	labtest.Stillproxy(t, h, "reload")
	expectText(t, labtest.Stillproxy(t, h, "status", "idle", "--json"), `"endpoints": \[\]`)
}
