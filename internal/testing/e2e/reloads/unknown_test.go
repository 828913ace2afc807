package reloads

import (
	"os"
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
			n.reports("web.toml:2", "reload --force")
			n.write("services.d/other.toml", n.service(2, pod))
			n.reaches(2, pod)
			n.stillReaches(1, "b1")
			n.stop()
		}
		n.start()
		stop()
		n.Stillproxy("reload", "--force") // it still fails, for the typo
		n.reaches(1, "refused")
		n.write(webFile, n.service(1, "b2"))
		labtest.Stillproxy(t, n.Host, "reload")
		n.stillReaches(1, "b2")
	})
}
