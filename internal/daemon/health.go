package daemon

import (
	"errors"
	"io/fs"
	"path/filepath"

	"stillproxy/internal/health"
	"stillproxy/internal/netfilter"
	"stillproxy/internal/source/store"
	"stillproxy/internal/traffic"
)

// healthFile keeps a restart from bringing back an endpoint that is known to be dead.
const healthFile = "health.json"

func (d *daemon) startChecker() {
	clients := &health.Clients{LastAnswer: d.traffic.LastAnswer, EachFlow: netfilter.EachFlow}
	d.checker = health.New(clients, func() {
		d.metrics.Queued.SetToCurrentTime()
		d.resync.Send()
		d.saveHealth()
	})
	d.traffic.Subscribe(func(failure traffic.Event) {
		if shown := d.shown.Load(); shown != nil {
			d.checker.Suspect(failure, shown.here)
		}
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
