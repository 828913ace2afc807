package source

import (
	"errors"
	"sync"
	"testing"
	"time"
)

func TestAReadThatHangsIsToldAndFailsAReload(t *testing.T) {
	for name, padding := range map[string]int{"in step": 0, "in the background": quickSize} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newHost(t, "", web, toml("x@1>1"))
			hanging, released := make(chan struct{}), make(chan struct{})
			hang, release := sync.OnceFunc(func() { close(hanging) }), sync.OnceFunc(func() { close(released) })
			defer release()
			o := s.options()
			o.Progress = func(string, int64, int64) { hang(); <-released }
			s.watchWith(o, withEvents)

			s.replace("services.d/export.json", padded(`{"kind": "List", "apiVersion": "v1", "items": []}`, padding))
			select {
			case <-hanging:
			case <-time.After(patience):
				t.Fatal("the export is not read")
			}
			s.check(match(s.watcher.Stalled(), nil))
			s.watcher.ahead.Store(int64(time.Minute))
			s.poll(func() error { return match(s.watcher.Stalled(), []string{"export.json*has hung"}) })
			if _, err := s.watcher.Reload(t.Context(), false); !errors.Is(err, ErrStalled) {
				t.Errorf("reload: got %v, want %v", err, ErrStalled)
			}

			s.replace(web, toml("x@1>2"))
			release()
			s.becomes("x@1>2")
			s.poll(func() error { return match(s.watcher.Stalled(), nil) })
			s.watcher.ahead.Store(0)
			s.reload()
		})
	}
}

// poll is await for what no Result announces.
func (s *host) poll(check func() error) {
	s.t.Helper()
	err := check()
	for limit := time.Now().Add(patience); err != nil && time.Now().Before(limit); err = check() {
		time.Sleep(5 * time.Millisecond)
	}
	s.check(err)
}
