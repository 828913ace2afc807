package history

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"stillproxy/internal/history"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func (n *node) history(args ...string) (entries []history.Entry) {
	n.t.Helper()
	labtest.Check(n.t, json.Unmarshal([]byte(labtest.Stillproxy(n.t, n.Host, append([]string{"history", "--json"}, args...)...)), &entries))
	return entries
}

// last returns the number of the newest change that names a service.
func (n *node) last(service string) string {
	n.t.Helper()
	entries := n.history(service)
	return fmt.Sprint(entries[len(entries)-1].ID)
}

func (n *node) set(settings string) {
	n.t.Helper()
	labtest.Check(n.t, n.WriteSettings(lab.Ranges+settings))
}

func (n *node) stop() {
	n.t.Helper()
	labtest.Check(n.t, n.daemon.Stop())
}

// export is a list of Kubernetes objects. Service kI is at 172.21.1.I:80.
func export(endpoint string, first, last int) string {
	var items []string
	for i := first; i <= last; i++ {
		meta := fmt.Sprintf(`"apiVersion":"v1","metadata":{"name":"k%d","namespace":"default"}`, i)
		items = append(items,
			fmt.Sprintf(`{"kind":"Service",%s,"spec":{"clusterIP":"172.21.1.%d","ports":[{"port":80}]}}`, meta, i),
			fmt.Sprintf(`{"kind":"Endpoints",%s,"subsets":[{"addresses":[{"ip":%s}],"ports":[{"port":8080}]}]}`, meta, endpoint))
	}
	return `{"kind":"List","apiVersion":"v1","items":[` + strings.Join(items, ",") + `]}`
}

func TestHistoryTellsWhatChanged(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		checked := service("checked", 2, 8080, b1+", "+b2, quickCheck)
		n.write("web.toml", service("web", 1, 8080, b1)+service("gone", 3, 8080, b1))
		n.write("checked.toml", checked)
		n.write("export.json", export(b1, 10, 14))
		n.start()

		// A removal comes a moment after the rest of its save, and is the same change.
		n.write("web.toml", service("web", 1, 8008, b1))
		n.reaches(3, "refused")
		n.soon("history", "web.toml default/web: target_port 8080 → 8008 default/gone: removed (address 172.21.1.3; ports 80/tcp; endpoints 172.20.10.130)")
		n.write("web.toml", "[services.web]\ncluster_ip = 172.21.1.1\n")
		n.says("reload", 1)
		n.set("masquerade_all = true")
		n.says("reload", 1)
		n.write("export.json", export(b1, 1, 0))
		n.says("reload", 1)
		n.lab.Host("b2").Echo.Stop()
		n.soon("history checked", "default/checked: endpoint 172.20.10.131 up → down (")
		labtest.Check(t, n.lab.Host("b2").Echo.Start())
		n.soon("history checked", "endpoint 172.20.10.131 down → up", "!web.toml")
		labtest.Check(t, holds(n.daemon.Log(), "service default/web: target_port 8080 → 8008", "setting masquerade_all false → true"))

		n.stop()
		var kinds []string
		for i, e := range n.history() {
			if kinds = append(kinds, string(e.Kind)); e.ID != i+1 {
				t.Errorf("entry %d has the number %d", i, e.ID)
			}
		}
		if got := strings.Join(kinds, " "); got != "started applied rejected applied blocked health health" {
			t.Errorf("the history has: %s", got)
		}
		n.says("history --since 1h", 0, "setting: masquerade_all false → true", "web.toml line 2:")
		n.says("history web", 0, "8080 → 8008", "rejected", "!masquerade_all", "!default/gone")
		n.says("history --since 1ms", 0, "no such change")
		n.says("history --since yesterday", 2, "not a length of time")
		n.says("rollback", 1, "not running", "history --show")

		// What is saved while the daemon is down is a change too.
		n.write("web.toml", service("web", 1, 8080, b2))
		n.start()
		n.says("history web", 0, "target_port 8008 → 8080", "endpoints 172.20.10.130 → 172.20.10.131")
		n.says("rollback", 0, "target_port 8080 → 8008")
	})
}

func TestRollbackOfAnEdit(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		good, wrong := "# mine\n"+service("web", 1, 8080, b1), service("web", 1, 8008, b1)
		n.write("web.toml", good)
		n.write("export.json", export(b1, 10, 10))
		n.start()
		n.says("rollback", 1, "no change to a file")
		n.says("rollback 1", 1, "nothing to put back")
		n.says("rollback 99", 1, "no change 99")
		n.says("rollback --end", 0, "nothing is rolled back")

		n.write("web.toml", wrong)
		n.reaches(1, "refused")
		n.write("export.json", export(b2, 10, 10))
		n.reaches(10, "b2")
		if shown := n.says("history --show "+n.last("web"), 0); shown != good {
			t.Errorf("history --show gave:\n%s", shown)
		}
		for range 2 {
			n.says("rollback", 0, "web.toml to before change 2")
			labtest.Expect(t, n.lab.A1, flow(1), "b1")
		}
		if text, _ := os.ReadFile(filepath.Join(n.SourceDir(), "web.toml")); string(text) != wrong {
			t.Errorf("the file now holds:\n%s", text)
		}
		n.says("status", 1, "degraded", "rolled back to before change 2")
		n.says("diff", 0)
		n.write("export.json", export(b1, 10, 10))
		n.reaches(10, "b1")

		n.daemon.Kill()
		n.start()
		n.says("reload", 1, "rolled back")
		labtest.Expect(t, n.lab.A1, flow(1), "b1")
		n.says("rollback --end", 0, "target_port 8080 → 8008")
		labtest.Expect(t, n.lab.A1, flow(1), "refused")
		n.says("status", 0)

		n.says("rollback", 0, "target_port 8008 → 8080")
		n.write("web.toml", service("web", 1, 8080, b2))
		n.reaches(1, "b2")
		n.soon("status", "state ok")
		n.says("status", 0)

		// A save ends it while the daemon is down too, and an invalid one keeps the good content.
		n.says("rollback", 0)
		n.stop()
		n.write("web.toml", "[oops")
		n.start()
		n.says("status", 1, "rejected", "!rolled back")
		labtest.Expect(t, n.lab.A1, flow(1), "b1")
		n.says("history", 0, "rollback of change 2 ended default/web", "ended; line 1:")
	})
}

