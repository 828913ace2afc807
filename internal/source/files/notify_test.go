package files

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/fsnotify/fsnotify"
)

// notified returns a notifier, and a function that makes it follow directories as a scan does.
func (s *host) notified() (n *notifier, scan func(dirs ...string)) {
	n, err := newNotifier(fsnotify.NewBufferedWatcher)
	s.check(err)
	s.t.Cleanup((&Scanner{notifier: n}).Close)
	return n, func(dirs ...string) {
		n.begin()
		defer n.end()
		for _, dir := range dirs {
			n.followContents(s.path(dir))
		}
	}
}

// hears makes a new file, and waits for its event.
func (s *host) hears(n *notifier, name string) {
	s.t.Helper()
	s.write(name, "")
	scanner := NewScanner(nil)
	scanner.notifier = n
	for limit := time.After(patience); ; {
		select {
		case event := <-n.watcher.Events:
			if event.Name == resolved(s.path(name)) && (scanner.Event(event) || len(scanner.dirty) > 0) {
				return
			}
		case <-limit:
			s.t.Fatalf("no event came for %s", name)
		}
	}
}

func TestDirectoryMovedAsideAndDeletedHangsNoScan(t *testing.T) {
	s := newHost(t, "other/a.toml", "")
	n, scan := s.notified()
	scan("services.d", "other")
	// With its queue full, fsnotify comes to the move only after the deletion.
	for i := range cap(n.watcher.Events) + 1 {
		s.write(fmt.Sprintf("other/%d.toml", i), "")
	}
	s.rename("services.d", "old")
	s.remove("old")
	s.hears(n, "other/first.toml")

	s.check(os.Mkdir(s.path("services.d"), 0o755))
	scan("services.d", "other")
	s.hears(n, web)
}

func TestDirectoriesThatSwapPlacesAreBothWatched(t *testing.T) {
	s := newHost(t, "blue/d/a.toml", "", "green/d/a.toml", "")
	n, scan := s.notified()
	scan("blue/d", "green/d")
	s.swap("blue", "green")
	scan("blue/d", "green/d")
	s.hears(n, "blue/d/b.toml")
	s.hears(n, "green/d/b.toml")
}

func TestDirectoriesThatSwapPlacesDuringAScanCanBeDropped(t *testing.T) {
	s := newHost(t, "blue/d/a.toml", "", "green/d/a.toml", "")
	n, scan := s.notified()
	scan("blue/d", "green/d")
	n.begin()
	s.swap("blue", "green")
	n.followContents(s.path("blue/d"))
	n.followContents(s.path("green/d"))
	n.end()
	scan("green/d")
	s.hears(n, "green/d/b.toml")
}

func (s *host) swap(a, b string) {
	s.t.Helper()
	s.rename(a, "aside")
	s.rename(b, a)
	s.rename("aside", b)
}
