package doctor

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestFullAffinityListIsWarnedOf(t *testing.T) {
	text, err := os.ReadFile("/sys/module/xt_recent/parameters/ip_list_tot")
	limit, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	labtest.Need(t, err)
	withLab(t, func(t *testing.T, l *lab.Lab, h *lab.Host) {
		sticky := extra(t, h, "ports = 8080\nsession_affinity = \"ClientIP\"\nendpoints = [\"172.20.10.67\"]")
		daemon := labtest.Start(t, h)
		expectAnswer(t, l.A1, sticky)
		expectSound(t, h)

		labtest.Shell(t, h, fmt.Sprintf(`list=$(echo /proc/net/xt_recent/*)
			for i in $(seq %d); do echo +10.9.$((i / 256)).$((i %% 256)) >$list; done`, limit-1))
		const warning = "default/extra: a session affinity list is full"
		awaitProblem(t, h, warning)
		labtest.Check(t, daemon.WaitLog("a session affinity list is full"))
		expectFinding(t, h, "affinity", "default/extra")
	})
}
