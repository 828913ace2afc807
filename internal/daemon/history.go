package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"stillproxy/internal/announce"
	"stillproxy/internal/control"
	"stillproxy/internal/history"
	"stillproxy/internal/source"
	"stillproxy/services"
)

// historyPatience bounds a wait for the history, as its disk may hang.
const historyPatience = 2 * time.Second

// historian writes the history beside the loop, from the snapshots that follow
// each sync. Where it falls behind, several changes become one.
type historian struct {
	snapshots chan *snapshot
	moves     chan announce.Move
	flushes   chan chan struct{}

	// The rest belongs to its goroutine.
	recorder *history.Recorder
	last     uint64 // the number of the last snapshot
	down     map[endpointOf]string
	names    map[string][]netip.Addr
	failed   bool
}

func newHistorian() historian {
	return historian{snapshots: make(chan *snapshot, 16), moves: make(chan announce.Move, 1024), flushes: make(chan chan struct{})}
}

func (d *daemon) startHistory(remembered *source.Result) (stop func()) {
	h, quit := &d.historian, make(chan struct{})
	h.recorder = history.NewRecorder(d.started.StateDir, remembered)
	go func() {
		for {
			select {
			case s := <-h.snapshots:
				d.record(s)
			case m := <-h.moves:
				d.recordMove(m)
			case done := <-h.flushes:
				for range len(h.snapshots) {
					d.record(<-h.snapshots)
				}
				for range len(h.moves) {
					d.recordMove(<-h.moves)
				}
				d.record(d.shown.Load())
				close(done)
			case <-quit:
				return
			}
		}
	}()
	return func() {
		d.flushHistory()
		close(quit)
	}
}

// flushHistory waits until all that the kernel has been given is in the history.
func (d *daemon) flushHistory() (whole bool) {
	done, limit := make(chan struct{}), time.After(historyPatience)
	for flushes := d.historian.flushes; ; flushes = nil {
		select {
		case flushes <- done:
		case <-done:
			return true
		case <-limit:
			return false
		}
	}
}

func (d *daemon) record(s *snapshot) {
	h := &d.historian
	if s.number <= h.last || s.report.State == control.Starting {
		return
	}
	h.last = s.number
	err := h.recorder.Follow(s.result, s.taken)

	down := d.down(s)
	var changes []services.Difference
	note := func(e endpointOf, was, now string) {
		changes = append(changes, services.Difference{Service: e.service.String(), Key: "endpoint " + e.endpoint, Old: was, New: now})
	}
	for _, e := range sortedEndpoints(down) {
		if _, was := h.down[e]; !was && h.down != nil {
			note(e, "up", "down ("+down[e]+")")
		}
	}
	for _, e := range sortedEndpoints(h.down) {
		if _, still := down[e]; !still && s.passes(e) {
			note(e, "down", "up")
		}
	}
	if h.down = down; len(changes) > 0 {
		err = errors.Join(err, h.recorder.Add(history.Health, s.taken, "", changes...))
	}
	names := s.answers.Addresses()
	if changes := history.CompareAnswers(h.names, names); len(changes) > 0 {
		err = errors.Join(err, h.recorder.Add(history.Resolved, s.taken, "", changes...))
	}
	h.names = names
	d.recorded(err)
}

// passes reports whether the endpoint is still probed, and does not fail.
func (s *snapshot) passes(endpoint endpointOf) bool {
	service := s.catalog.Find(endpoint.service)
	return service != nil && slices.ContainsFunc(service.Endpoints, func(e services.Endpoint) bool {
		at, probed := service.ProbeAddress(&e)
		return probed && e.State != services.Down && !s.failing[service.Name][at] && e.String() == endpoint.endpoint
	})
}

func (d *daemon) recordMove(m announce.Move) {
	change := services.Difference{Key: "floating address " + m.Address.String(), Old: cmp.Or(m.From, "nobody"), New: cmp.Or(m.To, "nobody")}
	d.recorded(d.historian.recorder.Add(history.Moved, m.Time, m.Reason, change))
}

// recorded tells of a failure once, as a full disk fails every write.
func (d *daemon) recorded(err error) {
	if err != nil && !d.historian.failed {
		d.historian.failed = true
		d.log.Warn("a change is missing from the history: make state_dir writable, or free some space", "error", err)
	}
}

// rollback undoes a change or ends all rollbacks, and returns when the kernel has followed.
func (d *daemon) rollback(ctx context.Context, request control.Request) (*control.Undone, error) {
	d.reloading.Lock()
	defer d.reloading.Unlock()
	before, undone := d.watcher.Latest(), &control.Undone{}
	var after *source.Result
	var err error
	if request.End {
		undone.Files = slices.Sorted(maps.Keys(before.RolledBack))
		after, err = d.watcher.EndRollback(ctx)
	} else {
		// The last change may not have been read in full yet, nor have reached the kernel and the history.
		if before.Settings.Watch {
			if before, err = d.watcher.Reload(ctx, false); err != nil {
				return nil, err
			}
		}
		for first := d.shown.Load(); ctx.Err() == nil; time.Sleep(5 * time.Millisecond) {
			if s := d.shown.Load(); s.result == before || s.number > first.number+1 {
				break
			}
		}
		if !d.flushHistory() && request.Change == 0 {
			return nil, errors.New("the history is still being written, so its last change is not known: try again, or name a change")
		}
		entry, versions, unknown := history.Earlier(d.started.StateDir, request.Change)
		if unknown != nil {
			return nil, unknown
		}
		for _, v := range versions {
			undone.Files = append(undone.Files, v.Path)
		}
		undone.Change = entry.ID
		d.log.Warn(fmt.Sprintf("rolling back change %d", entry.ID))
		for i := range versions {
			versions[i].Change = entry.ID
		}
		after, err = d.watcher.Rollback(ctx, versions, nil)
	}
	if err != nil {
		return nil, err
	}
	changes := history.CompareSettings(before.Settings, after.Settings)
	for _, c := range after.Catalog.ChangesSince(before.Catalog) {
		changes = append(changes, c.Differences()...)
	}
	for _, c := range changes {
		undone.Changes = append(undone.Changes, c.Line())
	}
	return undone, d.awaitKernel(ctx)
}
