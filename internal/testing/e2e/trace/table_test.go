package trace_test

import (
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func hasTable(t *testing.T, h *lab.Host) bool {
	t.Helper()
	return strings.Contains(labtest.Shell(t, h, "nft list ruleset"), "stillproxy-trace")
}

func TestNothingIsLeftBehind(t *testing.T) {
	labtest.NeedTools(t, "nft")
	eachCluster(t, func(t *testing.T, l *lab.Lab) {
		h := l.NodeA
		if result := h.Stillproxy("trace", "shop/web", "--for", "10ms"); result.Code != 1 || !strings.Contains(result.Stdout, "no packet was seen") || hasTable(t, h) {
			t.Errorf("a trace that runs out: %+v", result)
		}

		r := start(t, h, "shop/web")
		if result := h.Stillproxy("trace", "near"); result.Code != 1 || !strings.Contains(result.Stderr, "another trace is running") {
			t.Errorf("a second trace: %+v", result)
		}
		if out := labtest.Stillproxy(t, h, "cleanup"); strings.Contains(out, "stillproxy-trace") || !hasTable(t, h) {
			t.Errorf("cleanup took a running trace's table: %s", out)
		}
		labtest.Check(t, r.Process.Kill())
		_ = r.Wait()
		if hasTable(t, h) {
			t.Error("the table outlived kill -9")
		}

		// As kill -9 leaves it before Linux 5.12.
		labtest.Shell(t, h, "nft add table inet stillproxy-trace")
		if out := labtest.Stillproxy(t, h, "cleanup"); !strings.Contains(out, "removed the nftables table stillproxy-trace") || hasTable(t, h) {
			t.Errorf("cleanup left the table: %s", out)
		}
		labtest.Shell(t, h, "nft add table inet stillproxy-trace")
		start(t, h, "near").end(t, 1, "no packet was seen")
		if hasTable(t, h) {
			t.Error("the next trace left the table")
		}
	})
}

func TestATraceIsNeitherDriftNorAnotherProgramsTable(t *testing.T) {
	eachCluster(t, func(t *testing.T, l *lab.Lab) {
		h := l.NodeA
		daemon := labtest.Start(t, h)
		r := start(t, h, "shop/web")
		labtest.Stillproxy(t, h, "reload")
		labtest.Stillproxy(t, h, "diff")
		said := h.Stillproxy("doctor").Stdout + labtest.Stillproxy(t, h, "explain", "shop/web")
		answered(t, l.A1, web)
		r.end(t, 0, "1 answered")
		labtest.Stillproxy(t, h, "reload")
		if said += daemon.Log(); strings.Contains(said, "stillproxy-trace") || strings.Contains(said, "repaired") {
			t.Error(said)
		}
	})
}

func TestWrongUsage(t *testing.T) {
	h := labtest.NewHost(t, lab.NFT)
	labtest.Check(t, h.WriteSource("shop.toml", services))
	for args, want := range map[string]string{
		"":                             "give one ADDRESS:PORT or one SERVICE",
		"near --for 0":                 "--for takes",
		"near --for 11m":               "up to 10m",
		"172.21.1.1":                   "neither ADDRESS:PORT",
		"172.21.1.1:80 --from fd00::1": "different IP versions",
		"near --from fd00::1":          "no IPv6 address",
		"shop/wob":                     "there is no service shop/wob",
		"near --udp":                   "no address and port that fit",
	} {
		if result := h.Stillproxy(append([]string{"trace"}, strings.Fields(args)...)...); result.Code == 0 || !strings.Contains(result.Stderr, want) {
			t.Errorf("trace %s: status %d, %s", args, result.Code, result.Stderr)
		}
	}
}
