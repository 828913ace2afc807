package daemon

import (
	"context"
	"slices"
	"time"

	"stillproxy/internal/conditions"
)

// polled is the part of the daemon's state that changes with no event.
type polled struct {
	problems, warnings []conditions.Condition
	// overdue means that the kernel has been behind for too long to call this node healthy.
	overdue bool
}

func (p polled) equal(other polled) bool {
	return slices.Equal(p.problems, other.problems) && slices.Equal(p.warnings, other.warnings) && p.overdue == other.overdue
}

func (d *daemon) poll() polled {
	p := polled{problems: d.watcher.Stalled()}
	for _, message := range d.syncer.MoveWarnings() {
		p.warnings = append(p.warnings, conditions.Condition{Message: message})
	}
	if err := d.names.SaveError(); err != nil {
		p.warnings = append(p.warnings, conditions.Condition{Message: "the addresses of host names will not outlive a restart: check that state_dir is writable and not full"})
	}
	if full := d.fullLists.Load(); full != nil {
		p.warnings = append(p.warnings, *full...)
	}
	// kube-proxy allows two sync periods. The bounds keep an odd period from
	// draining a node over one retry, or hiding an outage for hours.
	patience := min(max(2*d.result.Settings.SyncPeriod, 5*time.Second), time.Minute)
	p.overdue = !d.sync.behind.IsZero() && time.Since(d.sync.behind) > patience
	return p
}

// watchAffinity looks for full lists beside the loop, as there may be thousands to read.
func (d *daemon) watchAffinity(ctx context.Context) {
	// A look may be slow only because it waited for a write, and the kernel forgets a full set after a minute.
	const period, longest = 3 * time.Second, 30 * time.Second
	for pause := period; ; {
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return
		}
		began := time.Now()
		d.fullLists.Store(new(d.shown.Load().rules.FullAffinity()))
		pause = min(max(period, 200*time.Since(began)), longest)
	}
}
