package source

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/source/files"
	"stillproxy/internal/source/merge"
	"stillproxy/internal/source/store"
	"stillproxy/internal/testing/fixtures"
	"stillproxy/services"
)

// stopped is a host whose daemon has run once.
func stopped(t *testing.T) *host {
	t.Helper()
	s := newHost(t, withRange+toml("own@3>1"), web, toml("x@1>1"), "services.d/export.json", exported("y@2>1"))
	s.watch()
	s.is(remembers)
	s.stop()
	return s
}

const remembers = "own@3>1 x@1>1 y@2>1"

func TestStartWithInvalidFilesUsesTheLastGood(t *testing.T) {
	s := stopped(t)
	s.configure("service_cidr = = 1")
	s.write(web, typo)
	s.write("services.d/export.json", "<html>")
	s.load(nil)
	if !s.Nothing {
		t.Errorf("a plain load used the state directory: %s", summary(s.Catalog))
	}
	s.load(func(o *Options) { o.LastGood = true })
	s.is(remembers, "stillproxy.toml:4", "export.json", "web.toml:1")
	for range 2 {
		s.watch()
		s.is(remembers, "stillproxy.toml:4", "export.json", "web.toml:1")
		if len(s.ServiceCIDRs) != 1 {
			t.Errorf("ranges: %v", s.ServiceCIDRs)
		}
		s.stop()
	}
}

func TestStartWithMissingFilesUsesTheLastGood(t *testing.T) {
	s := stopped(t)
	s.remove("stillproxy.toml")
	s.remove("services.d")
	s.load(func(o *Options) { o.LastGood, o.Flags = true, map[string]string{"state_dir": s.path("state")} })
	s.is(remembers, "stillproxy.toml*no such file", "services.d*no such file")
}

func TestMissingSettingsFileMustBeARememberedOne(t *testing.T) {
	s := stopped(t)
	o := Options{ConfigPath: s.path("stillproxy.toml"), ConfigRequired: true, Flags: map[string]string{"state_dir": s.path("state")}}
	s.check(o.CheckSettingsFile())
	s.remove("stillproxy.toml")
	s.check(o.CheckSettingsFile())
	o.ConfigPath = s.path("typo/stillproxy.toml")
	if err := o.CheckSettingsFile(); err == nil || !strings.Contains(err.Error(), o.ConfigPath+" does not exist") {
		t.Errorf("got %v", err)
	}
	o.ConfigRequired = false
	if err := o.CheckSettingsFile(); err == nil || !strings.Contains(err.Error(), "give --config") {
		t.Errorf("with --config forgotten: got %v", err)
	}
	s.remove("state")
	s.check(o.CheckSettingsFile())
}

func TestKeptDefinitionsThatCannotBeReadAreDamage(t *testing.T) {
	s := newHost(t, "", web, toml("x@1>1"))
	kept := files.Sum([]byte("[broken"))
	s.write("state/content/"+kept, "[broken")
	s.write("state/index.json", fmt.Sprintf(`{"version":1,"files":[{"path":%q,"kind":"services","kept":%q}]}`, s.path(web), kept))
	s.load(func(o *Options) { o.LastGood = true })
	s.is("x@1>1")
	s.check(match(s.allWarnings(), []string{"state_dir was damaged*web.toml"}))
}

func TestApplyIsRemembered(t *testing.T) {
	s := newHost(t, "", web, toml("x@1>1"))
	s.load(nil)
	s.check(s.Remember())
	s.write(web, typo)
	s.watch()
	s.is("x@1>1", "web.toml:1")
}

func (s *host) eachStored(visit func(path string)) {
	s.check(filepath.WalkDir(s.path("state"), func(path string, e fs.DirEntry, err error) error {
		if err == nil && !e.IsDir() {
			visit(path)
		}
		return err
	}))
}

func TestDamagedStateIsWrittenAgain(t *testing.T) {
	for _, part := range []string{"state", "content"} {
		t.Run(part, func(t *testing.T) {
			s := stopped(t)
			s.eachStored(func(path string) {
				if filepath.Base(filepath.Dir(path)) == part {
					s.check(os.Truncate(path, 20))
				}
			})
			s.watch()
			s.await(func() error { return match(s.allWarnings(), []string{"state_dir was damaged"}) })
			s.is(remembers)
			s.reload()
			s.check(match(s.allWarnings(), nil))
			s.stop()

			s.write(web, typo)
			s.watch()
			s.is(remembers, "web.toml:1")
			s.check(match(s.allWarnings(), nil))
		})
	}
}

