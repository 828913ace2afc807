package source

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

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
	s.watcher.Close()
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
		s.watcher.Close()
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
	_, err := store.At(s.path("state")).Save(func(batch *store.Batch) (store.Index, error) {
		kept, err := batch.Put([]byte("[broken"))
		return store.Index{Files: []store.File{{Path: s.path(web), Kind: files.Services, Kept: kept}}}, err
	})
	s.check(err)
	s.load(func(o *Options) { o.LastGood = true })
	s.is("x@1>1")
	s.check(match(s.Warnings, []string{"state_dir was damaged*web.toml"}))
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
			s.await(func() error { return match(s.Warnings, []string{"state_dir was damaged"}) })
			s.is(remembers)
			s.reload()
			s.check(match(s.Warnings, nil))
			s.watcher.Close()

			s.write(web, typo)
			s.watch()
			s.is(remembers, "web.toml:1")
			s.check(match(s.Warnings, nil))
		})
	}
}

func TestUnwritableStateIsAProblemUntilItIsFixed(t *testing.T) {
	t.Parallel()
	s := newHost(t, "", web, toml("x@1>1"), "state", "a file is in the way")
	s.watch()
	s.becomes("x@1>1", "state*cannot be saved")
	s.write(web, toml("x@1>2"))
	s.becomes("x@1>2", "state*cannot be saved")
	s.remove("state")
	s.becomes("x@1>2")
	s.write(web, typo)
	s.load(func(o *Options) { o.LastGood = true })
	s.is("x@1>2", "web.toml:1")
}

func (s *host) keepsUnknown(want bool) {
	s.t.Helper()
	if s.KeepUnknown != want || strings.Contains(fmt.Sprint(s.Problems), "reload --force") != want {
		s.t.Fatalf("KeepUnknown is %v; problems: %v", s.KeepUnknown, s.Problems)
	}
}

func TestLostContentIsNotGuessed(t *testing.T) {
	for name, lose := range map[string]func(s *host){
		"lost":    func(s *host) { s.remove("state") },
		"damaged": func(s *host) { s.write("state/index.json", "{") },
		"content": func(s *host) { s.remove("state/content/" + files.Sum([]byte(toml("x@1>1")))) },
		"outdated": func(s *host) {
			s.rename("state/content", "aside")
			s.write("state/content", "a file is in the way")
			s.write(web, toml("x@1>2"))
			s.watch()
			s.reload()
			s.watcher.Close()
			s.remove("state/content")
			s.rename("aside", "state/content")
		},
	} {
		for _, force := range []bool{true, false} {
			t.Run(fmt.Sprint(name, ", force ", force), func(t *testing.T) {
				s := stopped(t)
				lose(s)
				s.write(web, typo)
				for range 2 {
					s.watch()
					s.is("own@3>1 y@2>1", "web.toml:1")
					s.keepsUnknown(true)
					s.watcher.Close()
				}
				if s.watch(); !force {
					s.replace(web, toml("x@1>3"))
				}
				var err error
				s.Result, err = s.watcher.Reload(t.Context(), force)
				s.check(err)
				s.keepsUnknown(false)
			})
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
	s.watcher.Close()
	s.remove("state/content")
	s.rename("aside", "state/content")
	s.write(web, typo)
	s.watch()
	s.is("own@3>1 x@1>1 y@2>1", "web.toml:1")
}

func TestFileThatWasNeverValidHasNoUnknownContent(t *testing.T) {
	s := stopped(t)
	s.write("services.d/new.toml", typo)
	s.watch()
	s.keepsUnknown(false)
}

func TestStateOfANewerReleaseIsLeftAlone(t *testing.T) {
	const newer = `{"version": 2, "files": {}}`
	s := newHost(t, "", web, toml("x@1>1"), "state/index.json", newer)
	s.watch()
	s.becomes("x@1>1", "newer release*format 2")
	s.watcher.Close()
	if data, _ := os.ReadFile(s.path("state/index.json")); string(data) != newer {
		t.Errorf("the index is now %s", data)
	}
}

func TestStateHoldsNoSecret(t *testing.T) {
	s := newHost(t, `sources = "`+fixtures.Path("shop/snapshot.db")+`"`)
	s.watch()
	s.watcher.Close()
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
	m := store.At("testdata/state-v1").Recall("", false)
	settings := m.Settings(worldSettings, nil)
	if settings == nil {
		t.Fatalf("no settings: %v", m.Warnings())
	}
	state := merge.New(merge.Options{}, settings, nil)
	if m.Restore(state); m.Warnings() != nil {
		t.Fatal(m.Warnings())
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
