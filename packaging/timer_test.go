package packaging

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

func TestTheManualsDropInLengthensTheTimersPeriod(t *testing.T) {
	labtest.NeedTools(t, "systemd-analyze")
	dropIn := regexp.MustCompile("\\[Timer\\]\n[^`]*").FindString(read(t, "../docs/sources.md"))
	timer := filepath.Join(t.TempDir(), "stillproxy-export.timer")
	service := strings.TrimSuffix(timer, "timer") + "service"
	labtest.Check(t,
		os.WriteFile(timer, []byte(read(t, "stillproxy-export.timer")), 0o644),
		os.WriteFile(service, []byte("[Service]\nType=oneshot\nExecStart=/bin/true\n"), 0o644),
		os.Mkdir(timer+".d", 0o755),
		os.WriteFile(timer+".d/override.conf", []byte(dropIn), 0o644))

	// At this level, systemd prints the unit as it has loaded it, and the jobs that starting it makes.
	loaded := run(t, "env", "SYSTEMD_LOG_LEVEL=debug", "systemd-analyze", "verify", "--man=no", timer)
	periods := regexp.MustCompile(`OnUnitActiveSec: .*`).FindAllString(loaded, -1)
	if !slices.Equal(periods, []string{"OnUnitActiveSec: 1min"}) {
		t.Errorf("the periods are %q, of which the shortest counts", periods)
	}
	// The period counts from the last export, so something else must start the first.
	if !strings.Contains(loaded, "Installed new job stillproxy-export.service/start") {
		t.Error("starting the timer starts no export")
	}
}
