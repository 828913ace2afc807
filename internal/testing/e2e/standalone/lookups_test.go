package standalone

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

const twoDomains = "nameserver 127.0.0.1\nsearch prod.lan staging.lan\noptions timeout:1 attempts:1\n"

func TestAFailedLookupNeverMovesTrafficToTheNextDomain(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		node := l.NodeA
		server := newNameServer(t, node, map[string]string{"db.prod.lan": "172.20.10.66", "db.staging.lan": "172.20.10.130"})
		labtest.Check(t, os.WriteFile(node.Path("resolv.conf"), []byte(twoDomains), 0o644), node.WriteSource("web.toml", webAt("'db'")))
		daemon := labtest.Start(t, node)
		await(t, node, "status web", 0, "172.20.10.66")
		for _, step := range [][2]string{
			{"SERVFAIL", "server misbehaving for db.prod.lan"}, {"SILENT", "timeout for db.prod.lan"},
			{"REFUSED", "server misbehaving for db.prod.lan"}, {"NODATA", "db.prod.lan. has no address"},
		} {
			server.set("db.prod.lan", step[0])
			await(t, node, "reload", 0, "last valid answer is used", step[1])
			labtest.Expect(t, l.A2, web, "a1")
		}
		labtest.Check(t, daemon.Stop())
		for _, failure := range []string{"NODATA", "SERVFAIL"} {
			server.set("db.prod.lan", failure)
			expect(t, node, "apply", 0, "last valid answer is used")
			expect(t, node, "render", 0, "172.20.10.66", "!172.20.10.130")
		}
		server.set("db.prod.lan", "")
		await(t, node, "apply", 0, "!warning")
		labtest.Expect(t, l.A2, web, "b1")
	})
}

func TestAMistypedNameKeepsTheEarlierEndpoints(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		node := l.NodeA
		server := newNameServer(t, node, map[string]string{"web.lan": "172.20.10.130"})
		labtest.Check(t, node.WriteSource("web.toml", webAt("'web.lan'")))
		daemon := labtest.Start(t, node)
		labtest.Stillproxy(t, node, "reload")
		holds := func(backend string) {
			t.Helper()
			expect(t, node, "reload", 1, "keeps its earlier endpoints")
			labtest.Expect(t, l.A2, web, backend)
			expect(t, node, "diff", 0)
		}
		labtest.Check(t, node.WriteSource("web.toml", webAt("'web.lna'")))
		holds("b1")

		// A reboot, with DNS down.
		server.set("web.lan", "SERVFAIL")
		labtest.Check(t, daemon.Stop())
		labtest.Stillproxy(t, node, "cleanup")
		daemon = labtest.Start(t, node)
		holds("b1")

		// With the state lost, the kernel's rules are all there is.
		labtest.Check(t, daemon.Stop(), os.RemoveAll(node.StateDir()))
		daemon = labtest.Start(t, node)
		holds("b1")

		server.set("web.lna", "172.20.10.131")
		await(t, node, "reload", 0, "!warning")
		labtest.Expect(t, l.A2, web, "b2")

		// An address gives way to a bad name while the host is off.
		labtest.Check(t, node.WriteSource("web.toml", webAt("'172.20.10.66'")))
		labtest.Stillproxy(t, node, "reload")
		labtest.Check(t, daemon.Stop(), node.WriteSource("web.toml", webAt("'typo.lan'")))
		labtest.Stillproxy(t, node, "cleanup")
		labtest.Start(t, node)
		holds("a1")
	})
}

func TestReloadWaitsForNewNamesBesideADeadZone(t *testing.T) {
	l := labtest.New(t, lab.Options{Backend: lab.Native})
	node := l.NodeA
	records := map[string]string{"one.lan": "172.20.10.66", "two.lan": "172.20.10.130"}
	var dead []string
	for i := range 700 {
		dead = append(dead, fmt.Sprintf("n%d.dead.lan", i))
		records[dead[i]] = "SILENT"
	}
	newNameServer(t, node, records)
	settings := "nameserver 127.0.0.1\nsearch .\noptions timeout:2 attempts:2\n"
	labtest.Check(t, os.WriteFile(node.Path("resolv.conf"), []byte(settings), 0o644), node.WriteSource("web.toml", webAt("'one.lan'")))
	labtest.Start(t, node)

	far := "[services.far]\ncluster_ip = '172.21.1.2'\nports = 80\nendpoints = ['" + strings.Join(dead, "', '") + "']\n"
	labtest.Check(t, node.WriteSource("far.toml", far), node.WriteSource("web.toml", webAt("'two.lan'")))
	expect(t, node, "reload", 1, "timeout for n0.dead.lan", "700 problems")
	labtest.Expect(t, l.A2, web, "b1")
}

func TestALongAnswerIsReadOverTCP(t *testing.T) {
	l := labtest.New(t, lab.Options{Backend: lab.Native})
	node := l.NodeA
	var many string
	for i := range 200 {
		many += fmt.Sprintf("172.20.11.%d ", i+1)
	}
	newNameServer(t, node, map[string]string{"db.staging.lan": many})
	labtest.Check(t, node.WriteSource("web.toml", webAt("'db'")))
	for _, options := range []string{"", "options use-vc\n"} {
		labtest.Check(t, os.WriteFile(node.Path("resolv.conf"), []byte(twoDomains+options), 0o644))
		await(t, node, "render", 0, "172.20.11.1:", "172.20.11.200:")
	}
}
