package source

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/source/merge"
	"stillproxy/internal/testing/fixtures"
)

func TestPublishedFileCountsAsAnExport(t *testing.T) {
	w := newWorld(t, withRange+`stale_after = "1m"`, "a.toml", published(5, "x@1>1 y@2>1 z@3>1"), "b.toml", published(9, "own@9>1"))
	w.edit("a.toml", published(6, "x@127.0.0.1>1 y@10.9.9.9>1 z@3>2"))
	for range 2 {
		w.serves("own@9>1 x@1>1 y@2>1 z@3>2")
		w.problems()
		w.warnings("default/y*outside", "default/x*loopback")
		if w.SourceRevision != 6 || !w.Sources[1].IsExport() {
			t.Errorf("revision %d, source %+v", w.SourceRevision, w.Sources[1])
		}
		w.restart(t.TempDir(), nil)
	}
	before := w.Catalog
	w.pass(time.Minute)
	if w.edit("b.toml", published(10, "own@9>1")); w.Catalog != before {
		t.Error("a new revision alone gave a new catalog")
	}
	w.problems("a.toml*stale")
}

func TestExportDatedInTheFutureIsReported(t *testing.T) {
	w := newWorld(t, `stale_after = "48h"`)
	w.put("a.json", exported("x@1>1"))
	w.files[worldDir+"/a.json"].Modified = w.now.Add(24 * time.Hour)
	w.reload(false)
	w.problems("a.json*in the future")
	w.serves("x@1>1")
	w.pass(24 * time.Hour)
	w.problems()
}

func TestRevisionThatGoesBackIsAWarning(t *testing.T) {
	w := newWorld(t, "", "a.toml", published(9, "x@1>1"))
	w.edit("a.toml", published(7, "x@1>2"))
	w.reload(false)
	w.serves("x@1>2")
	w.problems()
	w.warnings("a.toml*went back from 9 to 7")
	w.edit("a.toml", published(8, "x@1>2"))
	w.warnings()
}

func TestRawExportsHaveARevision(t *testing.T) {
	dump, err := os.ReadFile(fixtures.Path("shop/etcdctl-get.json"))
	at := func(revision string) string {
		return regexp.MustCompile(`"revision": ?\d+`).ReplaceAllString(string(dump), `"revision":`+revision)
	}
	s := newHost(t, "", "services.d/a.json", at("900"))
	s.check(err)
	s.watch()
	s.stop()
	s.write("services.d/a.json", "<html>")
	if s.watch(); s.SourceRevision != 900 {
		t.Errorf("the revision of the last good content is %d", s.SourceRevision)
	}
	s.replace("services.d/a.json", at("800"))
	if s.reload(); s.SourceRevision != 800 || !strings.Contains(fmt.Sprint(s.allWarnings()), "went back from 900 to 800") {
		t.Errorf("revision %d, warnings %v", s.SourceRevision, s.allWarnings())
	}
	if s.load(func(o *Options) { o.Sources = []string{fixtures.Path("shop/snapshot.db")} }); s.SourceRevision == 0 {
		t.Error("a snapshot has no revision")
	}
}

func TestKubectlExportGoesBackOnlyIfItHasOlderObjects(t *testing.T) {
	list := func(summary string, versions ...string) string {
		text := exported(summary)
		for _, version := range versions {
			text = strings.Replace(text, `"Service","metadata":{"name"`, `"Service","metadata":{"resourceVersion":"`+version+`","name"`, 1)
		}
		return text
	}
	s := newHost(t, "", "services.d/a.json", list("x@1>2 y@2>1", "5", "9"))
	s.watch()
	s.replace("services.d/a.json", list("x@1>2", "5"))
	s.reload()
	s.check(match(s.allWarnings(), nil))
	s.replace("services.d/a.json", list("x@1>1", "4"))
	s.reload()
	s.check(match(s.allWarnings(), []string{"went back from 5 to 4"}))
}

func TestAddedRangesCountEverywhere(t *testing.T) {
	const added = "[cluster]\nadded_service_cidr = '10.9.0.0/16'\n"
	w := newWorld(t, withRange, "a.toml", added, "b.toml", toml("x@10.9.0.1>1 y@127.0.0.1>1"))
	w.problems("b.toml*loopback")
	w.gateways = func() (map[netip.Addr]string, error) {
		return map[netip.Addr]string{netip.MustParseAddr("10.9.9.9"): "the gateway"}, nil
	}
	w.put("b.toml", "")
	w.start("")
	w.problems("a.toml*covers 10.9.9.9")
}

func TestFileChanges(t *testing.T) {
	w := newWorld(t, "", "a.toml", toml("x@1>1"), "b.toml", toml("y@2>1"), "c.json", exported(many(3, 9, ">1")), "d.toml", toml("z@10>1"), "same.toml", toml(""))
	before := w.Result
	w.edit("a.toml", toml("x@1>2"), "b.toml", typo, "c.json", exported(""), "d.toml", "")
	w.pass(time.Second)
	w.reload(false)
	got := map[string]merge.FileState{}
	for _, c := range w.FileChangesSince(before) {
		name := filepath.Base(c.Path)
		if got[name] = c.State; c.Before == nil || (c.After == nil) != (name == "d.toml") || (c.Before == c.After) != (name == "b.toml" || name == "c.json") {
			t.Errorf("%s: from %v to %v", name, c.Before, c.After)
		}
	}
	if want := (map[string]merge.FileState{"a.toml": merge.Accepted, "b.toml": merge.Rejected, "c.json": merge.Blocked, "d.toml": merge.Deleted}); !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	before = w.Result
	if w.reload(false); len(w.FileChangesSince(before)) > 0 {
		t.Errorf("nothing changed: %v", w.FileChangesSince(before))
	}
}

func TestMovedLinesAreNoChange(t *testing.T) {
	w := newWorld(t, "", "a.toml", toml("x@1>1"))
	before := w.Catalog
	w.edit("a.toml", "# a remark\n"+toml("x@1>1"))
	if changes, line := w.Catalog.ChangesSince(before), w.Catalog.Services()[0].Origin.Line; len(changes) > 0 || line != 2 {
		t.Errorf("changes %v, line %d", changes, line)
	}
}

func TestPublishedFileThatIsCutShortIsRejected(t *testing.T) {
	const start, end = "# Published by stillproxy. Source checked at 2026-01-02T15:04:05Z.\n[cluster]\nsource_revision = 5\n", "# End of the published file.\n"
	w := newWorld(t, "", "a.toml", start+toml("x@1>1 y@2>1")+end)
	for _, cut := range []string{start + toml("x@1>2"), "\ufeff" + start, start[:50]} {
		w.edit("a.toml", cut)
		w.pass(time.Minute)
		w.serves("x@1>1 y@2>1")
		w.problems("a.toml*cut short")
	}
	w.edit("a.toml", start+toml("x@1>2")+end+toml("z@3>1"))
	w.pass(time.Minute)
	w.serves("x@1>2 z@3>1")
}

func TestExportThatIsMostlyInvalidIsAProblem(t *testing.T) {
	for _, c := range []struct {
		valid, invalid int
		problems       []string
	}{{0, 3, []string{"3 of its 3 services are invalid"}}, {10, 11, []string{"11 of its 21"}}, {1, 10, nil}, {12, 12, nil}} {
		text := strings.Replace(published(5, many(1, c.valid+c.invalid, ">1")), "[80]", "80\nof_a_later_release = 1", c.invalid)
		w := newWorld(t, "", "a.toml", text)
		w.counts(c.valid)
		w.problems(c.problems...)
	}
}
