package doctor

import (
	"encoding/json"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/inspect/doctor"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestEveryViewGivesTheSameCode(t *testing.T) {
	t.Parallel()
	h := served(t, lab.NFT).NodeA
	labtest.Start(t, h)
	labtest.Check(t, h.WriteSource("typo.toml", "[services.typo]\ncluster_ip = 1\n"))
	h.Stillproxy("reload")

	for _, command := range []string{"status", "check"} {
		var report control.Report
		labtest.Check(t, json.Unmarshal([]byte(h.Stillproxy(command, "--json").Stdout), &report))
		if len(report.Problems) == 0 || report.Problems[0].Code != "invalid" {
			t.Fatalf("%s: the problems are %+v", command, report.Problems)
		}
		if hasStart := !report.Problems[0].Since.IsZero(); hasStart != (command == "status") {
			t.Errorf("%s: since is %v", command, report.Problems[0].Since)
		}
		if slices.ContainsFunc(report.Warnings, func(c conditions.Condition) bool { return c.Code == "" }) {
			t.Errorf("%s: the warnings are %+v", command, report.Warnings)
		}
	}
	findings := examine(t, h).Findings
	if !slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Check == "problem" && f.Code == "invalid" }) {
		t.Errorf("doctor finds %+v", findings)
	}
	expectText(t, scrape(t, h), `^stillproxy_condition{code="invalid"} [1-9]`, `^stillproxy_state{state="degraded"} 1$`)

	labtest.Check(t, os.Remove(h.SourceDir()+"/typo.toml"))
	labtest.Stillproxy(t, h, "reload")
	expectText(t, scrape(t, h), `^stillproxy_condition{code="invalid"} 0$`, `^stillproxy_state{state="ok"} 1$`)
}

func TestAProblemDuringApplyShowsAndFailsIt(t *testing.T) {
	withLab(t, func(t *testing.T, l *lab.Lab, h *lab.Host) {
		expectFailure := func(text string) {
			t.Helper()
			if r := h.Stillproxy("apply"); r.Code != 1 || !strings.Contains(r.Stderr, text) || !strings.Contains(r.Stdout, "applied") {
				t.Errorf("status %d, %q and %q, want %q", r.Code, r.Stdout, r.Stderr, text)
			}
			expectAnswer(t, l.A1, web)
		}
		labtest.Check(t, h.AddBridge("br-docker", netip.MustParsePrefix("172.21.7.1/24")))
		expectFailure("br-docker")
		labtest.Shell(t, h, "ip link del br-docker")
		labtest.Stillproxy(t, h, "apply")

		labtest.Check(t, os.RemoveAll(h.StateDir()), os.WriteFile(h.StateDir(), nil, 0o600))
		expectFailure(h.StateDir())
	})
}
