package source

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"stillproxy/internal/config"
)

// writerPatience is how long a file may be open for writing before that is a problem.
const writerPatience = 2 * time.Second

// depth says how little a scan takes on trust.
type depth int

const (
	onEvent  depth = iota // reads what has another stamp, and gives a fault time to pass
	onPoll                // also compares the bytes of small files, and tries large invalid ones again in time
	onDemand              // tries those again, and reports faults, at once
)

// scanner keeps a reading of every file up to date. It decides nothing.
type scanner struct {
	options  *Options
	notifier *notifier
	defaults *content // stands for a settings file that cannot be read

	files map[string]*tracked
	// current lists the sources of the settings in force, next those of the
	// settings file as it is now.
	current, next *listing
	prefix        string // the etcd_prefix of the latter

	finished chan finishedRead
	slots    chan struct{} // bounds the memory that reads in the background take
	underWay *underWay

	// The earliest sight of a change that view has not shown, and the time spent on it.
	noticed time.Time
	took    time.Duration
}

// tracked is what the scanner knows of one path.
type tracked struct {
	path    string
	reading *reading // nil until there is something to say
	stamp   stamp    // while the file has it, the reading holds
	large   bool
	// restUntil keeps polls from spending over a tenth of the time on a large invalid file.
	restUntil time.Time

	owed        time.Time // since when a reading is wanted; zero if none is
	hurried     bool      // it is wanted on demand
	faultySince time.Time
	busy        bool // at the last attempt
	retryAt     time.Time

	cancel    context.CancelFunc // set while it is read in the background
	readStamp stamp              // what it had when that read was asked for
	owedNext  time.Time          // when it was seen to have changed again
}

type finishedRead struct {
	file    *tracked
	attempt attempt
	took    time.Duration
}

func newScanner(o *Options, n *notifier) *scanner {
	return &scanner{
		options: o, notifier: n, defaults: parseSettings(o.ConfigPath, nil, "", o.Flags),
		files: map[string]*tracked{}, finished: make(chan finishedRead), slots: make(chan struct{}, 2), underWay: newUnderWay(),
	}
}

func (s *scanner) track(path string) *tracked {
	if s.files[path] == nil {
		s.files[path] = &tracked{path: path}
	}
	return s.files[path]
}

// scan reads what has changed since the last one, for a change first seen at
// the given time. Large files are read in the background.
func (s *scanner) scan(ctx context.Context, inForce *config.Settings, d depth, at time.Time) {
	defer s.timed(time.Now())
	s.notifier.begin()
	defer s.notifier.end()
	s.notice(at)
	s.scanSettings(ctx, d, at)
	s.scanSources(ctx, inForce, d, at)
}

func (s *scanner) scanSources(ctx context.Context, inForce *config.Settings, d depth, at time.Time) {
	roots, nextRoots := inForce.Sources, inForce.Sources
	prefix := inForce.EtcdPrefix
	if r := s.settingsReading(); r != nil && r.content != nil && len(r.content.problems) == 0 {
		nextRoots, prefix = r.content.settings.Sources, r.content.settings.EtcdPrefix
	}
	if prefix != s.prefix {
		s.prefix = prefix
		for _, t := range s.files {
			t.stamp, t.readStamp = stamp{}, stamp{}
		}
	}
	if s.options.Sources != nil {
		roots, nextRoots = s.options.Sources, s.options.Sources
	}
	s.current = list(roots, s.options, s.notifier)
	if s.next = s.current; !slices.Equal(roots, nextRoots) {
		s.next = list(nextRoots, s.options, s.notifier)
	}

	var wanted []*tracked
	seen := map[string]bool{s.options.ConfigPath: true}
	for _, l := range []*listing{s.current, s.next} {
		for _, file := range l.files {
			if !seen[file.path] && s.want(file, d, at) {
				wanted = append(wanted, s.files[file.path])
			}
			seen[file.path] = true
		}
	}
	for path, t := range s.files {
		if !seen[path] {
			if t.cancel != nil {
				t.cancel()
			}
			delete(s.files, path)
		}
	}
	s.read(ctx, wanted)
}

func (s *scanner) scanSettings(ctx context.Context, d depth, at time.Time) {
	s.notifier.follow(s.options.ConfigPath)
	file := listed{path: s.options.ConfigPath, stamp: stampAt(s.options.bytesOf(s.options.ConfigPath))}
	if s.want(file, d, at) {
		s.read(ctx, []*tracked{s.files[file.path]})
	}
}

func (s *scanner) settingsReading() *reading { return s.files[s.options.ConfigPath].reading }

// want notes that the file needs a new reading, if it does, and reports whether
// to read it now.
func (s *scanner) want(file listed, d depth, at time.Time) bool {
	t := s.track(file.path)
	t.hurried = t.hurried || d == onDemand
	if t.cancel != nil {
		if file.stamp != t.readStamp && t.owedNext.IsZero() {
			t.owedNext = at
		}
		return false
	}
	if file.stamp == t.stamp && t.stamp != (stamp{}) {
		invalid := len(t.reading.content.problems) > 0
		if d == onEvent || t.large && (!invalid || d == onPoll && time.Now().Before(t.restUntil)) {
			t.hurried = false
			return false
		}
	}
	if t.readStamp = file.stamp; t.owed.IsZero() {
		t.owed = at
	}
	if file.unreachable != nil {
		t.hurried = t.hurried || errors.Is(file.unreachable, errHangs) // a retry would hang
		s.record(t, faulty(file.unreachable))
		return false
	}
	return true
}

