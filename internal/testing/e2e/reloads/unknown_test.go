package reloads

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

func TestRulesAreNotRemovedOnAGuess(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.write(webFile, n.service(1, "b1"))
		n.write("services.d/other.toml", n.service(2, "b1"))
		n.start()
		stop := n.steady(1)
		n.stop()
		n.check(os.RemoveAll(n.StateDir()))
		n.write(webFile, typo)
		for _, pod := range []string{"b2", "a2"} {
			n.start()
			n.reports("web.toml:2")
			n.write("services.d/other.toml", n.service(2, pod))
			n.reaches(2, pod)
			n.stillReaches(1, "b1")
			n.stop()
		}
		n.check(os.RemoveAll(n.StateDir()), os.RemoveAll(n.RunDir()))
		n.start()
		n.reports("web.toml:2", "reload --force")
		stop()
		n.Stillproxy("reload", "--force") // it still fails, for the typo
		n.reaches(1, "refused")
		n.write(webFile, n.service(1, "b2"))
		labtest.Stillproxy(t, n.Host, "reload")
		n.stillReaches(1, "b2")
	})
}

// export returns the first services as kubectl lists them.
func (n *node) export(count int, pod string) string {
	var items []string
	for i := 1; i <= count; i++ {
		items = append(items, fmt.Sprintf(`
{"apiVersion": "v1", "kind": "Service", "metadata": {"name": "s%d"}, "spec": {"clusterIP": "172.21.1.%[1]d", "ports": [{"port": 8080}]}},
{"apiVersion": "v1", "kind": "Endpoints", "metadata": {"name": "s%[1]d"}, "subsets": [{"addresses": [{"ip": "%s"}], "ports": [{"port": 8080}]}]}`, i, n.lab.Host(pod).IP))
	}
	return `{"apiVersion": "v1", "kind": "List", "items": [` + strings.Join(items, ",") + "]}"
}

func TestAnEmptyExportIsBlockedThoughTheStateIsLost(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		const exportFile = "services.d/cluster.json"
		empty := n.export(0, "")
		serve := func() {
			n.write(exportFile, n.export(3, "b1"))
			n.reaches(3, "b1")
		}
		loseState := func() {
			n.stop()
			n.check(os.RemoveAll(n.StateDir()))
			n.write(exportFile, empty)
		}
		// A new host has nothing to lose.
		n.write(exportFile, empty)
		n.write("services.d/other.toml", n.service(9, "b1"))
		n.start()
		labtest.Stillproxy(t, n.Host, "reload")
		serve()

		loseState()
		for _, pod := range []string{"b2", "a2"} {
			n.start()
			n.reports("mass-removal guard", "3 of 4 services", "reload --force")
			n.write("services.d/other.toml", n.service(9, pod))
			n.reaches(9, pod)
			n.stillReaches(1, "b1")
			n.stop()
		}
		n.start()
		n.write(exportFile, n.export(1, "b2"))
		n.reaches(1, "b2")
		n.reaches(2, "refused")
		labtest.Stillproxy(t, n.Host, "reload")

		serve()
		loseState()
		n.check(os.RemoveAll(n.RunDir()))
		n.start()
		n.reports("3 services that no file defines", "reload --force")
		n.stillReaches(3, "b1")
		labtest.Stillproxy(t, n.Host, "reload", "--force")
		n.reaches(3, "refused")
	})
}
