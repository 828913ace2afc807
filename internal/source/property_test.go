package source

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"stillproxy/internal/source/merge"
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
			return strings.ReplaceAll(exported(summary), `"ports":[{"port":80}]}}`, `"externalIPs":["192.0.2.1"],"ports":[{"port":80}]}}`)
		}
		return strings.Replace(toml(summary), "[services.n5]\n", "[services.n5]\nexternal_ips = '192.0.2.1'\n", 1)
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
				if r := w.files[worldDir+"/"+name]; r != nil && !w.held() {
					w.edit(name, typo)
					w.pass(time.Minute)
					w.serves(before)
				}
			},
			"settings": func(t *rapid.T) {
				w.reload(false)
				w.reload(false)
				before, rejected := w.Catalog, slices.ContainsFunc(w.Sources[1:], func(s Source) bool { return s.Rejected })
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
					t.Fatalf("a restart changed what is active to %s", summary(w.Catalog))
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

// checkSound compares the running accounts with a count from scratch.
func (w *world) checkSound() {
	var fresh services.Claims
	for _, s := range w.Catalog.Services() {
		if holder, problem := fresh.Add(s); holder != nil {
			w.t.Fatalf("a conflict is active: %v", problem)
		}
	}
	counted := map[string]int{}
	for _, s := range w.Catalog.Services() {
		counted[s.Origin.File]++
	}
	for _, f := range w.state.Files {
		if counted[f.Path] -= f.Services(); counted[f.Path] != 0 {
			w.t.Fatalf("%s has %d services, which is %d too few", f.Path, f.Services(), counted[f.Path])
		}
		delete(counted, f.Path)
	}
	if len(counted) > 0 {
		w.t.Fatalf("services of no file are active: %v", counted)
	}
	// A decision changes nothing, so it can ask who holds each name and address.
	w2 := *w
	settled := merge.Decide(w.state, w.input()).Catalog
	for i := 0; i < 7 && settled == w.Catalog && len(w.Settings.Overrides) == 0 && w.wake.IsZero() && len(w.allProblems())+len(w.allWarnings()) == 0; i++ {
		for _, probe := range []string{fmt.Sprintf("n%d@199>3", i), fmt.Sprintf("probe@%d>3", i+1)} {
			w2.files = maps.Clone(w.files)
			w2.put("z.toml", toml(probe))
			s := w2.files[worldDir+"/z.toml"].Content.Document.Services[0]
			holder, _ := fresh.Draft().Add(s)
			if got := merge.Decide(w.state, w2.input()).Catalog.Find(s.Name) == s; got != (holder == nil) && !strings.Contains(fmt.Sprint(w.ServiceCIDRs), "/30") {
				w.t.Fatalf("%s is placed: %v, though its holder is %v", probe, got, holder)
			}
		}
	}
}

// Where nothing conflicts, nothing depends on what came before.
func TestAnyRunOfChangesEqualsOneFullComputation(t *testing.T) {
	names := []string{"a.toml", "b.toml", "published.toml", "c.json", "d.json"}
	rapid.Check(t, func(t *rapid.T) {
		settings := "max_removal = 1\n"
		w := newWorld(t, settings)
		for range rapid.IntRange(1, 8).Draw(t, "steps") {
			// Each service is in one file or none, and an exported one's endpoints may be in the other export.
			own, slicesOf := map[string]string{}, map[string]string{}
			for n, address := range rapid.Permutation([]int{1, 2, 3, 4, 5, 6}).Draw(t, "addresses") {
				text := fmt.Sprintf(" n%d@%d%s", n, address, rapid.SampledFrom([]string{">1", ">1", ">2", ""}).Draw(t, "endpoint"))
				own[rapid.SampledFrom(append(names, "")).Draw(t, "file")] += text
				slicesOf[rapid.SampledFrom(names[3:]).Draw(t, "slices")] += text
			}
			for _, name := range rapid.Permutation(names).Draw(t, "order") {
				text := strings.Repeat("# moved\n", rapid.IntRange(0, 1).Draw(t, "comments")) + toml(own[name])
				switch {
				case strings.HasSuffix(name, ".json"):
					text = objects(own[name], true, false) + objects(slicesOf[name], false, true)
				case own[name] == "":
					text = ""
				case name == "published.toml":
					text = published(1, own[name])
				}
				if w.put(name, text); rapid.Bool().Draw(t, "seen") {
					w.decide(false, false)
					w.pass(time.Duration(rapid.IntRange(0, 400).Draw(t, "ms")) * time.Millisecond)
				}
			}
			w.editSettings(settings + rapid.SampledFrom([]string{"", withRange, "[overrides.\"*\"]\nallow_from = \"10.0.0.0/8\""}).Draw(t, "settings"))
			w.pass(time.Minute)

			full := &world{t: t, now: w.now, files: w.files}
			full.start("")
			if !reflect.DeepEqual(w.Catalog.Services(), full.Catalog.Services()) && w.Catalog.Size().Services+full.Catalog.Size().Services > 0 ||
				!slices.Equal(w.Sources, full.Sources) || !slices.Equal(w.allProblems(), full.allProblems()) || !slices.Equal(w.allWarnings(), full.allWarnings()) {
				t.Fatalf("step by step: %s %v %v\nat once: %s %v %v", summary(w.Catalog), w.Sources, w.allProblems(), summary(full.Catalog), full.Sources, full.allProblems())
			}
		}
	})
}
