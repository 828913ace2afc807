package daemon

import (
	"testing"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
)

func TestReloadFailsOnlyForTheFilesAndTheSync(t *testing.T) {
	for code, fails := range map[conditions.Code]bool{
		"invalid": true, "sync-failed": true, "firewall": false, "floating-conflict": false, "floating-peers": false,
	} {
		report := control.Report{Problems: []conditions.Condition{{Code: code}}}
		excuseOutages(&report)
		if (len(report.Problems) == 1) != fails || len(report.Problems)+len(report.Warnings) != 1 {
			t.Errorf("%s: %d problems and %d warnings", code, len(report.Problems), len(report.Warnings))
		}
	}
}
