package daemon

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"stillproxy/internal/control"
	"stillproxy/internal/history"
	"stillproxy/internal/source"
	"stillproxy/services"
)

// recordHistory notes what has changed since the last snapshot, in the history and in the log.
func (d *daemon) recordHistory(before, now *snapshot) {
	if !d.sync.tried {
		return
	}
	d.history.Record(false) // a change comes before the health results that follow from it

	now.down = d.down(now)
	var health []services.Difference
	note := func(e endpointOf, was, is string) bool {
		health = append(health, services.Difference{Service: e.service.String(), Key: "endpoint " + e.endpoint, Old: was, New: is})
		return len(health) <= logLimit
	}
	for _, e := range sortedEndpoints(now.down, before.down) {
		if note(e, "up", "down ("+now.down[e]+")") {
			d.log.Warn("endpoint is down", "service", e.service.String(), "endpoint", e.endpoint, "error", now.down[e])
		}
	}
	for _, e := range sortedEndpoints(before.down, now.down) {
		if now.passes(e) && note(e, "down", "up") {
			d.log.Info("endpoint is up", "service", e.service.String(), "endpoint", e.endpoint)
		}
	}
	// What was down at the start is no change.
	if before.down == nil {
		return
	}
	d.history.Add(history.Health, "", health...)

	var resolved []services.Difference
	for host, answer := range now.answers {
		was := before.answers[host].Addresses
		if slices.Equal(was, answer.Addresses) {
			continue
		}
		d.log.Info("host name has new addresses", "name", host, "from", fmt.Sprint(was), "to", fmt.Sprint(answer.Addresses))
		if len(was) > 0 {
			resolved = append(resolved, services.Compare(host, was, answer.Addresses, nil)...)
		}
	}
	slices.SortFunc(resolved, func(a, b services.Difference) int { return strings.Compare(a.Key, b.Key) })
	d.history.Add(history.Resolved, "", resolved...)
}

// passes reports whether the endpoint is still checked, and does not fail.
func (s *snapshot) passes(endpoint endpointOf) bool {
	service := s.catalog.Find(endpoint.service)
	return service != nil && slices.ContainsFunc(service.Endpoints, func(e services.Endpoint) bool {
		_, probed := service.ProbeAddress(&e)
		checked := (probed || service.ChecksPassively()) && e.State != services.Down
		return checked && !service.Fails(&e, s.failing[service.Name]) && e.String() == endpoint.endpoint
	})
}

// rollback undoes changes or ends all rollbacks, and returns when the kernel has followed.
func (d *daemon) rollback(ctx context.Context, request control.Request) (*control.Undone, error) {
	undone, latest := &control.Undone{}, d.watcher.Latest()
	if request.End {
		after, err := d.watcher.EndRollback(ctx)
		if err != nil {
			return nil, err
		}
		undone.Files, undone.Changes = slices.Sorted(maps.Keys(latest.RolledBack)), history.Compare(latest, after)
		return undone, d.awaitKernel(ctx)
	}

	// The last change may not have been read in full yet. A read that hangs has changed nothing.
	if latest.Settings.Watch {
		if _, err := d.watcher.Reload(ctx, false); err != nil && !errors.Is(err, source.ErrStalled) {
			return nil, err
		}
	}
	undo, err := d.history.Undo(request.Change, request.Since)
	if err != nil {
		return nil, err
	}
	undone.Change = undo.Change
	for _, v := range undo.Versions {
		undone.Files = append(undone.Files, v.Path)
	}
	_, err = d.watcher.Rollback(ctx, undo.Versions, func(before, after *source.Result) error {
		undone.Changes = history.Compare(before, after)
		// The command may have given up while the disk was slow.
		return errors.Join(ctx.Err(), undo.Check(before, after))
	})
	if err != nil {
		return nil, err
	}
	d.log.Warn(fmt.Sprintf("rolling back change %d", undo.Change))
	return undone, d.awaitKernel(ctx)
}
