package daemon

import (
	"bytes"
	"log/slog"
	"time"

	"stillproxy/internal/health"
	"stillproxy/internal/source/store"
)

const saveRetry = 2 * time.Second

// verdictKeeper stores health verdicts beside the loop, so that a restart does
// not bring back an endpoint known to be dead.
type verdictKeeper struct {
	log     *slog.Logger
	dir     string
	changed nudge
	saved   []byte
	failed  bool
}

func newVerdictKeeper(log *slog.Logger, dir string) *verdictKeeper {
	return &verdictKeeper{log: log, dir: dir, changed: newNudge()}
}

// keep restores the stored verdicts, then stores each change until stop is called.
func (k *verdictKeeper) keep(checker *health.Checker) (stop func()) {
	k.saved = checker.Export()
	stored, err := store.LoadHealth(k.dir)
	if err == nil && stored != nil {
		k.saved, err = stored, checker.Restore(stored)
	}
	if err != nil {
		k.log.Warn("the stored health verdicts are ignored", "error", err)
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

func (k *verdictKeeper) save(verdicts []byte) {
	if bytes.Equal(verdicts, k.saved) {
		k.failed = false
		return
	}
	err := store.SaveHealth(k.dir, verdicts)
	if err == nil {
		k.saved = verdicts
	} else if !k.failed {
		k.log.Warn("health verdicts will not outlive a restart", "error", err)
	}
	k.failed = err != nil
}
