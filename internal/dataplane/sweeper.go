package dataplane

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// sweeper deletes one family's conntrack entries that lead to the wrong place.
// That can take seconds, so it runs beside the writes, and many changes share
// one pass.
//
// Without it, a UDP or SCTP client, or an unanswered TCP handshake, would stay with
// a removed endpoint, or with another program's translation, for as long as it keeps sending.
type sweeper struct {
	remove func(stale func(services.Flow) bool) (int, error)
	report func(moved int)
	// coming is the newest plan, set before it is written. A pass that began
	// earlier must not undo what it decides.
	coming atomic.Pointer[plan.Plan]

	mu      sync.Mutex
	plan    *plan.Plan    // in the kernel
	changes []suspects    // whose connections may be left
	queued  chan struct{} // closed after the next pass; nil if none is due
	running chan struct{} // closed after this pass; nil if none runs
	err     error
}

// suspects is what plan.Delta.Suspects returns for one change.
type suspects struct {
	test   func(services.Flow) bool
	narrow bool
	from   *plan.Plan // before the change, or else after it
}

// written notes that the kernel has taken a change. With repaired, connections
// may have begun while the rules were broken.
func (s *sweeper) written(change plan.Delta, repaired bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.plan = change.To
	if !repaired && s.err == nil && !change.MovesConnections() {
		return
	}
	test, narrow := change.Suspects()
	s.changes = append(s.changes, suspects{test, narrow && !repaired && s.err == nil, cmp.Or(change.From, change.To)})
	if s.queued == nil {
		s.queued = make(chan struct{})
	}
	if s.running == nil {
		s.start()
	}
}

// start needs the lock.
func (s *sweeper) start() {
	current, changes, done := s.plan.Index(), s.changes, s.queued
	s.changes, s.queued, s.running = nil, nil, done
	everyone := slices.ContainsFunc(changes, func(c suspects) bool { return !c.narrow })
	suspect := func(c services.Flow) bool {
		return slices.ContainsFunc(changes, func(s suspects) bool { return s.test(c) })
	}
	go func() {
		began, coming, before := time.Now(), current, changes[0].from.Index()
		closing := slices.ContainsFunc(current.Catalog.Services(), (*services.Service).ClosesConnections)
		ends := func(x *plan.Index, c services.Flow) bool {
			if plan.Movable(c) {
				return x.Stale(c, suspect)
			}
			return x.Closes(c, before)
		}
		moved, err := s.remove(func(c services.Flow) bool {
			if !closing && !plan.Movable(c) || !everyone && !suspect(c) || !ends(current, c) {
				return false
			}
			if newest := s.coming.Load(); newest != coming.Plan {
				coming = newest.Index()
			}
			return ends(coming, c)
		})
		s.mu.Lock()
		s.err = err
		if err != nil {
			s.changes = append(s.changes, changes[0])
		}
		s.mu.Unlock()
		if s.report != nil {
			s.report(moved)
		}
		close(done)
		// Endless changes must not cost a whole core.
		time.Sleep(min(time.Since(began), time.Second))
		s.mu.Lock()
		defer s.mu.Unlock()
		s.running = nil
		if s.queued != nil {
			s.start()
		}
	}()
}

// state returns what closes when all that was written so far is swept, or nil,
// and how the last pass ended.
func (s *sweeper) state() (done <-chan struct{}, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.queued != nil {
		return s.queued, s.err
	}
	return s.running, s.err
}
