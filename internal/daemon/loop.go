package daemon

import (
	"cmp"
	"context"
	"runtime/debug"
	"slices"
	"time"

	"stillproxy/internal/daemon/systemd"
	"stillproxy/internal/dataplane"
	"stillproxy/route"
)

const (
	// pulse is how often the cheap checks run.
	pulse      = time.Second
	firstRetry = 250 * time.Millisecond
	lastRetry  = 4 * time.Second
	// Link events come in bursts, when a pod starts or the network restarts.
	hostPause = 50 * time.Millisecond
)

// schedule says when the loop has work that nothing will announce.
type schedule struct {
	check    time.Time // the periodic comparison with the kernel
	retry    time.Time // after a failure
	survey   time.Time // after a link event; zero when there was none
	backoff  time.Duration
	hostCost time.Duration
	flannel  route.Flannel
}

func (d *daemon) loop(ctx context.Context) {
	alive := feedWatchdog()
	period := pulse
	if watchdog := systemd.WatchdogInterval(); watchdog > 0 {
		period = min(period, watchdog/3)
	}
	timer := time.NewTimer(period)
	defer timer.Stop()
	nextPulse := time.Now().Add(period)

	// A reload is over when the rules have been read back too.
	var reloads []chan<- struct{}

	d.countRejected(nil)
	go d.history.Record(false)
	d.reconcile(ctx, dataplane.Check)
	debug.SetGCPercent(cmp.Or(d.gcPercent, 100))
	for ctx.Err() == nil {
		alive()
		if !d.syncer.Checking() {
			for _, done := range reloads {
				close(done)
			}
			reloads = nil
		}
		timer.Reset(time.Until(earliest(nextPulse, d.schedule.check, d.schedule.retry, d.schedule.survey)))
		select {
		case <-ctx.Done():
		case <-d.watcher.Updates():
			if d.adopt() {
				d.reconcile(ctx, dataplane.Trust)
			}
		case <-d.resync:
			d.reconcile(ctx, dataplane.Trust)
		case <-d.hostChanged:
			if d.schedule.survey.IsZero() {
				d.schedule.survey = time.Now().Add(min(max(hostPause, 10*d.schedule.hostCost), pulse))
			}
		case <-d.announcerChanged:
			d.followAnnouncer(ctx)
		case <-d.conditionsChanged:
			d.publish()
		case done := <-d.reloads:
			d.adopt()
			d.syncer.HostChanged()
			d.reconcile(ctx, dataplane.Check)
			reloads = append(reloads, done)
		case now := <-timer.C:
			pulsed := !now.Before(nextPulse)
			if pulsed {
				nextPulse = now.Add(period)
			}
			d.wake(ctx, now, pulsed)
		}
	}
}

func earliest(times ...time.Time) time.Time {
	return slices.MinFunc(slices.DeleteFunc(times, time.Time.IsZero), time.Time.Compare)
}

// adopt takes what the sources last said, and reports whether that is new.
func (d *daemon) adopt() bool {
	previous, result := d.result, d.watcher.Latest()
	if result == previous {
		return false
	}
	d.result = result
	// Not only after the sync, or a save during it would become part of this change.
	go d.history.Record(false)
	d.metrics.Queued.SetToCurrentTime()
	d.noteSources()
	d.countRejected(previous)
	if result.Settings.SyncPeriod < previous.Settings.SyncPeriod {
		d.scheduleCheck(time.Now())
	}
	return true
}

// scheduleCheck is a little early, so that the repair too falls within the period.
func (d *daemon) scheduleCheck(from time.Time) {
	d.schedule.check = from.Add(d.result.Settings.SyncPeriod * 9 / 10)
}

// wake does what is due.
func (d *daemon) wake(ctx context.Context, now time.Time, pulsed bool) {
	s := &d.schedule
	due := func(t time.Time) bool { return !t.IsZero() && !now.Before(t) }
	hostChanged := due(s.survey) || due(s.check) || pulsed && d.flannelChanged()
	if hostChanged {
		s.survey = time.Time{}
		d.syncer.HostChanged()
	}
	switch {
	case due(s.check), (due(s.retry) || pulsed && s.retry.IsZero()) && d.syncer.Touched():
		d.reconcile(ctx, dataplane.Check)
	case hostChanged, due(s.retry):
		d.reconcile(ctx, dataplane.Trust)
	case pulsed:
		d.noteStalledReads()
		d.heap.tidy(now)
	}
}

// flannelChanged polls, as the file's directory too may come late.
func (d *daemon) flannelChanged() bool {
	now, _ := route.ReadFlannel(d.result.Settings.FlannelEnv)
	changed := !slices.Equal(now.Networks, d.schedule.flannel.Networks)
	d.schedule.flannel = now
	return changed
}

// reschedule plans what follows a sync.
func (d *daemon) reschedule(began time.Time, depth dataplane.Depth, out dataplane.Outcome, err error) {
	s, now := &d.schedule, time.Now()
	if depth != dataplane.Trust {
		// Never back to back, however short the period.
		d.scheduleCheck(began)
		if rest := now.Add(now.Sub(began)); s.check.Before(rest) {
			s.check = rest
		}
	}
	d.heap.worked(now, out.Any())
	if err == nil {
		s.retry, s.backoff = time.Time{}, 0
		return
	}
	s.backoff = min(max(firstRetry, 2*s.backoff), lastRetry)
	s.retry = now.Add(s.backoff)
}
