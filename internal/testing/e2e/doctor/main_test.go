package doctor

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/inspect/doctor"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

const ranges4 = `service_cidr = "172.21.0.0/16"
cluster_cidr = "172.20.0.0/16"
`

const shop = `
[services.web]
cluster_ip = "172.21.1.1"
ports = [{ port = 80, target_port = 8080, node_port = 30080 }]
endpoints = ["172.20.10.130"]

[services.near]
cluster_ip = "172.21.1.2"
ports = [{ port = 80, target_port = 8080 }]
endpoints = ["172.20.10.67"]
`

var (
	web  = lab.TCP("172.21.1.1:80")
	near = lab.TCP("172.21.1.2:80")
)

// served returns a lab whose node-a serves shop, with no daemon.
func served(t *testing.T, backend lab.Backend) *lab.Lab {
	l := labtest.New(t, lab.Options{Backend: backend})
	labtest.Check(t, l.NodeA.WriteSettings(ranges4), l.NodeA.WriteSource("shop.toml", shop))
	labtest.Stillproxy(t, l.NodeA, "apply")
	return l
}

func examine(t *testing.T, h *lab.Host, flags ...string) (report doctor.Report) {
	t.Helper()
	result := h.Stillproxy(append([]string{"doctor", "--json"}, flags...)...)
	if err := json.Unmarshal([]byte(result.Stdout), &report); err != nil {
		t.Fatalf("%v: %v", err, result.Err)
	}
	if result.Code != min(len(report.Findings), 1) || report.OK != (result.Code == 0) {
		t.Fatalf("exit status %d for %s", result.Code, result.Stdout)
	}
	return report
}

func expectSound(t *testing.T, h *lab.Host, flags ...string) doctor.Report {
	t.Helper()
	report := examine(t, h, flags...)
	if !report.OK {
		t.Fatalf("%s should be sound: %+v", h.Name, report.Findings)
	}
	return report
}

// expectFinding wants findings of one check alone, but for the rules check, as
// many a foreign rule also puts a jump of ours out of place.
func expectFinding(t *testing.T, h *lab.Host, check, cause string, flags ...string) []doctor.Finding {
	t.Helper()
	all := examine(t, h, flags...).Findings
	findings := slices.DeleteFunc(slices.Clone(all), func(f doctor.Finding) bool { return f.Check == "rules" && check == "firewall" })
	if len(findings) == 0 || !strings.Contains(findings[0].Cause, cause) || slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Check != check }) {
		t.Fatalf("want %s: %q, got %+v", check, cause, all)
	}
	return findings
}

// expectFix runs the printed fixes, after which nothing may be left.
func expectFix(t *testing.T, h *lab.Host, check, cause string, flags ...string) {
	t.Helper()
	for _, f := range expectFinding(t, h, check, cause, flags...) {
		if !f.Runnable {
			t.Fatalf("the fix is no command: %+v", f)
		}
		t.Logf("%s\n%s", f.Cause, f.Fix)
		labtest.Shell(t, h, f.Fix)
	}
	expectSound(t, h, flags...)
}

// awaitProblem asks the daemon, whose log runs ahead of its answers.
func awaitProblem(t *testing.T, h *lab.Host, text string) {
	t.Helper()
	labtest.Eventually(t, func() error {
		if result := h.Stillproxy("status"); !strings.Contains(result.Stdout, text) {
			return fmt.Errorf("no problem says %q:\n%s%s", text, result.Stdout, result.Stderr)
		}
		return nil
	})
}

func expectNote(t *testing.T, report doctor.Report, text string) {
	t.Helper()
	if !slices.ContainsFunc(report.Notes, func(n doctor.Note) bool { return strings.Contains(n.Cause, text) }) {
		t.Errorf("no note says %q: %+v", text, report.Notes)
	}
}

func expectBroken(t *testing.T, h *lab.Host, f lab.Flow) {
	t.Helper()
	if answer := h.Ask(f.Within(200 * time.Millisecond)); answer.Outcome == lab.Answered {
		t.Fatalf("%s reaches %s all the same: %s", h.Name, f, answer)
	}
}

func expectAnswer(t *testing.T, h *lab.Host, f lab.Flow) {
	t.Helper()
	if answer := h.Ask(f); answer.Outcome != lab.Answered {
		t.Fatalf("%s to %s: %s", h.Name, f, answer)
	}
}

// inMode picks what fits the host's proxy mode.
func inMode[T any](h *lab.Host, iptables, nftables T) T {
	if h.Backend == lab.Native {
		return nftables
	}
	return iptables
}

// standIn puts a script on the host's PATH, for a program that would act on the whole machine.
func standIn(t *testing.T, h *lab.Host, name, script string) {
	labtest.Check(t, lab.WriteProgram(h.Path("bin", name), []byte("#!/bin/sh\nset -e\n"+script+"\n")))
}
