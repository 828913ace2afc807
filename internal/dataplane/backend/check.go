package backend

import (
	"context"
	"time"
)

// check is one read of the kernel's rules.
type check struct {
	scope  Scope
	cancel context.CancelFunc
	// written holds what we have written since it began. What it read of those is out of date.
	written map[Key]bool

	done chan struct{} // closed when the rest is set
	err  error
	took time.Duration
}

// Checking implements Backend.
func (e *Engine) Checking() bool { return e.check != nil }

// Drifted implements Backend.
func (e *Engine) Drifted() bool {
	if !e.known {
		return false
	}
	e.doubt = max(e.doubt, e.Changed(false))
	return e.doubt != Unchanged && e.check == nil && !time.Now().Before(e.restUntil)
}

// checkIfInDoubt starts a check unless it is certain that nothing has changed.
// wake, which may be nil, is called when that has ended.
func (e *Engine) checkIfInDoubt(ctx context.Context, wake func()) {
	scope := max(e.doubt, e.Changed(e.doubt == Unchanged))
	if scope == Unchanged {
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	c := &check{scope: scope, cancel: cancel, written: map[Key]bool{}, done: make(chan struct{})}
	e.check, e.doubt = c, Unchanged
	read := e.Read(scope)
	go func() {
		defer cancel()
		began := time.Now()
		c.err = read(ctx)
		c.took = time.Since(began)
		close(c.done)
		if wake != nil {
			wake()
		}
	}()
}

// endedCheck returns the check once it has ended, and then only once.
func (e *Engine) endedCheck(wait bool) *check {
	c := e.check
	if c == nil {
		return nil
	}
	if wait {
		<-c.done
	}
	select {
	case <-c.done:
		// A host whose other rules change all the time must not cost a whole core.
		e.check, e.restUntil = nil, time.Now().Add(min(2*c.took, 2*time.Second))
		return c
	default:
		return nil
	}
}

// oweRepairs replaces what is owed with the way from what a check read to the plan.
func (e *Engine) oweRepairs(c *check) (w Written) {
	var found Update
	if c.err == nil {
		found, c.err = e.Compare()
	}
	e.unread = c.err
	if c.err != nil {
		e.doubt = max(e.doubt, c.scope)
		return w
	}
	w.Read = true
	if c.scope == Jumps {
		return w
	}
	for k := range c.written {
		if before, known := e.owed.Before[k]; known {
			found.Before[k] = before
		} else if e.owed.After.Has(k) {
			delete(found.Before, k)
		} else {
			found.drop(k)
		}
	}
	found.Trim()
	for k := range found.Keys() {
		if !e.owed.has(k) {
			w.Repaired++
		}
	}
	e.owed = found
	return w
}
