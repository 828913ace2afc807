package reloads

import (
	"fmt"
	"os"
	"testing"

	"stillproxy/internal/testing/fixtures"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestInvalidFileKeepsItsLastGoodContent(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.write(webFile, n.service(1, "b1"))
		n.write("services.d/other.toml", n.service(2, "b1"))
		n.start()
		defer n.steady(1, 2)()
		n.write(webFile, typo)
		n.reports("web.toml:2")
		n.reloadFails("web.toml:2")
		n.write("services.d/other.toml", n.service(2, "b2"))
		n.reaches(2, "b2")
		n.write(webFile, n.service(1, "b2"))
		labtest.Stillproxy(t, n.Host, "reload")
		n.stillReaches(1, "b2")
	})
}

func TestBadSettingsTakeNothingDown(t *testing.T) {
	eachNode(t, func(_ *testing.T, n *node) {
		n.write(webFile, n.service(1, "b1"))
		n.start()
		defer n.steady(1)()
		n.set("masquerade_al = true")
		n.reports("masquerade_all")
		n.check(n.WriteSettings(`service_cidr = "172.22.0.0/16"`))
		n.reports("these settings are not used", "outside the service range")
		n.set(`sources = "service.d"`)
		n.reports("these settings are not used", "service.d")
		n.set(fmt.Sprintf("[overrides.s1]\nendpoints = %q", n.lab.B2.IP))
		n.reaches(1, "b2")
		n.reports()
	})
}

func TestActiveDefinitionWinsAConflict(t *testing.T) {
	eachNode(t, func(_ *testing.T, n *node) {
		n.write("services.d/m.toml", n.service(1, "b1"))
		n.write("services.d/z.toml", n.service(1, "a2"))
		n.start()
		defer n.steady(1)()
		n.reports("z.toml:1: it is also defined at")
		n.stillReaches(1, "b1")
		n.remove("services.d/z.toml")

		n.write("services.d/a.toml", n.named("rival", 1, "b2")+n.service(2, "b2"))
		n.reaches(2, "b2")
		n.stop()
		n.start()
		n.reports("a.toml:2", "already used by default/s1")
		n.stillReaches(1, "b1")

		n.remove("services.d/m.toml")
		n.reaches(1, "b2")
		n.reports()
	})
}

func TestDeletedEmptiedAndMissingFiles(t *testing.T) {
	eachNode(t, func(_ *testing.T, n *node) {
		n.set(noPolls + `sources = ["services.d", "named", "dir"]`)
		for i, name := range []string{webFile, "services.d/deleted.toml", "named", "dir/a.toml"} {
			n.write(name, n.service(1+i, "b1"))
		}
		n.start()
		defer n.untouched(3, 4)()
		stop := n.untouched(1)

		n.shell(": >services.d/web.toml; rm named; mv dir gone")
		n.reports("web.toml:0: the file has zero bytes", "named:0: there is no such", "dir:0: there is no such")
		n.shell("mkfifo named services.d/pipe.toml; ln -s /dev/zero services.d/device.json; rm services.d/deleted.toml")
		n.reaches(2, "refused")
		n.reports("named:0: it is a pipe", "pipe.toml:0: it is a pipe", "device.json:0: it is a device")

		stop()
		n.write(webFile, "# none for now\n")
		n.reaches(1, "refused")
	})
}

func TestGuardBlocksAMassRemoval(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		fill := func(pod string) {
			for i := range 6 {
				n.write(fmt.Sprintf("services.d/%d.toml", i), n.services(5*i+1, 5*i+5, pod))
			}
		}
		fill("b1")
		n.start()

		stop := n.promptly(func() { fill("b1") }, func() {
			for i := range 6 { // as rm services.d/* does
				n.remove(fmt.Sprintf("services.d/%d.toml", i))
			}
		}, 1, 30)
		n.reports("30 of 30 services", "reload --force")
		n.reloadFails("reload --force")
		fill("b2")
		n.reaches(30, "b2")
		n.reports()
		stop()

		stop = n.promptly(func() { fill("b2") }, func() { fill("") }, 1, 30)
		n.reports("30 of 30 services")
		fill("b2")
		n.reports()

		n.stop()
		fill("")
		n.start()
		n.reports("30 of 30 services")
		n.write("services.d/more.toml", n.service(31, "b1"))
		n.reaches(31, "b1")

		stop()
		labtest.Stillproxy(t, n.Host, "reload", "--force")
		n.stillReaches(1, "refused")
		n.stillReaches(31, "b1")
		n.reports()
	})
}

func TestExportGoesStaleOrBad(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.set(noPolls + `stale_after = "1h"`)
		n.check(n.CopySource(fixtures.Path("etcd2/kubernetes-1.1.json")))
		n.start()
		const export = "services.d/kubernetes-1.1.json"
		traffic := n.lab.A1.StartTraffic(lab.TCP("172.21.145.28:5000"), pause)
		n.reports()
		n.shell("touch -d '3598 seconds ago' " + export)
		n.reports("stale")
		n.shell("touch " + export)
		n.reports()

		whole, err := os.ReadFile(n.Path(export))
		n.check(err)
		n.replace(export, string(whole[:len(whole)/2]))
		n.reports("kubernetes-1.1.json")
		n.stop()
		n.start()
		n.reports("kubernetes-1.1.json")
		labtest.Check(t, traffic.Stop().Err())
	})
}
