package source

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"stillproxy/internal/daemon/api"
	"stillproxy/services"
)

func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

// Few names and addresses, so that conflicts, swaps and moves are the rule.
func randomServices(t *rapid.T) string {
	var parts []string
	for _, name := range rapid.SliceOfNDistinct(rapid.IntRange(0, 5), 0, 3, rapid.ID).Draw(t, "names") {
		address := rapid.SampledFrom([]string{"1", "2", "3", "4", "5", "6", "10.9.9.9"}).Draw(t, "address")
		parts = append(parts, fmt.Sprintf("n%d@%s%s", name, address, rapid.SampledFrom([]string{">1", ">2", ""}).Draw(t, "endpoint")))
	}
	return strings.Join(parts, " ")
}

func TestAnyHistoryStaysSoundAndConverges(t *testing.T) {
	stateDir := t.TempDir()
	names := []string{"a.toml", "b.toml", "c.toml", "d.json"}
	write := func(name, summary string) string {
		if name == "d.json" {
			return exported(summary)
		}
		return toml(summary)
	}
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t, withRange)
		restarts := 0
		edit := func(t *rapid.T) {
			for _, name := range rapid.SliceOfN(rapid.SampledFrom(names), 1, 3).Draw(t, "files") {
				w.put(name, write(name, randomServices(t)))
			}
			w.decide(false, false)
		}
		t.Repeat(map[string]func(*rapid.T){
			"edit": edit, "edit again": edit,
			"delete": func(t *rapid.T) { w.edit(rapid.SampledFrom(names).Draw(t, "file"), "") },
			"break": func(t *rapid.T) {
				w.reload(false)
				w.reload(false)
				before := summary(w.Catalog)
				name := rapid.SampledFrom(names[:3]).Draw(t, "file")
				if r := w.files[worldDir+"/"+name]; r != nil {
					w.edit(name, typo)
					w.pass(time.Minute)
					w.serves(before)
				}
			},
			"settings": func(t *rapid.T) {
				w.reload(false)
				w.reload(false)
				before, rejected := w.Catalog, slices.ContainsFunc(w.Sources[1:], func(s api.Source) bool { return s.Rejected })
				w.editSettings(rapid.SampledFrom([]string{
					withRange, `service_cidr = "172.21.0.0/30"`, "watch = 7",
					withRange + "[overrides.n1]\ncluster_ip = \"172.21.0.2\"", withRange + "[overrides.\"*\"]\nendpoints = \"10.0.0.9\"",
				}).Draw(t, "settings"))
				w.pass(time.Minute)
				for _, s := range before.Services() {
					// New settings may let a rejected file in, which may drop the service.
					if w.Catalog.Find(s.Name) == nil && !rejected {
						t.Fatalf("settings took down %s", s.Name)
					}
				}
			},
			"wait": func(t *rapid.T) { w.pass(time.Duration(rapid.IntRange(1, 400).Draw(t, "ms")) * time.Millisecond) },
			"restart": func(*rapid.T) {
				if restarts++; restarts > 1 {
					return // syncing the disk is slow
				}
				w.reload(false)
				w.reload(false)
				before := w.Catalog.Revision()
				if w.restart(stateDir, nil); w.Catalog.Revision() != before {
					t.Fatalf("a restart changed what is in force to %s", summary(w.Catalog))
				}
			},
			"": func(t *rapid.T) { w.checkSound() },
		})
		w.putSettings(withRange)
		for i, name := range names {
			w.put(name, write(name, fmt.Sprintf("n%d@%d>1", i, 4-i)))
		}
		w.decide(false, false)
		w.pass(time.Minute)
		w.serves("n0@4>1 n1@3>1 n2@2>1 n3@1>1")
		w.problems()
		w.checkSound()
	})
}

// checkSound compares the ledger's running accounts with a count from scratch.
func (w *world) checkSound() {
	var fresh services.Claims
	for _, s := range w.Catalog.Services() {
		if holder, problem := fresh.Add(s); holder != nil {
			w.t.Fatalf("a conflict is in force: %v", problem)
		}
		if d := w.ledger.inForce[s.Name]; d == nil || d.service != s {
			w.t.Fatalf("%s is in the catalog and not in force", s.Name)
		}
	}
	placed := 0
	for _, f := range w.ledger.files {
		for _, d := range f.placed {
			if placed++; w.ledger.inForce[d.base.Name] != d || d.file != f.path {
				w.t.Fatalf("%s is wrongly counted to %s", d.base.Name, f.path)
			}
		}
	}
	if count := len(w.Catalog.Services()); placed != count || len(w.ledger.inForce) != count {
		w.t.Fatalf("%d services in the catalog, %d in force, %d in files", count, len(w.ledger.inForce), placed)
	}
	for i := range 7 {
		for _, probe := range []string{fmt.Sprintf("n%d@99", i), fmt.Sprintf("probe@%d", i)} {
			s := parseServices("probe", []byte(toml(probe)), "").document.Services[0]
			want, _ := fresh.Add(s)
			got, _ := w.ledger.claims.Add(s)
			if got != want {
				w.t.Fatalf("%s is held by %v, want %v", probe, got, want)
			}
			fresh.Remove(s)
			w.ledger.claims.Remove(s)
		}
	}
}
