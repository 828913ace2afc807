package source

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

const patience = time.Minute

// site is a real directory with a settings file and services.d.
type site struct {
	t       testing.TB
	dir     string
	watcher *Watcher
	served  bool
	*Result
}

// newSite takes pairs of path and text. No poll comes unless the settings ask for it.
func newSite(t testing.TB, settings string, files ...string) *site {
	t.Helper()
	s := &site{t: t, dir: t.TempDir()}
	s.check(os.Mkdir(s.path("services.d"), 0o755))
	s.configure(settings)
	for i := 0; i < len(files); i += 2 {
		s.write(files[i], files[i+1])
	}
	return s
}

func (s *site) path(name string) string { return filepath.Join(s.dir, name) }

func (s *site) options() Options { return Options{ConfigPath: s.path("stillproxy.toml")} }

func (s *site) check(errs ...error) {
	s.t.Helper()
	if err := errors.Join(errs...); err != nil {
		s.t.Fatal(err)
	}
}

func (s *site) configure(settings string) {
	s.t.Helper()
	if !strings.Contains(settings, "sync_period") {
		settings = "sync_period = \"1h\"\n" + settings
	}
	s.replace("stillproxy.toml", "state_dir = \"state\"\n"+settings+"\n")
}

func (s *site) write(name, text string) {
	s.t.Helper()
	s.check(os.MkdirAll(filepath.Dir(s.path(name)), 0o755), os.WriteFile(s.path(name), []byte(text), 0o600))
}

func (s *site) replace(name, text string) {
	s.t.Helper()
	s.write(name+".tmp", text)
	s.rename(name+".tmp", name)
}

func (s *site) rename(from, to string) {
	s.t.Helper()
	s.check(os.Rename(s.path(from), s.path(to)))
}

func (s *site) link(name, target string) {
	s.t.Helper()
	s.check(os.Symlink(target, s.path(name+".tmp")))
	s.rename(name+".tmp", name)
}

func (s *site) remove(name string) {
	s.t.Helper()
	s.check(os.RemoveAll(s.path(name)))
}

func (s *site) load(change func(*Options)) {
	o := s.options()
	if change != nil {
		change(&o)
	}
	s.Result = Load(s.t.Context(), o)
}

func (s *site) watch() { s.watchWith(s.options(), newNotifier) }

func (s *site) watchWith(o Options, open func() (*notifier, error)) {
	s.watcher, s.Result = watch(s.t.Context(), o, open)
	s.t.Cleanup(s.watcher.Close)
}

func (s *site) reload() {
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

func (s *site) state(want string, problems []string) error {
	if got := summary(s.Catalog); got != want {
		return fmt.Errorf("in force: %q, want %q; problems: %v", got, want, s.Problems)
	}
	return match(s.Problems, problems)
}

// is wants the summary of what is in force, and a pattern for each problem.
func (s *site) is(want string, problems ...string) {
	s.t.Helper()
	s.check(s.state(want, problems))
}

// becomes waits for what is would want. No result on the way may be empty.
func (s *site) becomes(want string, problems ...string) {
	s.t.Helper()
	s.await(func() error {
		if want != "" && len(s.Catalog.Services()) == 0 && s.served {
			s.t.Fatalf("a gap on the way to %q", want)
		}
		s.served = len(s.Catalog.Services()) > 0
		return s.state(want, problems)
	})
}

func (s *site) await(check func() error) {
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