func TestUnwritableStateIsAProblemUntilItIsFixed(t *testing.T) {
	t.Parallel()
	s := newHost(t, "", web, toml("x@1>1"), "state", "a file is in the way")
	s.watch()
	s.write(web, toml("x@1>2"))
	s.becomes("x@1>2")
	s.writerSays("state*cannot be saved in state_dir")
	s.remove("state")
	s.writerSays()
	s.write(web, typo)
	s.load(func(o *Options) { o.LastGood = true })
	s.is("x@1>2", "web.toml:1")
}

// writerSays waits for the writer's conditions.
func (s *host) writerSays(want ...string) {
	s.t.Helper()
	for limit := time.Now().Add(patience); match(s.registry.All(), want) != nil && time.Now().Before(limit); {
		time.Sleep(5 * time.Millisecond)
	}
	s.check(match(s.registry.All(), want))
}

// synced stands for a sync: the kernel has the services, and the receipt is written.
func (s *host) synced() {
	s.t.Helper()
	s.inKernel = nil
	for _, service := range s.Catalog.Services() {
		s.inKernel = append(s.inKernel, service.Name)
	}
	s.check(NewReceipt(s.path("run")).Save(s.Result, "facts"))
}

func (s *host) force() {
	s.t.Helper()
	var err error
	s.Result, err = s.watcher.Reload(s.t.Context(), true)
	s.check(err)
}

func (s *host) leavesKernelAlone(want bool) {
	s.t.Helper()
	if s.Nothing != want || strings.Contains(fmt.Sprint(s.allProblems()), "left as they are") != want {
		s.t.Fatalf("Nothing is %v; problems: %v", s.Nothing, s.allProblems())
	}
}

var waysToLoseState = map[string]func(s *host){
	"lost":    func(s *host) { s.remove("state") },
	"damaged": func(s *host) { s.write("state/index.json", "{") },
	"content": func(s *host) { s.remove("state/content/" + files.Sum([]byte(toml("x@1>1")))) },
}

func TestReceiptStandsInForTheStateDirectory(t *testing.T) {
	for name, lose := range waysToLoseState {
		t.Run(name, func(t *testing.T) {
			s := stopped(t)
			s.synced()
			lose(s)
			s.remove("services.d")
			s.watch()
			s.is(remembers, "services.d*no such file")
		})
	}
}

func TestLostContentIsNotGuessed(t *testing.T) {
	for name, lose := range waysToLoseState {
		for how, spoil := range map[string]func(s *host){
			"invalid": func(s *host) { s.write(web, typo) },
			"gone":    func(s *host) { s.remove("services.d") },
		} {
			for _, force := range []bool{true, false} {
				t.Run(fmt.Sprint(name, ", ", how, ", force ", force), func(t *testing.T) {
					s := stopped(t)
					s.synced()
					s.remove("run")
					lose(s)
					spoil(s)
					for range 2 {
						s.watch()
						s.leavesKernelAlone(true)
						s.stop()
					}
					if s.watch(); force {
						s.force()
					} else {
						s.replace(web, toml("x@1>3"))
						s.reload()
					}
					s.leavesKernelAlone(false)
				})
			}
		}
	}
}

func TestFirstStartWithOneBadFileServesTheOthers(t *testing.T) {
	s := newHost(t, "", web, typo, "services.d/other.toml", toml("y@2>1"))
	s.watch()
	s.is("y@2>1", "web.toml:1")
	s.leavesKernelAlone(false)
}

func TestNewerOfReceiptAndStateDirectoryCounts(t *testing.T) {
	s := stopped(t)
	s.synced()
	s.check(os.Chtimes(filepath.Join(ReceiptDir(s.path("run")), "index.json"), time.Time{}, time.Now().Add(-time.Minute)))
	s.write(web, toml("x@1>2"))
	s.watch()
	s.stop()
	s.write(web, typo)
	s.watch()
	s.is("own@3>1 x@1>2 y@2>1", "web.toml:1")
}

func TestBlockOutlastsARestartWithAFullStateDirectory(t *testing.T) {
	s := newHost(t, "", "services.d/other.toml", toml("y@200>1"))
	s.watch()
	s.reload()
	s.remove("state/content")
	s.write("state/content", "a file is in the way")
	s.write(web, toml(many(1, 30, ">1")))
	s.reload()
	s.remove(web)
	s.reload()
	s.synced()
	s.stop()
	s.watch()
	s.is(many(1, 30, ">1")+" y@200>1", "30 of 31")

	// The history must learn what the file held.
	before := s.Result
	s.force()
	s.is("y@200>1")
	if c := s.FileChangesSince(before); len(c) != 1 || c[0].After != nil || c[0].Before == nil || string(c[0].Before.Data) != toml(many(1, 30, ">1")) {
		t.Errorf("changes: %+v", c)
	}
}

