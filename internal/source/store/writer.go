package store

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/nudge"
)

const (
	// savePause spares the disk during a stream of changes.
	savePause = 100 * time.Millisecond
	// saveRetry is the pause after a failure.
	saveRetry = 2 * time.Second
	// flushPatience bounds the wait for a disk that hangs.
	flushPatience = 5 * time.Second
)

var unwritable = conditions.Define("state-unwritable", conditions.Stale)

// Writer saves named things in the background, so that no change waits for the
// disk. Of each it saves only the newest, and tries until that succeeds.
type Writer struct {
	setting string
	report  conditions.Reporter
	closed  chan struct{}

	mu   sync.Mutex
	jobs []*job
}

type job struct {
	dir, name string
	wake      nudge.Chan
	running   sync.Mutex
	// Writer.mu guards these.
	waiting func() error
	err     error
}

// NewWriter returns a writer for the directory that a setting names, such as state_dir.
// It reports one condition for as long as anything cannot be saved.
func NewWriter(setting string, report conditions.Reporter) *Writer {
	return &Writer{setting: setting, report: report, closed: make(chan struct{})}
}

// Put hands over the newest save of a name. Two of one name never run at once.
func (w *Writer) Put(dir, name string, save func() error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	i := slices.IndexFunc(w.jobs, func(j *job) bool { return j.dir == dir && j.name == name })
	if i < 0 {
		i = len(w.jobs)
		w.jobs = append(w.jobs, &job{dir: dir, name: name, wake: nudge.New()})
		go w.run(w.jobs[i])
	}
	w.jobs[i].schedule(save)
}

// PutFile is Put for one file. data is called beside the caller.
func (w *Writer) PutFile(dir, name string, data func() []byte) {
	w.Put(dir, name, func() error { return WriteFile(filepath.Join(dir, name), data()) })
}

func (j *job) schedule(save func() error) {
	j.waiting = save
	j.wake.Send()
}

func (w *Writer) run(j *job) {
	for {
		select {
		case <-j.wake:
		case <-w.closed:
			return
		}
		pause := savePause
		if w.try(j) != nil {
			pause = saveRetry
		}
		select {
		case <-time.After(pause):
		case <-w.closed:
			return
		}
	}
}

func (w *Writer) try(j *job) error {
	j.running.Lock()
	defer j.running.Unlock()
	w.mu.Lock()
	save := j.waiting
	j.waiting = nil
	w.mu.Unlock()
	if save == nil {
		return nil
	}
	err := save()

	w.mu.Lock()
	defer w.mu.Unlock()
	j.err = err
	if err != nil && j.waiting == nil {
		j.schedule(save)
	}
	w.report(w.failure()...)
	return err
}

// failure tells of the first job that fails, as one full disk fails them all.
func (w *Writer) failure() []conditions.Condition {
	for _, j := range w.jobs {
		err, fix := j.err, "make "+w.setting+" writable, or free some space"
		if errors.Is(err, ErrNewer) {
			fix = "upgrade again, or remove the directory"
		}
		// The path in an error may differ at each try.
		if errno, ok := errors.AsType[syscall.Errno](err); ok {
			err = errno
		}
		if err != nil {
			return []conditions.Condition{unwritable.In(j.dir, "%s cannot be saved in %s (%v): %s", j.name, w.setting, err, fix)}
		}
	}
	return nil
}

// Flush waits until all that was handed over has been saved or tried, unless the disk is slow.
func (w *Writer) Flush(ctx context.Context) {
	ctx, done := context.WithTimeout(ctx, flushPatience)
	var tries sync.WaitGroup
	w.mu.Lock()
	for _, j := range w.jobs {
		tries.Go(func() { _ = w.try(j) })
	}
	w.mu.Unlock()
	go func() {
		tries.Wait()
		done()
	}()
	<-ctx.Done()
}

// Close flushes, and stops trying.
func (w *Writer) Close() {
	w.Flush(context.Background())
	close(w.closed)
}
