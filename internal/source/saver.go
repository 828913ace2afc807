package source

import (
	"context"
	"sync/atomic"
	"time"

	"stillproxy/internal/source/store"
	"stillproxy/services"
)

const (
	// savePause spares the disk during a stream of changes.
	savePause = 100 * time.Millisecond
	// saveRetry is the pause after a failure.
	saveRetry = 2 * time.Second
)

// saver writes the newest record to the state directory, so that no change
// waits for the disk.
type saver struct {
	dir     *store.Dir
	records chan record
	flushes chan chan struct{}
	stop    chan struct{}
	stopped chan struct{}

	changed chan struct{} // tells that failure or mended may have changed
	failure atomic.Pointer[services.Problem]
	mended  atomic.Bool
}

func startSaver(dir *store.Dir) *saver {
	s := &saver{
		dir: dir, records: make(chan record, 1), flushes: make(chan chan struct{}),
		stop: make(chan struct{}), stopped: make(chan struct{}), changed: make(chan struct{}, 1),
	}
	go s.run()
	return s
}

func (s *saver) run() {
	defer close(s.stopped)
	var unsaved *record
	var pause <-chan time.Time
	save := func() {
		select {
		case r := <-s.records:
			unsaved = &r
		default:
		}
		if unsaved == nil {
			return
		}
		if pause = time.After(saveRetry); s.save(*unsaved) {
			unsaved, pause = nil, time.After(savePause)
		}
	}
	for {
		select {
		case r := <-s.records:
			if unsaved = &r; pause == nil {
				save()
			}
		case <-pause:
			pause = nil
			save()
		case done := <-s.flushes:
			save()
			close(done)
		case <-s.stop:
			save()
			return
		}
	}
}

func (s *saver) save(r record) bool {
	mended, err := r.save(s.dir)
	if mended {
		s.mended.Store(true)
	}
	var failure *services.Problem
	if err != nil {
		failure = new(unsaved(s.dir, err))
	}
	if before := s.failure.Swap(failure); mended || before != nil || failure != nil {
		replaceIn(s.changed, struct{}{})
	}
	return err == nil
}

// flush waits until every record so far has been written, or tried, unless the disk is slow.
func (s *saver) flush(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	done := make(chan struct{})
	select {
	case s.flushes <- done:
	case <-s.stopped:
		return
	case <-ctx.Done():
		return
	}
	select {
	case <-done:
	case <-ctx.Done():
	}
}

// replaceIn puts a value in a channel of one place, of which it is the only sender.
func replaceIn[T any](c chan T, value T) {
	select {
	case <-c:
	default:
	}
	c <- value
}
