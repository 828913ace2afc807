package daemon

import (
	"cmp"
	"context"
	"runtime"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"stillproxy/internal/conditions"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/inspect/doctor"
	"stillproxy/internal/source"
)

const (
	// lasting is how long a finding must stand before it shows. A rollout passes through broken moments.
	lasting = 2 * time.Second
	// Looks may use one part in busyShare of a core, and save up to fullCredit for a burst.
	busyShare, fullCredit = 50, 2 * time.Second
	// Looks that nothing prompts use one part in idleShare.
	idleShare = 2000
	// leastRulesCost keeps a busy neighbour from having even a small rule set read every second.
	leastRulesCost = 100 * time.Millisecond
)

// examiner runs doctor's certain checks beside the loop. Links and routes are
// cheap to look at. Rules are not, so they are read only after some change.
type examiner struct {
	// prompted means that the host has changed since the last look began.
	prompted atomic.Bool

	credit        time.Duration // of CPU time
	routes, rules look
	firstSeen     map[findingKey]time.Time
}

// look is the last run of one group of checks.
type look struct {
	at, trueUntil time.Time
	cost          time.Duration
	input         dataplane.Input
	found         []conditions.Condition
}

// outdated reports whether the configuration has changed since the look.
func (l *look) outdated(shown *snapshot) bool {
	was, now := &l.input, &shown.input
	return was.Catalog != now.Catalog || was.Settings != now.Settings ||
		!slices.Equal(was.Floating, now.Floating) || !slices.Equal(was.Elsewhere, now.Elsewhere)
}

// findingKey stays the same while the counts in a finding's message change.
type findingKey struct {
	code conditions.Code
	fix  string
}

func (d *daemon) examine(ctx context.Context) {
	runtime.LockOSThread() // for cpuTime
	x := &d.examiner
	others := watchOthers(ctx, func() { x.prompted.Store(true) })
	defer others.close()
	x.credit = fullCredit
	for {
		select {
		case <-time.After(pulse):
		case <-ctx.Done():
			return
		}
		x.credit = min(x.credit+pulse/busyShare, fullCredit)
		shown := d.shown.Load()
		if shown.host == nil {
			continue
		}
		others.poll()
		if routes, rules := x.due(shown); routes || rules {
			x.look(ctx, d.options, shown, rules)
		}
		d.conditions.Set("doctor", x.lasted(shown)...)
	}
}

// due says what to look at now.
func (x *examiner) due(shown *snapshot) (routes, rules bool) {
	period := shown.result.Settings.SyncPeriod
	// Our own changes leave half of the credit for those of others.
	spare := x.credit > fullCredit/2
	rules = x.credit > 0 && x.prompted.Load() ||
		spare && x.rules.outdated(shown) && (len(x.rules.found) > 0 || time.Since(x.rules.at) > period)
	routes = spare && (x.routes.outdated(shown) || len(x.routes.found) > 0) ||
		time.Since(x.routes.at) > max(period, idleShare*x.routes.cost)
	return routes, rules
}

func (x *examiner) look(ctx context.Context, options source.Options, shown *snapshot, withRules bool) {
	before := cpuTime()
	if withRules {
		x.prompted.Store(false)
	}
	in := shown.input
	in.LastFlannel, in.LastOverlays = shown.host.Flannel, shown.host.Overlays
	host, err := dataplane.Survey(in)
	if err != nil {
		x.prompted.Store(true) // The loop reports that.
		return
	}
	now := look{at: time.Now(), trueUntil: time.Now(), input: in}
	ofRoutes, ofRules, unread := doctor.Outages(ctx, host, in, options, withRules)
	now.cost = cpuTime() - before
	if now.cost > leastRulesCost/4 {
		debug.FreeOSMemory()
		releasePages()
	}
	if withRules {
		x.rules, x.rules.found = now, ofRules
		if unread != nil {
			x.rules.input.Catalog = nil // As an outdated look, it is made again.
		}
		x.credit -= max(now.cost, leastRulesCost)
		now.cost = cmp.Or(x.routes.cost, now.cost/2) // The rules' share is a guess until routes are looked at alone.
	} else {
		x.credit -= now.cost
	}
	x.routes, x.routes.found = now, ofRoutes
}

// lasted returns the findings that have stood long enough: a later look found them
// again, or nothing has changed since.
func (x *examiner) lasted(shown *snapshot) (list []conditions.Condition) {
	firstSeen := map[findingKey]time.Time{}
	for _, l := range []*look{&x.routes, &x.rules} {
		if !x.prompted.Load() && !l.outdated(shown) {
			l.trueUntil = time.Now()
		}
		for _, c := range l.found {
			key := findingKey{c.Code, c.Fix}
			first, known := x.firstSeen[key]
			if !known {
				first = l.at
			}
			firstSeen[key] = first
			if l.trueUntil.Sub(first) >= lasting {
				list = append(list, c)
			}
		}
	}
	x.firstSeen = firstSeen
	return list
}

// cpuTime is that of the calling thread and of all programs that the daemon has run.
func cpuTime() (total time.Duration) {
	for _, who := range []int{unix.RUSAGE_THREAD, unix.RUSAGE_CHILDREN} {
		var usage unix.Rusage
		_ = unix.Getrusage(who, &usage)
		total += time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	return total
}
