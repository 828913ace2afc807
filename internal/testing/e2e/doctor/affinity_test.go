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
	t.Parallel()
	labtest.EachVariant(t, func(t *testing.T, backend lab.Backend) {
		l := served(t, backend)
		h := l.NodeA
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

func TestFullAffinitySetIsFound(t *testing.T) {
	t.Parallel()
	labtest.NeedTools(t, "nft")
	l := served(t, lab.Native)
	h := l.NodeA
	sticky := extra(t, h, "ports = [8080, '8080/udp']\nsession_affinity = \"ClientIP\"\nendpoints = [\"172.20.10.67\"]")
	expectAnswer(t, l.A1, sticky)
	expectSound(t, h)

	labtest.ManyClients(t, l.A1, "172.21.2.1:8080", 75_000)
	expectAnswer(t, h, sticky)
	if f := expectFinding(t, h, "affinity", "default/extra: a session affinity set is full"); strings.Contains(fmt.Sprint(f), "xt_recent") {
		t.Errorf("the finding is %+v", f)
	}
	labtest.Start(t, h)
	awaitProblem(t, h, "default/extra: a session affinity set is full")
}