func (s *scanner) job(t *tracked) job {
	j := job{path: t.path, prefix: s.prefix, from: s.options.bytesOf(t.path), isSettings: t.path == s.options.ConfigPath}
	if t.reading != nil {
		j.previous = t.reading.content
	}
	return j
}

// attempt may be called from any goroutine.
func (s *scanner) attempt(ctx context.Context, j job) attempt {
	work := s.underWay.begin(j.path)
	defer work.end()
	j.progress = func(done, total int64) {
		if work.alive(); s.options.Progress != nil {
			s.options.Progress(j.path, done, total)
		}
	}
	return read(ctx, j, s.options)
}

func (s *scanner) read(ctx context.Context, files []*tracked) {
	attempts := make([]attempt, len(files))
	ended := make([]bool, len(files))
	inParallel(len(files), func(i int) {
		j := s.job(files[i])
		attempts[i], ended[i] = within(stepPatience, func() attempt { return s.attempt(ctx, j) })
	})
	for i, t := range files {
		if t.large = attempts[i].slow; t.large || !ended[i] {
			s.readInBackground(ctx, t)
		} else {
			s.record(t, attempts[i])
		}
	}
}

func (s *scanner) readInBackground(ctx context.Context, t *tracked) {
	j := s.job(t)
	j.patient = true
	slots := s.slots
	if !t.large {
		slots = make(chan struct{}, 1) // it may hang, and takes little memory
	}
	readCtx, cancel := context.WithCancel(ctx)
	t.cancel, t.retryAt = cancel, time.Time{}
	if t.owed.IsZero() {
		t.owed = time.Now() // after it was reported as busy
	}
	go func() {
		defer cancel()
		select {
		case slots <- struct{}{}:
		case <-readCtx.Done():
			return
		}
		began := time.Now()
		a := s.attempt(readCtx, j)
		<-slots
		select {
		case s.finished <- finishedRead{t, a, time.Since(began)}:
		case <-readCtx.Done():
		}
	}()
}

// finish takes in a read from the background.
func (s *scanner) finish(ctx context.Context, done finishedRead) {
	t := done.file
	if s.files[t.path] != t {
		return
	}
	s.took += done.took
	again := t.owedNext
	t.cancel, t.owedNext, t.restUntil = nil, time.Time{}, time.Now().Add(10*done.took)
	s.record(t, done.attempt)
	if !again.IsZero() && t.retryAt.IsZero() {
		t.owed, t.readStamp = again, stampAt(s.options.bytesOf(t.path))
		s.read(ctx, []*tracked{t})
	}
}

// record makes an attempt the file's reading, unless it shows a fault that may
// be no more than a save in progress.
func (s *scanner) record(t *tracked, a attempt) {
	now := time.Now()
	t.stamp, t.retryAt = a.stamp, time.Time{}
	if a.fault == "" {
		t.faultySince = time.Time{}
	} else if t.faultySince.IsZero() || a.busy && !t.busy {
		t.faultySince = now
	}
	t.busy = a.busy
	lasted := now.Sub(t.faultySince)
	switch {
	case a.busy && lasted < writerPatience:
		// Closing a file makes no event that fsnotify passes on.
		t.retryAt = now.Add(min(time.Millisecond+lasted/2, 15*time.Millisecond))
		return
	case a.busy:
		t.retryAt = now.Add(100 * time.Millisecond)
	case a.fault != "" && !t.hurried && lasted < moveTime:
		t.retryAt = t.faultySince.Add(moveTime)
		return
	}
	if !t.owed.IsZero() {
		s.notice(t.owed)
	}
	t.reading, t.owed, t.hurried = &a.reading, time.Time{}, false
}

// retry reads the files whose time has come, and reports whether that gave any
// of them another reading.
func (s *scanner) retry(ctx context.Context) (changed bool) {
	now := time.Now()
	for _, t := range s.files {
		if t.retryAt.IsZero() || t.retryAt.After(now) {
			continue
		}
		before, began := t.reading, time.Now()
		t.readStamp = stampAt(s.options.bytesOf(t.path))
		s.read(ctx, []*tracked{t})
		if t.reading != before && (before == nil || *t.reading != *before) {
			s.notice(now)
			s.timed(began)
			changed = true
		}
	}
	return changed
}

// nextRetry returns when retry has work. Files that have been reported as busy
// count only if asked for.
func (s *scanner) nextRetry(reported bool) (at time.Time) {
	for _, t := range s.files {
		if reported || !t.owed.IsZero() {
			at = earliest(at, t.retryAt)
		}
	}
	return at
}

// owedSince returns when the oldest reading that is still to come was asked for.
func (s *scanner) owedSince() (at time.Time) {
	for _, t := range s.files {
		at = earliest(at, t.owed)
	}
	return at
}

func (s *scanner) notice(at time.Time) { s.noticed = earliest(s.noticed, at) }

func (s *scanner) timed(since time.Time) { s.took += time.Since(since) }

// earliest takes the zero time for never.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// inParallel calls do for 0 to n-1 on all cores.
func inParallel(n int, do func(int)) {
	var next atomic.Int64
	work := func() {
		for i := int(next.Add(1)) - 1; i < n; i = int(next.Add(1)) - 1 {
			do(i)
		}
	}
	var others sync.WaitGroup
	for range min(n, runtime.GOMAXPROCS(0)) - 1 {
		others.Go(work)
	}
	work()
	others.Wait()
}