func TestReceiptGivesBackWhatWasServed(t *testing.T) {
	s := newHost(t, "[overrides.x]\nendpoints = '10.0.0.9'\n"+toml("own@3>1"), web, toml("x@1>1"), "services.d/z.json", exported("y@2>1 z@1>1"))
	if _, err := ReadReceipt(s.path("run"), nil); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("with no receipt: %v", err)
	}
	for want, sources := range map[string][]string{"own@3>1 x@1>9 y@2>1": nil, "x@1>9": {s.path(web)}} {
		s.load(func(o *Options) { o.Sources, o.Flags = sources, map[string]string{"node_name": "flagged"} })
		s.synced()
		var rest string
		got, err := ReadReceipt(s.path("run"), &rest)
		s.check(err)
		if summary(got.Catalog) != want || rest != "facts" || got.Settings.NodeName != "flagged" {
			t.Errorf("got %s, %q and %s, want %s", summary(got.Catalog), rest, got.Settings.NodeName, want)
		}
		var alone string
		if err := ReadReceiptRest(s.path("run"), &alone); err != nil || alone != rest {
			t.Errorf("the rest alone is %q, %v", alone, err)
		}
	}
}

func TestStoredContentCountsAgainOnceTheFileReturnsToIt(t *testing.T) {
	s := stopped(t)
	s.rename("state/content", "aside")
	s.write("state/content", "a file is in the way")
	s.watch()
	for _, summary := range []string{"x@1>2", "x@1>1"} {
		s.replace(web, toml(summary))
		s.reload()
	}
	s.stop()
	s.remove("state/content")
	s.rename("aside", "state/content")
	s.write(web, typo)
	s.watch()
	s.is("own@3>1 x@1>1 y@2>1", "web.toml:1")
}

func TestFileThatWasNeverValidHasNoUnknownContent(t *testing.T) {
	s := stopped(t)
	s.inKernel = []services.Name{{Namespace: "default", Name: "stray"}}
	s.write("services.d/new.toml", typo)
	s.watch()
	s.leavesKernelAlone(false)
}

func TestStateOfANewerReleaseIsLeftAlone(t *testing.T) {
	const newer = `{"version": 2, "files": {}}`
	s := newHost(t, "", web, toml("x@1>1"), "state/index.json", newer)
	s.watch()
	s.is("x@1>1")
	s.writerSays("newer release*format 2")
	s.stop()
	if data, _ := os.ReadFile(s.path("state/index.json")); string(data) != newer {
		t.Errorf("the index is now %s", data)
	}
}

func TestStateHoldsNoSecret(t *testing.T) {
	s := newHost(t, `sources = "`+fixtures.Path("shop/snapshot.db")+`"`)
	s.watch()
	s.stop()
	stored := 0
	s.eachStored(func(path string) {
		data, err := os.ReadFile(path)
		s.check(err)
		if stored += bytes.Count(data, []byte("172.21.")); bytes.Contains(data, []byte("CANARY")) {
			t.Errorf("%s holds the Secret", path)
		}
	})
	if stored == 0 {
		t.Error("no service is stored")
	}
}

// The sample must never be changed: it stands for the state of hosts that upgrade.
func TestFormatOneOpens(t *testing.T) {
	m := store.Recall("testdata/state-v1")
	settings := m.Settings(worldSettings, nil)
	if settings == nil {
		t.Fatalf("no settings: %v", m.Damage)
	}
	state := merge.New(merge.Options{}, settings, nil)
	if !m.Restore(state, settings) {
		t.Fatal(m.Damage)
	}
	got := state.Catalog
	if count, revision := len(got.Services()), got.Revision(); count != 22 || revision != "f2185ccd57c6255a" {
		t.Errorf("%d services, revision %s", count, revision)
	}
	for name, address := range map[string]string{"own": "172.21.0.103", "moved": "172.21.0.101", "holder": "172.21.0.102"} {
		if s := got.Find(services.Name{Namespace: "default", Name: name}); s == nil || s.ClusterIPs[0].String() != address {
			t.Errorf("%s is %+v, want it at %s", name, s, address)
		}
	}
}

func TestMarksOfAnEarlierReleaseAreRemoved(t *testing.T) {
	s := newHost(t, "", web, toml("x@1>1"), "state/outdated-0a1b", "")
	s.watch()
	s.stop()
	if _, err := os.Stat(s.path("state/outdated-0a1b")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("got %v", err)
	}
}
