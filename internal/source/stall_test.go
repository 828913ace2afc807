package source

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"stillproxy/services"
)

// age makes all work look as if it had last shown life that much earlier.
func (u *underWay) age(by time.Duration) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for w, last := range u.work {
		u.work[w] = last.Add(-by)
	}
}

func TestAReadThatHangsIsToldAndFailsAReload(t *testing.T) {
	for name, padding := range map[string]int{"in step": 0, "in the background": quickSize} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t, "", web, toml("x@1>1"))
			hanging, released := make(chan struct{}), make(chan struct{})
			hang, release := sync.OnceFunc(func() { close(hanging) }), sync.OnceFunc(func() { close(released) })
			defer release()
			o := s.options()
			o.Progress = func(string, int64, int64) { hang(); <-released }
			s.watchWith(o, newNotifier)

			s.replace("services.d/export.json", `{"kind": "List", "apiVersion": "v1", "items": []}`+strings.Repeat(" ", padding))
			select {
			case <-hanging:
			case <-time.After(patience):
				t.Fatal("the export is not read")
			}
			s.check(match(s.watcher.Stalled(), nil))
			s.watcher.scanner.underWay.age(stallTime)
			s.poll(func() error { return match(s.watcher.Stalled(), []string{"export.json*has hung"}) })
			if _, err := s.watcher.Reload(t.Context(), false); !errors.Is(err, ErrStalled) {
				t.Errorf("reload: got %v, want %v", err, ErrStalled)
			}

			s.replace(web, toml("x@1>2"))
			release()
			s.becomes("x@1>2")
			s.poll(func() error { return match(s.watcher.Stalled(), nil) })
			s.reload()
		})
	}
}

// poll is await for what no Result announces.
func (s *site) poll(check func() error) {
	s.t.Helper()
	err := check()
	for limit := time.Now().Add(patience); err != nil && time.Now().Before(limit); err = check() {
		time.Sleep(5 * time.Millisecond)
	}
	s.check(err)
}

func TestOnlyWorkWithNoSignOfLifeIsStalled(t *testing.T) {
	u := newUnderWay()
	expect := func(want string) {
		t.Helper()
		if got := fmt.Sprint(u.stalled()); !strings.HasPrefix(got, want) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	none := fmt.Sprint([]services.Problem{})
	long := u.begin("large.db")
	u.age(stallTime)
	expect("[large.db: reading it has hung")
	long.alive()
	expect(none)

	turn := u.begin("")
	u.age(stallTime)
	long.end()
	expect("[looking at the sources has hung")
	turn.end()
	expect(none)
}
