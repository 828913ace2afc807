package store

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/source/merge"
)

const (
	// savePause spares the disk during a stream of changes.
	savePause = 100 * time.Millisecond
	// saveRetry is the pause after a failure.
	saveRetry = 2 * time.Second
)

// Saver writes the newest outcome to the state directory, so that no change
// waits for the disk.
type Saver struct {
	// Changed tells that Messages may have changed.
	Changed chan struct{}

	dir     *Dir
	wake    chan struct{}
	unsaved atomic.Pointer[merge.Outcome]
	writing sync.Mutex
	failure atomic.Pointer[conditions.Condition]
	damage  atomic.Pointer[[]conditions.Condition]
}

// StartSaver saves until ctx ends. damage is what was found at start.
func (d *Dir) StartSaver(ctx context.Context, damage []conditions.Condition) *Saver {
	s := &Saver{dir: d, Changed: make(chan struct{}, 1), wake: make(chan struct{}, 1)}
	s.damage.Store(&damage)
	go func() {
		for wake, pause := s.wake, (<-chan time.Time)(nil); ; {
			select {
			case <-wake:
			case <-pause:
			case <-ctx.Done():
				return
			}
			if wake, pause = nil, time.After(savePause); s.unsaved.Load() == nil {
				wake, pause = s.wake, nil
			} else if s.save(); s.Failing() {
				pause = time.After(saveRetry)
			}
		}
	}()
	return s
}

// Put hands over the newest outcome.
func (s *Saver) Put(o *merge.Outcome) {
	s.unsaved.Store(o)
	signal(s.wake)
}

func (s *Saver) save() {
	s.writing.Lock()
	defer s.writing.Unlock()
	o := s.unsaved.Load()
	if o == nil {
		return
	}
	repaired, err := s.dir.Remember(o)
	if repaired && *s.damage.Load() == nil {
		s.damage.Store(new(s.dir.damaged("content did not match its checksum")))
	}
	var failure *conditions.Condition
	if problem, failed := errors.AsType[conditions.Condition](err); failed {
		failure = &problem
	} else {
		s.unsaved.CompareAndSwap(o, nil)
	}
	if before := s.failure.Swap(failure); repaired || before != nil || failure != nil {
		signal(s.Changed)
	}
}

// Flush waits until the newest outcome has been written, or tried, unless the disk is slow.
func (s *Saver) Flush(ctx context.Context) {
	done := make(chan struct{})
	go func() { s.save(); close(done) }()
	select {
	case <-done:
	case <-ctx.Done():
	case <-time.After(5 * time.Second):
	}
}

// Failing reports whether the last save failed.
func (s *Saver) Failing() bool { return s.failure.Load() != nil }

// Messages returns why saving fails, and what was found damaged since Acknowledge.
func (s *Saver) Messages() (problems, warnings []conditions.Condition) {
	if failure := s.failure.Load(); failure != nil {
		problems = append(problems, *failure)
	}
	return problems, *s.damage.Load()
}

// Acknowledge forgets damage that has been repaired.
func (s *Saver) Acknowledge() {
	if !s.Failing() {
		s.damage.Store(new([]conditions.Condition))
	}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