func TestRollbackOfDeletedAndAddedFiles(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.write("web.toml", service("web", 1, 8080, b1))
		n.start()
		// A save with no effect is passed over, and a removal that is still pending is not.
		n.write("notes.toml", "# nothing")
		n.says("reload", 0)
		n.says("rollback", 1, "no change to a file")
		labtest.Check(t, n.RemoveSource("web.toml"))
		n.says("rollback", 0, "default/web: added")
		n.stop()
		n.start()
		n.says("reload", 1, "rolled back")
		labtest.Expect(t, n.lab.A1, flow(1), "b1")
		n.write("web.toml", service("web", 1, 8080, b2))
		n.reaches(1, "b2")

		// The guard does not stand in the way of a rollback.
		var many string
		for i := 10; i < 40; i++ {
			many += service(fmt.Sprint("s", i), i, 8080, b1)
		}
		n.write("many.toml", many)
		n.says("reload", 0)
		n.says("history --show "+n.last("s10"), 0, "many.toml did not exist")
		n.says("rollback", 0, "default/s10: removed", "and 10 more")
		labtest.Expect(t, n.lab.A1, flow(10), "refused")
		labtest.Check(t, n.RemoveSource("many.toml"))
		n.says("reload", 0)
	})
}

func TestRollbackOfAnExport(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.write("web.toml", service("web", 1, 8080, b1))
		n.write("export.json", export(b1, 10, 14))
		n.start()
		n.write("export.json", export(b1, 10, 13))
		n.reaches(14, "refused")
		id := n.last("k14")
		n.says("history --show "+id, 0, `[services."default/k14"]`)
		n.says("rollback", 1, "no change to a file other than an export")
		n.says("rollback "+id, 0, "default/k14: added")
		n.write("export.json", export(b2, 10, 14))
		n.stop()
		n.start()
		n.says("reload", 1, "new exports are ignored")
		labtest.Expect(t, n.lab.A1, flow(14), "b1")
		n.says("rollback --end", 0)
		labtest.Expect(t, n.lab.A1, flow(14), "b2")

		// The rollback of one file does not let another's blocked change through.
		n.write("web.toml", service("web", 1, 8008, b1))
		n.write("export.json", export(b1, 1, 0))
		n.says("reload", 1, "mass-removal guard")
		n.says("rollback", 0, "target_port 8008 → 8080")
		labtest.Expect(t, n.lab.A1, flow(14), "b2")

		// Forced through, it is undone under the number that lists the removals.
		n.write("export.json", export(b1, 1, 0)+"\n")
		n.says("reload", 1, "mass-removal guard")
		n.says("reload --force", 1, "!mass-removal guard")
		labtest.Expect(t, n.lab.A1, flow(14), "refused")
		if text := n.says("history", 0); strings.Count(text, " blocked  ") != 1 {
			t.Errorf("want one blocked export in:\n%s", text)
		}
		n.says("rollback "+n.last("k14"), 0, "default/k14: added")
		labtest.Expect(t, n.lab.A1, flow(14), "b2")
	})
}

func TestRollbackOfSettings(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.write("web.toml", service("web", 1, 8080, b1))
		labtest.Check(t, os.Mkdir(n.Path("other.d"), 0o755), os.WriteFile(n.Path("other.d", "b.toml"), []byte(service("other", 2, 8080, b1)), 0o600))
		n.start()
		n.set(`sources = ["other.d"]`)
		n.reaches(1, "refused")
		n.says("rollback", 0, "stillproxy.toml to before change 2", "default/web: added", "default/other: removed")
		n.stop()
		n.start()
		n.write("web.toml", service("web", 1, 8080, b2))
		n.reaches(1, "b2")
		n.set(`sources = ["other.d", "services.d"]` + "\nwatch = false")
		n.reaches(2, "b1")
		n.soon("status", "state ok")
		n.says("status", 0)

		// With watch off, what is saved for the next reload goes on waiting.
		n.write("web.toml", service("web", 1, 8008, b2))
		n.says("reload", 0)
		n.write("next.toml", service("next", 3, 8080, b1))
		n.says("rollback", 0, "target_port 8008 → 8080", "!default/next")
	})
}
