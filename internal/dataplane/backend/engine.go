package backend

import (
	"context"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/plan"
)

// Driver is one way to talk to the kernel, for one address family. Count, Refused
// and FullAffinity may be called from any goroutine.
type Driver interface {
	// Present reports whether an earlier run left rules.
	Present(context.Context) (bool, error)
	// Open comes first in each sync, with the plan that is to be written. So a new
	// port is open in the host's firewall before it is served.
	Open(context.Context, *plan.Plan) error
	// Compile follows a delta, and returns the objects that it may concern. For the
	// first, which starts at no plan, it need return none.
	Compile(plan.Delta) Update
	// Commit writes an update, which may be empty. It returns the last counts of
	// the counters that this has reset.
	Commit(context.Context, Update) (_ Written, reset Counts, _ error)
	// Changed says what others may have changed since its last call. Unless it is
	// thorough, that costs almost nothing.
	Changed(thorough bool) Scope
	// Read returns the part of reading the rules back that runs beside the writes.
	Read(Scope) func(context.Context) error
	// Compare follows a Read that worked. It returns all objects that were read, and
	// all of the last plan. The next call is Commit.
	Compare() (Update, error)
	// Count reads the kernel's counters of some services.
	Count(context.Context, []*plan.Service) (Counts, error)
	// Unwatched says why the kernel did not take the rules that log samples of connections. All else works without them.
	Unwatched() error
	Refused() (uint64, error)
	FullAffinity(*plan.Plan) []conditions.Condition
	Close()
}

// Engine is the Backend for any Driver. It does not read before it writes, so a
// change costs one small write.
type Engine struct {
	Driver
	// WaitsForReads makes reading back a part of Sync, for a driver that cannot read beside its writes.
	WaitsForReads bool
	// Patience is how long a call may take before it counts as hung. It is zero for
	// a driver that calls KeepAlive for each of its waits.
	Patience time.Duration

	hooks  Hooks
	totals *totals
	plan   *plan.Plan // the last that was compiled
	owed   Update     // what the kernel lacks of that plan
	known  bool       // a sync has worked

	doubt     Scope // what others may have changed since the last check began
	check     *check
	checkDue  bool
	restUntil time.Time
	unread    error // why the last check failed
}

// NewEngine returns an engine that knows nothing of the kernel yet.
func NewEngine(driver Driver, hooks Hooks) *Engine {
	return &Engine{Driver: driver, hooks: hooks, totals: newTotals(), owed: emptyUpdate(), doubt: Anything}
}

// Present implements Backend.
func (e *Engine) Present(ctx context.Context) (bool, error) {
	ctx, stop := e.watched(ctx)
	defer stop()
	return e.Driver.Present(ctx)
}

// Sync implements Backend.
func (e *Engine) Sync(ctx context.Context, change plan.Delta, verify bool) (Written, error) {
	ctx, stop := e.watched(ctx)
	defer stop()
	if err := e.Open(ctx, change.To); err != nil {
		return Written{}, err
	}
	waits := e.WaitsForReads || !e.known
	if waits {
		// The driver compiles meanwhile.
		e.checkIfInDoubt(ctx, nil)
	}
	if change.From != e.plan {
		change = change.To.Since(e.plan)
	}
	e.plan = change.To
	next := e.Compile(change)
	next.Trim()
	e.owed.then(next)

	w, err := e.write(ctx, change, waits)
	// A write that fails may have counted on something that another program has removed.
	suspicious := err != nil && !w.Read && e.unread == nil
	if waits && suspicious {
		e.checkIfInDoubt(ctx, nil)
		return e.write(ctx, change, waits)
	}
	e.checkDue = !waits && (e.checkDue || verify || suspicious)
	if e.checkDue && e.check == nil {
		e.checkDue = false
		e.checkIfInDoubt(ctx, e.hooks.Checked)
	}
	return w, err
}

// write commits what is owed, and the repairs of a check that has ended.
func (e *Engine) write(ctx context.Context, change plan.Delta, waits bool) (w Written, err error) {
	if c := e.endedCheck(waits); c != nil {
		w = e.oweRepairs(c)
		if waits && e.unread != nil {
			return w, e.unread
		}
	}
	if e.check != nil {
		for k := range e.owed.Keys() {
			e.check.written[k] = true
		}
	}
	err = e.totals.during(change, func() (Counts, error) {
		written, reset, err := e.Commit(ctx, e.owed)
		w.Add(written)
		return reset, err
	})
	if !e.known {
		// What an earlier run left is not another program's doing.
		w.Repaired = 0
	}
	if err != nil {
		w.Unrepaired = w.Repaired > 0
		e.doubt, w.Repaired = Anything, 0
		return w, err
	}
	e.owed, e.known = emptyUpdate(), true
	return w, nil
}

var unreadable = conditions.Define("rules-unreadable", conditions.Stale)

// Conditions implements Backend.
func (e *Engine) Conditions() []conditions.Condition {
	if e.unread == nil || !e.known {
		return nil
	}
	const format = "cannot read the rules back, so changes by other programs are not repaired: %v"
	return []conditions.Condition{unreadable.New(format, e.unread)}
}

// Close implements Backend.
func (e *Engine) Close() {
	if e.check != nil {
		e.check.cancel()
		<-e.check.done
	}
	e.Driver.Close()
}
