package source

import (
	"errors"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"stillproxy/internal/source/files"
	"stillproxy/internal/source/store"
)

var right, wrong = toml("x@1>1"), toml("x@1>2")

func (s *host) version(name, text string) store.Version {
	v := store.VersionOf(s.path(name), files.ParseServices(s.path(name), []byte(text)))
	v.Change = 7
	return v
}

func (s *host) rollBack(versions ...store.Version) {
	s.t.Helper()
	var err error
	s.Result, err = s.watcher.Rollback(s.t.Context(), versions, nil)
	s.check(err)
}

func TestOnlyNewContentEndsARollback(t *testing.T) {
	for name, save := range map[string]func(s *host){
		"touch":       func(s *host) { s.check(os.Chtimes(s.path(web), time.Time{}, time.Now().Add(time.Hour))) },
		"in place":    func(s *host) { s.write(web, wrong) },
		"rename over": func(s *host) { s.replace(web, wrong) },
		"emptied first": func(s *host) {
			s.write(web, "")
			s.reload()
			s.write(web, wrong)
		},
		"while the daemon is down": func(s *host) {
			s.stop()
			s.replace(web, wrong)
			s.watch()
		},
		"with only the receipt": func(s *host) {
			s.synced()
			s.stop()
			s.remove("state")
			s.watch()
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newHost(t, "", web, wrong)
			s.watch()
			s.rollBack(s.version(web, right))
			save(s)
			s.reload()
			s.is("x@1>1", "web.toml*rolled back to before change 7")
			s.replace(web, toml("x@1>3"))
			s.becomes("x@1>3")
		})
	}
}

func TestRollbackOfAnInvalidFileOutlastsTheReturnOfTheWrongContent(t *testing.T) {
	s := newHost(t, "", web, wrong)
	s.watch()
	s.replace(web, typo)
	s.reload()
	s.rollBack(s.version(web, right))
	s.replace(web, wrong)
	s.reload()
	s.is("x@1>1", "rolled back")
}

func TestRollbackEndsOnlyWhenItsFileStaysDeleted(t *testing.T) {
	s := newHost(t, "")
	r := newReader(s.options())
	r.setPins(pins{s.path(web): {Version: store.Version{Over: "wrong"}}})
	now := time.Now()
	if wake := r.endPins(now, false); len(r.pins) != 1 || !wake.Equal(now.Add(files.MoveTime)) {
		t.Fatalf("while an editor saves it: %d pins, wake at %v", len(r.pins), wake)
	}
	if r.endPins(now.Add(files.MoveTime), false); len(r.pins) != 0 {
		t.Error("it is still rolled back")
	}
}

func TestRefusedRollbackChangesNothing(t *testing.T) {
	s := newHost(t, "", web, wrong, "services.d/other.toml", toml("y@2>1"))
	s.watch()
	s.replace("services.d/other.toml", toml("y@2>2"))
	refusal, seen := errors.New("no"), ""
	_, err := s.watcher.Rollback(t.Context(), []store.Version{s.version(web, right)}, func(before, after *Result) error {
		seen = summary(before.Catalog) + ", then " + summary(after.Catalog)
		return refusal
	})
	if !errors.Is(err, refusal) || seen != "x@1>2 y@2>2, then x@1>1 y@2>2" {
		t.Errorf("got %v after seeing %s", err, seen)
	}
	s.reload()
	s.is("x@1>2 y@2>2")
}

func TestRollbackLetsNoOtherRemovalThrough(t *testing.T) {
	const big = "services.d/big.toml"
	s := newHost(t, "", web, wrong, big, toml(many(11, 40, ">1")))
	s.watch()
	s.remove(big)
	s.rollBack(s.version(web, right))
	s.is(many(11, 40, ">1")+" x@1>1", "30 of 31", "rolled back")
}

