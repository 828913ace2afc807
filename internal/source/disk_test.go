package source

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/fsnotify/fsnotify"

	"stillproxy/internal/conditions"
	"stillproxy/internal/source/files"
	"stillproxy/internal/source/store"
	"stillproxy/services"
)

const patience = time.Minute

// host is a real directory with a settings file and services.d.
type host struct {
	t        testing.TB
	dir      string
	watcher  *Watcher
	served   bool
	stop     func()
	registry *conditions.Registry // the writer's
	inKernel []services.Name
	*Result
}

// newHost takes pairs of path and text. No poll comes unless the settings ask for it.
func newHost(t testing.TB, settings string, files ...string) *host {
	t.Helper()
	s := &host{t: t, dir: t.TempDir()}
	s.check(os.Mkdir(s.path("services.d"), 0o755))
	s.configure(settings)
	for i := 0; i < len(files); i += 2 {
		s.write(files[i], files[i+1])
	}
	return s
}

func (s *host) path(name string) string { return filepath.Join(s.dir, name) }

func (s *host) options() Options { return Options{ConfigPath: s.path("stillproxy.toml")} }

func (s *host) check(errs ...error) {
	s.t.Helper()
	if err := errors.Join(errs...); err != nil {
		s.t.Fatal(err)
	}
}

func (s *host) configure(settings string) {
	s.t.Helper()
	if !strings.Contains(settings, "sync_period") {
		settings = "sync_period = \"1h\"\n" + settings
	}
	s.replace("stillproxy.toml", "state_dir = \"state\"\nrun_dir = \"run\"\n"+settings+"\n")
}

func (s *host) write(name, text string) {
	s.t.Helper()
	s.check(os.MkdirAll(filepath.Dir(s.path(name)), 0o755), os.WriteFile(s.path(name), []byte(text), 0o600))
}

func (s *host) replace(name, text string) {
	s.t.Helper()
	s.write(name+".tmp", text)
	s.rename(name+".tmp", name)
}

func (s *host) rename(from, to string) {
	s.t.Helper()
	s.check(os.Rename(s.path(from), s.path(to)))
}

func (s *host) link(name, target string) {
	s.t.Helper()
	s.check(os.Symlink(target, s.path(name+".tmp")))
	s.rename(name+".tmp", name)
}

func (s *host) remove(name string) {
	s.t.Helper()
	s.check(os.RemoveAll(s.path(name)))
}

func (s *host) load(change func(*Options)) {
	o := s.options()
	if change != nil {
		change(&o)
	}
	s.Result = Load(s.t.Context(), o)
}

var withEvents = fsnotify.NewBufferedWatcher

func (s *host) watch() { s.watchWith(s.options(), withEvents) }

func (s *host) watchWith(o Options, open files.OpenWatcher) {
	s.registry = conditions.NewRegistry(func() {})
	o.Writer = store.NewWriter("state_dir", s.registry.Reporter("state"))
	o.InKernel = func() []services.Name { return s.inKernel }
	s.watcher, s.Result = watch(s.t.Context(), o, open)
	watcher := s.watcher
	s.stop = sync.OnceFunc(func() {
		watcher.Close()
		o.Writer.Close()
	})
	s.t.Cleanup(s.stop)
}

func (s *host) reload() {
	s.t.Helper()
	r, err := s.watcher.Reload(s.t.Context(), false)
	s.check(err)
	s.Result = r
	select {
	case s.Result = <-s.watcher.Updates():
	default:
		s.t.Fatal("the result of a reload is not among the updates")
	}
}

func (s *host) state(want string, problems []string) error {
	if got := summary(s.Catalog); got != want {
		return fmt.Errorf("active: %q, want %q; problems: %v", got, want, s.allProblems())
	}
	return match(s.allProblems(), problems)
}

// is wants the summary of what is active, and a pattern for each problem.
func (s *host) is(want string, problems ...string) {
	s.t.Helper()
	s.check(s.state(want, problems))
}

// becomes waits for what is would want. No result on the way may be empty.
func (s *host) becomes(want string, problems ...string) {
	s.t.Helper()
	s.await(func() error {
		if want != "" && len(s.Catalog.Services()) == 0 && s.served {
			s.t.Fatalf("a gap on the way to %q", want)
		}
		s.served = len(s.Catalog.Services()) > 0
		return s.state(want, problems)
	})
}

func (s *host) await(check func() error) {
	s.t.Helper()
	limit := time.After(patience)
	for err := check(); err != nil; err = check() {
		select {
		case s.Result = <-s.watcher.Updates():
		case <-limit:
			s.t.Fatal(err)
		}
	}
}
