package daemon

import (
	"errors"
	"io/fs"
	"path/filepath"

	"stillproxy/internal/health"
	"stillproxy/internal/source/store"
)

// healthFile keeps a restart from bringing back an endpoint that is known to be dead.
const healthFile = "health.json"

func (d *daemon) startChecker() {
	d.checker = health.New(func() {
		d.metrics.Queued.SetToCurrentTime()
		d.resync.Send()
		d.saveHealth()
	})
	saved, err := store.ReadFile(filepath.Join(d.started.StateDir, healthFile))
	if err == nil {
		err = d.checker.Restore(saved)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		d.log.Warn("the stored health results are ignored", "error", err)
	}
}

func (d *daemon) saveHealth() { d.writer.PutFile(d.started.StateDir, healthFile, d.checker.Export) }