func TestRollbackThatWasGivenUpHoldsUpNothing(t *testing.T) {
	s := newHost(t, "", web, wrong)
	hanging, released := make(chan struct{}), make(chan struct{})
	defer close(released)
	hang := sync.OnceFunc(func() { close(hanging) })
	o := s.options()
	o.Progress = func(string, int64, int64) { hang(); <-released }
	s.watchWith(o, withEvents)
	s.replace("services.d/export.json", padded(`{"kind": "List", "apiVersion": "v1", "items": []}`, quickSize))
	<-hanging
	s.watcher.ahead.Store(int64(time.Minute))
	if _, err := s.watcher.Rollback(t.Context(), []store.Version{s.version(web, right)}, nil); !errors.Is(err, ErrStalled) {
		t.Fatalf("got %v", err)
	}
	s.replace("services.d/other.toml", toml("y@2>1"))
	s.becomes("x@1>2 y@2>1")
}

// The sample must never be changed: it stands for the state of hosts that upgrade.
func TestStateOfE2cb9a1OpensWithItsRollback(t *testing.T) {
	s := &host{t: t, dir: t.TempDir()}
	s.check(os.CopyFS(s.dir, os.DirFS("testdata/state-e2cb9a1")))
	// The stored paths are /etc/stillproxy's, which a test cannot use.
	index, err := os.ReadFile(s.path("state/index.json"))
	s.check(err)
	s.write("state/index.json", strings.ReplaceAll(string(index), "/etc/stillproxy", s.path("etc")))
	versions, err := store.ReadVersions(s.path("state"), "rollback.gz")
	s.check(err)
	versions[0].Path = strings.Replace(versions[0].Path, "/etc/stillproxy", s.path("etc"), 1)
	s.check(store.WriteVersions(s.path("state"), "rollback.gz", versions))

	o := Options{ConfigPath: s.path("etc/stillproxy.toml"), Flags: map[string]string{"state_dir": s.path("state"), "run_dir": s.path("run")}}
	opens := func(problems ...string) {
		t.Helper()
		s.watchWith(o, withEvents)
		defer s.stop()
		for _, r := range []*Result{s.watcher.Remembered(), s.Result} {
			if r == nil || r.Catalog.Size().Services != 20 || r.Catalog.Revision() != "4161ee6890d7a643" || r.RolledBack[versions[0].Path] != 8 {
				t.Fatalf("got %+v", r)
			}
		}
		s.check(match(s.allProblems(), append(problems, "web.toml*rolled back to before change 8")))
	}
	s.rename("etc/services.d", "aside")
	opens("services.d*no such file")
	s.rename("aside", "etc/services.d")
	opens()
}

func TestRollbackResumesWhenTheWrongContentComesBack(t *testing.T) {
	for name, c := range map[string]struct {
		step func(s *host)
		want string
	}{
		"deleted": {func(s *host) { s.remove(web) }, "x@1>1"},
		"invalid": {func(s *host) { s.replace(web, typo) }, "x@1>1"},
		"fixed":   {func(s *host) { s.replace(web, right) }, "x@1>2"},
		"deleted and ended": {func(s *host) {
			s.remove(web)
			_, err := s.watcher.EndRollback(s.t.Context())
			s.check(err)
		}, "x@1>2"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newHost(t, "", web, wrong)
			s.watch()
			s.rollBack(s.version(web, right))
			c.step(s)
			s.reload()
			if len(s.RolledBack) > 0 {
				t.Fatal("it is still rolled back")
			}
			s.replace(web, wrong)
			s.reload()
			if got := summary(s.Catalog); got != c.want {
				t.Errorf("got %s, want %s", got, c.want)
			}
		})
	}
}

func TestPuttingTheEarlierContentBackEndsARollback(t *testing.T) {
	s := newHost(t, "", web, right)
	s.watch()
	s.replace(web, typo)
	s.reload()
	s.rollBack(s.version(web, right))
	s.replace(web, right)
	s.reload()
	s.is("x@1>1")
}

func TestRollbackServesNoFileThatIsNoSource(t *testing.T) {
	s := newHost(t, "", web, wrong, "other.d/y.toml", toml("y@2>1"))
	s.watch()
	s.rollBack(s.version(web, right))
	s.configure(`sources = "other.d"`)
	s.reload()
	s.is("y@2>1", "rolled back")
	s.configure("")
	s.reload()
	s.is("x@1>1", "rolled back")
}
