package reloads

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func published(revision int, services string) string {
	return fmt.Sprintf("[cluster]\nsource_revision = %d\n%s", revision, services)
}

func TestWrongExportsTakeNoAddressDown(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.write(webFile, published(14, n.services(1, 40, "b1")))
		n.start()
		stop := n.steady(1, 40)

		// Another cluster has the same names at other addresses.
		n.replace(webFile, published(11, strings.ReplaceAll(n.services(1, 40, "b2"), "172.21.1.", "172.21.2.")))
		n.reports("40 of 40 services")
		// A blocked change is blocked whole.
		n.replace(webFile, published(12, n.services(1, 10, "b2")))
		n.reports("30 of 40 services")
		n.stillReaches(1, "b1")
		n.stop()
		n.start()
		n.reports("30 of 40 services")
		n.stillReaches(40, "b1")
		stop()
		labtest.Stillproxy(t, n.Host, "reload", "--force")
		n.stillReaches(40, "refused")

		defer n.steady(1, 10)()
		n.replace(webFile, published(11, ""))
		n.reports("10 of 10 services")
		n.shell(`echo "" >` + webFile + `; echo "" >stillproxy.toml`)
		n.reports("web.toml:0: the file has only white space", "stillproxy.toml:0: the file has only white space")
		n.set(noPolls)
		n.replace(webFile, published(9, n.services(1, 10, "b1")))
		n.reaches(10, "b1")
		n.reports()
		n.check(n.daemon.WaitLog("went back from 12 to 9"))
	})
}

func TestDeletingEveryFileKeepsAFewServicesToo(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.write(webFile, n.services(1, 3, "b1"))
		n.start()
		n.remove(webFile)
		n.reports("3 of 3 services")
		n.stillReaches(3, "b1")

		n.stop()
		n.check(os.RemoveAll(n.StateDir()))
		n.start()
		n.reports("mass-removal guard", "3 services")
		n.stillReaches(3, "b1")
		labtest.Stillproxy(t, n.Host, "reload", "--force")
		n.reaches(3, "refused")
	})
}

func TestSlowDeletionIsBlockedHalfWay(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		file := func(i int) string { return fmt.Sprintf("services.d/%d.toml", i) }
		for i := range 6 {
			n.write(file(i), n.services(5*i+1, 5*i+5, "b1"))
		}
		n.start()
		defer n.steady(16, 30)()
		for i := range 3 {
			n.remove(file(i))
			n.reaches(5*i+1, "refused")
		}
		for i := 3; i < 6; i++ {
			n.remove(file(i))
			n.reports(fmt.Sprintf("%d of 30 services", 5*i+5))
		}
	})
}

func TestMoveToAnotherServiceRange(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		move := strings.NewReplacer("172.21.", "172.22.")
		n.write(webFile, n.services(1, 40, "b1"))
		n.start()
		n.replace(webFile, move.Replace(n.services(1, 40, "b1")))
		n.reports("outside the service range")
		n.stillReaches(40, "b1")
		n.check(n.WriteSettings(move.Replace(lab.Ranges)))
		labtest.Await(t, n.lab.A1, lab.TCP("172.22.1.40:8080"), "b1")
		n.reports()
	})
}
