package packaging

import (
	"regexp"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

func TestAlertRules(t *testing.T) {
	labtest.NeedTools(t, "promtool")
	run(t, "promtool", "check", "rules", "alerts.yml")
	run(t, "promtool", "test", "rules", "testdata/alerts.yml")

	rules, cases, manual := read(t, "alerts.yml"), read(t, "testdata/alerts.yml"), read(t, "../docs/operating.md")
	for _, name := range regexp.MustCompile(`Stillproxy\w+`).FindAllString(rules, -1) {
		if !strings.Contains(cases, name) || !strings.Contains(manual, name) {
			t.Errorf("%s lacks a test, or its line in the manual", name)
		}
	}
}
