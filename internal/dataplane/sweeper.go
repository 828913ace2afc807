package dataplane

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"stillproxy/render"
	"stillproxy/route"
	"stillproxy/services"
)

// sweeper deletes one family's conntrack entries that lead to the wrong place.
// That can take seconds, so it runs beside the writes, and many changes share
// one pass.
type sweeper struct {
	family services.Family
	report func(moved int)
	// coming is the newest plan, set before it is written. A pass that began
	// earlier must not undo what it decides.
	coming atomic.Pointer[render.Plan]

	mu      sync.Mutex
	plan    *render.Plan   // in the kernel
	earlier []*render.Plan // whose connections may be left; nil stands for an unknown one
	queued  chan struct{}  // closed after the next pass; nil if none is due
	running chan struct{}  // closed after this pass; nil if none runs
	err     error
}

// written notes that the kernel holds plan. With repaired, connections may have
// begun while the rules were broken.
func (s *sweeper) written(plan *render.Plan, repaired bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	previous := s.plan
	if s.plan = plan; !repaired && s.err == nil && (plan == previous || !plan.MovesFlows(previous)) {
		return
	}
	s.earlier = append(s.earlier, previous)
	if s.queued == nil {
		s.queued = make(chan struct{})
	}
	if s.running == nil {
		s.start()
	}
}

// start needs the lock.
func (s *sweeper) start() {
	plan, earlier, done := s.plan, s.earlier, s.queued
	s.earlier, s.queued, s.running = nil, nil, done
	go func() {
		began := time.Now()
		moved, err := route.DeleteFlows(s.family, func(flow services.Flow) bool {
			return slices.ContainsFunc(earlier, func(previous *render.Plan) bool {
				return plan.Stale(previous, flow) && s.coming.Load().Stale(previous, flow)
			})
		})
		s.mu.Lock()
		if s.err = err; err != nil {
			s.earlier = append(s.earlier, earlier[0])
		}
		s.mu.Unlock()
		if s.report != nil && moved > 0 {
			s.report(moved)
		}
		close(done)
		// Endless changes must not cost a whole core.
		time.Sleep(min(time.Since(began), time.Second))
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.running = nil; s.queued != nil {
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
