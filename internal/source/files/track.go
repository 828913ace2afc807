package files

import (
	"context"
	"errors"
	"runtime"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	// MoveTime is how long a file or a service may be missing in the middle of a save.
	MoveTime = 300 * time.Millisecond
	// writerPatience is how long a file may be open for writing before that is a problem.
	writerPatience = 2 * time.Second
	// comparedPerPoll bounds the files that a poll reads although their stamps are the same. More take turns.
	comparedPerPoll = 250
)

// fileState is where a file stands between two readings.
type fileState uint8

const (
	clean   fileState = iota // the reading holds
	dirty                    // a new one is wanted, or an error has not lasted long enough to be one
	reading                  // a new one is being made in the background
)

// tracked is what the scanner knows of one path.
type tracked struct {
	name    string
	state   fileState
	reading *Reading // nil until there is something to say
	stamp   stamp    // while the file has it, the reading holds
	large   bool
	// restUntil keeps polls from spending over a tenth of the time on a large invalid file.
	restUntil time.Time

	since        time.Time // when it stopped being clean
	urgent       bool      // an error counts at once
	last         ReadState // of the last attempt
	failingSince time.Time
	retryAt      time.Time

	cancel    context.CancelFunc // ends the read in the background
	readStamp stamp              // what the file had when that read was asked for
	changedAt time.Time          // when it was seen to have changed since
}

func (t *tracked) markDirty(at time.Time) {
	if t.state == clean {
		t.state, t.since = dirty, at
	}
}

// readChanged reads those of the files that need a new reading.
func (s *Scanner) readChanged(ctx context.Context, files []listed, d Depth, at time.Time) {
	var wanted []*tracked
	turns := len(files)/comparedPerPoll + 1
	for i, file := range files {
		t := file.tracked
		t.urgent = t.urgent || d == OnDemand
		unchanged := file.found == t.stamp && t.stamp != stamp{}
		switch {
		case t.cancel != nil:
			if file.found != t.readStamp && t.changedAt.IsZero() {
				t.changedAt = at
			}
		case unchanged && (d < OnPoll || t.large && (t.reading.Valid() != nil || d == OnPoll && time.Now().Before(t.restUntil))):
			t.urgent = false
		case unchanged && d == OnPoll && !t.large && (s.polls+i)%turns != 0:
		case file.unreachable != nil:
			t.markDirty(at)
			t.urgent = t.urgent || errors.Is(file.unreachable, errHangs) // a retry would hang
			s.record(t, faulty(file.unreachable))
		default:
			t.markDirty(at)
			t.readStamp, wanted = file.found, append(wanted, t)
		}
	}
	s.read(ctx, wanted...)
}

// reader returns a function that reads the file, and that any goroutine may call.
func (s *Scanner) reader(t *tracked, patient bool) func(context.Context) attempt {
	j := job{path: t.name, prefix: s.prefix, from: s.options.bytesOf(t.name), isSettings: t.name == s.options.ConfigPath, patient: patient}
	if t.reading != nil {
		j.previous, j.basis = t.reading.Content, t.reading.Content.basis()
	}
	return func(ctx context.Context) attempt {
		alive, end := s.begin(j.path)
		defer end()
		j.progress = func(done, total int64) {
			alive()
			if s.options.Progress != nil {
				s.options.Progress(j.path, done, total)
			}
		}
		return read(ctx, j, s.options)
	}
}

func (s *Scanner) read(ctx context.Context, files ...*tracked) {
	attempts, ended := make([]attempt, len(files)), make([]bool, len(files))
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, t := range files {
		read := s.reader(t, false)
		group.Go(func() error {
			attempts[i], ended[i] = within(stepPatience, func() attempt { return read(ctx) })
			return nil
		})
	}
	_ = group.Wait()
	for i, t := range files {
		t.large = attempts[i].slow
		if t.large || !ended[i] {
			s.readInBackground(ctx, t)
		} else {
			s.record(t, attempts[i])
		}
	}
}

func (s *Scanner) readInBackground(ctx context.Context, t *tracked) {
	read, slots := s.reader(t, true), s.slots
	if !t.large {
		slots = make(chan struct{}, 1) // it may hang, and takes little memory
	}
	readCtx, cancel := context.WithCancel(ctx)
	t.markDirty(time.Now()) // after it was reported as busy
	t.state, t.cancel, t.retryAt = reading, cancel, time.Time{}
	go func() {
		defer cancel()
		select {
		case slots <- struct{}{}:
		case <-readCtx.Done():
			return
		}
		began := time.Now()
		a := read(readCtx)
		took := time.Since(began)
		<-slots
		select {
		case s.Finished <- func() { s.finish(ctx, t, a, took) }:
		case <-readCtx.Done():
		}
	}()
}

func (s *Scanner) finish(ctx context.Context, t *tracked, a attempt, took time.Duration) {
	if s.files[t.name] != t {
		return
	}
	s.Took += took
	again := t.changedAt
	t.state, t.cancel = min(t.state, dirty), nil
	t.changedAt, t.restUntil = time.Time{}, time.Now().Add(10*took)
	s.record(t, a)
	if !again.IsZero() && t.retryAt.IsZero() {
		t.markDirty(again)
		t.readStamp = stampAt(s.options.bytesOf(t.name))
		s.read(ctx, t)
	}
}

// record makes an attempt the file's reading, unless it shows an error that may
// be no more than a save in progress.
func (s *Scanner) record(t *tracked, a attempt) {
	now := time.Now()
	if t.last == Read || a.State == Busy && t.last != Busy {
		t.failingSince = now
	}
	t.last, t.stamp, t.retryAt = a.State, a.stamp, time.Time{}
	switch lasted := now.Sub(t.failingSince); {
	case a.State == Busy && lasted < writerPatience:
		// Closing a file makes no event that fsnotify passes on.
		t.retryAt = now.Add(min(time.Millisecond+lasted/2, 15*time.Millisecond))
		return
	case a.State == Busy:
		t.retryAt = now.Add(100 * time.Millisecond)
	case a.State != Read && !t.urgent && lasted < MoveTime:
		t.retryAt = t.failingSince.Add(MoveTime)
		return
	}
	if t.reading == nil || *t.reading != a.Reading {
		t.reading = &a.Reading
	}
	t.state, t.since, t.urgent = clean, time.Time{}, false
}

// Retry reads the files that were in the middle of a save and whose time has
// come. It reports whether any of them has another reading, or is clean again.
func (s *Scanner) Retry(ctx context.Context) (changed bool) {
	now := time.Now()
	for _, t := range s.files {
		if t.retryAt.IsZero() || t.retryAt.After(now) {
			continue
		}
		before, state, began := t.reading, t.state, time.Now()
		t.readStamp = stampAt(s.options.bytesOf(t.name))
		s.read(ctx, t)
		if t.reading != before || state != clean && t.state == clean {
			s.timed(began)
			changed = true
		}
	}
	return changed
}

// NextRetry returns when Retry has work. Files that have been reported as busy
// count only if asked for.
func (s *Scanner) NextRetry(reported bool) (at time.Time) {
	for _, t := range s.files {
		if reported || t.state != clean {
			at = Earliest(at, t.retryAt)
		}
	}
	return at
}

func (s *Scanner) dirtySince() (at time.Time) {
	for _, t := range s.files {
		at = Earliest(at, t.since)
	}
	return at
}
