package daemon

import (
	"bytes"
	"log/slog"
	"time"

	"stillproxy/internal/health"
	"stillproxy/internal/source/store"
)

const saveRetry = 2 * time.Second

// healthKeeper stores health results beside the loop, so that a restart does
// not bring back an endpoint known to be dead.
type healthKeeper struct {
	log     *slog.Logger
	dir     string
	changed nudge
	saved   []byte
	failed  bool
}

func newHealthKeeper(log *slog.Logger, dir string) *healthKeeper {
	return &healthKeeper{log: log, dir: dir, changed: newNudge()}
}

// keep restores the stored results, then stores each change until stop is called.
func (k *healthKeeper) keep(checker *health.Checker) (stop func()) {
	k.saved = checker.Export()
	stored, err := store.LoadHealth(k.dir)
	if err == nil && stored != nil {
		k.saved, err = stored, checker.Restore(stored)
	}
	if err != nil {
		k.log.Warn("the stored health results are ignored", "error", err)
	}
	quit, done := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		var retry <-chan time.Time
		for {
			select {
			case <-k.changed:
			case <-retry:
			case <-quit:
				return
			}
			if k.save(checker.Export()); k.failed {
				retry = time.After(saveRetry)
			}
			// Flapping endpoints must not wear the disk.
			select {
			case <-time.After(250 * time.Millisecond):
			case <-quit:
				return
			}
		}
	}()
	return func() {
		close(quit)
		<-done
		k.save(checker.Export())
	}
}

func (k *healthKeeper) save(results []byte) {
	if bytes.Equal(results, k.saved) {
		k.failed = false
		return
	}
	err := store.SaveHealth(k.dir, results)
	if err == nil {
		k.saved = results
	} else if !k.failed {
		k.log.Warn("health results will not outlive a restart", "error", err)
	}
	k.failed = err != nil
}
