package health

import (
	"errors"
	"syscall"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	// startStep rounds the times at which probes start. Waking up costs about
	// as much as a probe does, so it pays to start several together.
	startStep = 50 * time.Millisecond
	// maxUrgent is how many added endpoints of one change are probed at once,
	// instead of being spread over the interval.
	maxUrgent = 64
	maxProbes = 8192
)

// target is one address under one check.
type target struct {
	plan
	standing
	rosters map[*roster]bool
	// passed means that a probe which judges the answer has been good. Unlike the standing, it is
	// not taken over from an earlier check.
	passed bool

	timer *time.Timer
	begun time.Time // when the latest probe became due
	// ports has a source port for each further probe that may start now.
	ports             chan *sourcePort
	queued            bool   // a probe is due, and waits for a port or a slot
	started, recorded uint64 // serial numbers of probes
	silent            bool   // the latest probe timed out
}

func newTarget(p plan, now time.Time) *target {
	// With a timeout above the interval, one probe at a time would put off the result.
	overlap := min(int((p.timeout-1)/p.interval)+1, p.fall)
	t := &target{plan: p, rosters: map[*roster]bool{}, ports: make(chan *sourcePort, overlap)}
	t.Since = now
	for range overlap {
		t.ports <- new(sourcePort)
	}
	return t
}

// slots bound the probes under way. A probe of a silent endpoint holds its socket for the whole
// timeout, so it first takes one of fewer slots: a half of all, or a quarter once it is known to be down.
type slots struct{ all, silent, silentAndDown *semaphore.Weighted }

func newSlots(n int64) slots {
	return slots{semaphore.NewWeighted(n), semaphore.NewWeighted(n / 2), semaphore.NewWeighted(n / 4)}
}

// probeLimit leaves half of the file descriptors to the rest of the daemon.
func probeLimit() int64 {
	files := syscall.Rlimit{Cur: 1024}
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files) // fails only on a bad argument
	return int64(min(files.Cur/2, maxProbes))
}

// share returns the slots for silent endpoints that a target needs, if any.
func (s slots) share(t *target) *semaphore.Weighted {
	switch {
	case !t.silent:
		return nil
	case t.State != Down:
		return s.silent
	}
	return s.silentAndDown
}

// schedule probes a target at the given time, and then once in each interval. It needs mu.
func (c *Checker) schedule(t *target, due time.Time) {
	var timer *time.Timer
	timer = time.AfterFunc(time.Until(due), func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if !c.wants(t) || t.timer != timer {
			return
		}
		// Turns that were missed, as in a paused machine, are not made up.
		due = due.Add(time.Since(due).Truncate(t.interval) + t.interval)
		t.timer.Reset(time.Until(due))
		c.enqueue(t)
	})
	t.timer = timer
}

// hurry brings a target's next probe forward, once in a second at most. t may be nil. It needs mu.
func (c *Checker) hurry(t *target) {
	// A check that runs each second gains nothing, and its fall must not be used up any faster.
	if t == nil || t.State == Down || t.interval <= time.Second || time.Since(t.begun) < time.Second {
		return
	}
	t.timer.Stop()
	c.enqueue(t)
	c.schedule(t, time.Now().Add(t.interval))
}

func (c *Checker) enqueue(t *target) {
	if !t.queued {
		t.queued, t.begun = true, time.Now()
		c.working.Go(func() { c.probeOnce(t) })
	}
}

// wants reports whether a target is still to be probed. It needs mu.
func (c *Checker) wants(t *target) bool { return c.ctx.Err() == nil && len(t.rosters) > 0 }

func (c *Checker) probeOnce(t *target) {
	port := <-t.ports
	defer func() { t.ports <- port }()
	c.mu.Lock()
	share := c.slots.share(t)
	c.mu.Unlock()

	var hasSlot bool
	if share == nil {
		hasSlot = c.slots.all.Acquire(c.ctx, 1) == nil
	} else if share.Acquire(c.ctx, 1) == nil {
		defer share.Release(1)
		// It skips its turn while endpoints that answer wait for theirs.
		hasSlot = c.slots.all.TryAcquire(1)
	}
	if hasSlot {
		defer c.slots.all.Release(1)
	}
	c.mu.Lock()
	t.queued = false
	t.started++
	serial, wanted := t.started, c.wants(t)
	c.mu.Unlock()
	if hasSlot && wanted {
		c.recordResult(t, serial, c.probe(c.ctx, t.plan, port))
	}
}

func (c *Checker) recordResult(t *target, serial uint64, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.wants(t) {
		return
	}
	if errors.Is(err, errShortage) {
		t.LastError = err.Error()
		return
	}
	c.probes++
	if err != nil {
		c.failures++
	}
	if serial < t.recorded {
		return // a later probe has overtaken it
	}
	t.recorded, t.silent = serial, errors.Is(err, errSilent)
	firstPass := err == nil && !t.passed && (t.kind.IsHTTP() || t.want != "")
	t.passed = t.passed || firstPass
	if t.record(err, t.pace, time.Now()) || firstPass {
		c.changed(t)
	}
}
