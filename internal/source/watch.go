package source

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/fsnotify/fsnotify"

	"stillproxy/internal/conditions"
	"stillproxy/internal/nudge"
	"stillproxy/internal/source/files"
	"stillproxy/internal/source/merge"
	"stillproxy/internal/source/store"
)

// Watcher follows the files as they change.
type Watcher struct {
	updates chan *Result
	latest  atomic.Pointer[Result]
	reloads chan *reload
	cancel  context.CancelFunc
	done    chan struct{}
	repairs nudge.Chan   // tells that a save has found content damaged
	ahead   atomic.Int64 // of the clock that Stalled reads, for tests

	// The rest belongs to the goroutine in run.
	*reader
	open         files.OpenWatcher
	stateDir     *store.Dir // belongs to the writer
	waiting      []*reload
	polled, wake time.Time
	decided      *Result // without the watcher's own troubles
}

type reload struct {
	ctx    context.Context //nolint:containedctx // It is a request.
	force  bool
	pins   pins // nil but for a rollback; empty to end one
	check  func(before, after *Result) error
	at     time.Time
	result chan *Result
	err    error // set before the result is sent
}

// Watch reads everything, falling back on the state directory, and then follows
// the files until Close is called or ctx ends.
func Watch(ctx context.Context, o Options) (*Watcher, *Result) {
	return watch(ctx, o, fsnotify.NewBufferedWatcher)
}

func watch(ctx context.Context, o Options, open files.OpenWatcher) (*Watcher, *Result) {
	ctx, cancel := context.WithCancel(ctx)
	w := &Watcher{
		updates: make(chan *Result, 1), reloads: make(chan *reload), cancel: cancel, done: make(chan struct{}),
		reader: newReader(o), open: open, polled: time.Now(), repairs: nudge.New(),
	}
	w.scanner.Listen(open)
	w.decided = w.first(ctx, true)
	w.wake, w.stateDir = w.decided.outcome.Wake, &store.Dir{Path: w.decided.Settings.StateDir}
	first := w.annotated()
	w.latest.Store(first)
	w.remember()
	go w.run(ctx)
	return w, first
}

// Updates holds the newest Result that has not been taken. One is sent only when
// it differs from the last, or after Reload.
func (w *Watcher) Updates() <-chan *Result { return w.updates }

// Latest returns the newest Result. Updates is empty for a moment while one replaces another.
func (w *Watcher) Latest() *Result { return w.latest.Load() }

// Stalled returns a problem for each read that hangs. No Result can hold them,
// as none may come until it ends.
func (w *Watcher) Stalled() []conditions.Condition {
	return w.scanner.Stalled(time.Now().Add(time.Duration(w.ahead.Load())))
}

var errClosed = errors.New("the sources are no longer watched")

// ErrStalled ends a Reload while Stalled has a problem.
var ErrStalled = errors.New("reading the sources hangs")

// Reload reads everything now. It returns after its Result, which is always a
// new one, has been put on Updates. With force, the mass-removal guard lets the change through.
func (w *Watcher) Reload(ctx context.Context, force bool) (*Result, error) {
	return w.request(ctx, &reload{force: force})
}

func (w *Watcher) request(ctx context.Context, r *reload) (*Result, error) {
	ctx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	second := time.NewTicker(time.Second)
	defer second.Stop()
	r.ctx, r.result = ctx, make(chan *Result, 1)
	for requests := w.reloads; ; {
		select {
		case requests <- r:
			requests = nil
		case result := <-r.result:
			if w.options.Writer != nil {
				w.options.Writer.Flush(ctx)
			}
			return result, r.err
		case <-second.C:
			if len(w.Stalled()) > 0 {
				return nil, ErrStalled
			}
		case <-w.done:
			return nil, errClosed
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// Remembered returns, once, what the last run left active. It is nil if that is not known in full.
func (w *Watcher) Remembered() (last *Result) {
	last, w.remembered = w.remembered, nil
	return last
}

// Close stops watching.
func (w *Watcher) Close() {
	w.cancel()
	select {
	case <-w.done:
	case <-time.After(10 * time.Second): // a file system hangs
	}
}

func (w *Watcher) run(ctx context.Context) {
	defer close(w.done)
	s := w.scanner
	defer s.Close()
	if ctx.Err() != nil {
		return
	}
	w.listen()
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		events, overflows := s.Events()
		select {
		case <-ctx.Done():
			return
		case event := <-events:
			if !s.Event(event) {
				continue
			}
		case <-overflows:
			s.Overflow()
		case finish := <-s.Finished:
			s.Turn(func() { finish(); w.update(ctx) })
		case r := <-w.reloads:
			r.at = time.Now()
			w.waiting = append(w.waiting, r)
			s.Turn(func() {
				if r.pins != nil {
					s.Settings = w.pins.with(r.pins).settings(w.files.ConfigPath)
				}
				if w.reread(r) {
					s.Scan(ctx, w.decided.Settings, files.OnDemand, r.at)
				}
				w.update(ctx)
			})
		case <-w.repairs:
			if w.damage == nil {
				w.noteDamage(w.stateDir.Path, errors.New("content did not match its checksum"))
			}
			w.publish(false)
		case <-timer.C:
			s.Turn(func() { w.tick(ctx) })
		}
		timer.Reset(time.Until(files.Earliest(s.NextRetry(w.watching()), s.NextScan(), w.wake, w.nextPoll())))
	}
}

// reread reports whether a request needs a look at the files. With watch off, a
// rollback must not apply what has been saved for the next reload.
func (w *Watcher) reread(r *reload) bool {
	active := w.decided.Settings
	wanted := cmp.Or(w.scanner.Wanted(), active)
	return r.pins == nil || w.watching() || !slices.Equal(wanted.Sources, active.Sources) || wanted.EtcdPrefix != active.EtcdPrefix
}

func (w *Watcher) watching() bool { return w.decided.Settings.Watch }

// nextPoll is a little early, so that the sync too falls within the period.
func (w *Watcher) nextPoll() time.Time { return w.polled.Add(w.decided.Settings.SyncPeriod / 10 * 9) }

func (w *Watcher) tick(ctx context.Context) {
	s, now := w.scanner, time.Now()
	come := func(t time.Time) bool { return !t.IsZero() && !t.After(now) }
	scan := func(d files.Depth, at time.Time) { s.Scan(ctx, w.decided.Settings, d, at) }
	poll, wake, settings := come(w.nextPoll()), come(w.wake), s.Reading(w.files.ConfigPath)
	if wake {
		w.wake = time.Time{}
	}
	if poll {
		w.polled = now
		w.listen()
	}
	switch {
	case w.watching() && poll:
		scan(files.OnPoll, now)
	case w.watching() && wake:
		// Look again before a service goes: its new file may have come with no event.
		scan(files.Relist, now)
	case w.watching() && come(s.NextScan()):
		scan(files.OnEvent, now)
	case come(s.NextRetry(w.watching())) && s.Retry(ctx):
		// What has been read may name other sources, or have become a directory.
		if len(w.waiting) > 0 && settings != s.Reading(w.files.ConfigPath) {
			scan(files.OnDemand, w.waiting[0].at)
		} else if w.watching() {
			scan(files.Relist, time.Now())
		}
	case !poll && !wake:
		return
	}
	w.update(ctx)
}

// update decides what is active, and answers the reloads that have been read in full.
func (w *Watcher) update(ctx context.Context) {
	if ctx.Err() != nil {
		return // a read that was cut short says nothing of its file
	}
	s, before := w.scanner, w.decided
	in := merge.Input{View: s.View(before.Settings), Now: time.Now()}
	var answered []*reload
	w.waiting = slices.DeleteFunc(w.waiting, func(r *reload) bool {
		if r.pins != nil && r.ctx.Err() != nil {
			return true // a rollback that was given up must not come later, nor hold up other changes
		}
		read := in.DirtySince.IsZero() || in.DirtySince.After(r.at)
		if read {
			answered = append(answered, r)
		}
		return read
	})
	in.Reload = len(answered) > 0
	if !in.Reload && len(w.waiting) > 0 && (!w.watching() || w.waiting[0].pins != nil) {
		return // the files of one reload take effect together
	}
	listed := s.Settings
	pinsWake := w.endPins(in.Now, in.Reload)
	for _, r := range answered {
		if r.pins != nil {
			r.force, r.err = w.rollBack(r, in)
		}
		// A caller that has given up no longer means its force.
		in.Force = in.Force || r.force && r.ctx.Err() == nil
	}
	s.Settings = w.pins.settings(w.files.ConfigPath)
	if s.Settings != listed {
		s.Scan(ctx, before.Settings, files.Relist, in.Now)
		in.View = s.View(before.Settings)
	}
	w.decided = w.decide(in)
	w.wake = files.Earliest(pinsWake, w.state.Wake)
	// A publisher has gathered its bursts already.
	unpublished := func(c FileChange) bool { return !c.After.IsPublished() }
	if w.decided.Catalog != before.Catalog && slices.ContainsFunc(w.decided.FileChangesSince(before), unpublished) {
		s.Changed()
	}
	if in.Reload {
		w.damage = nil // the operator has had the chance to see it
	}
	w.publish(in.Reload)
	w.remember()
	for _, r := range answered {
		r.result <- w.Latest()
	}
	if w.watching() != before.Settings.Watch {
		w.listen()
	}
}

func (w *Watcher) remember() {
	if w.options.Writer == nil {
		return
	}
	result := w.decided
	w.options.Writer.Put(w.stateDir.Path, "the last good definitions", func() error {
		err := result.saveIn(w.stateDir)
		if err == nil && w.stateDir.Repaired {
			w.repairs.Send()
		}
		return err
	})
}

// listen starts or stops file events, as the settings have it.
func (w *Watcher) listen() {
	if w.watching() {
		w.scanner.Listen(w.open)
	} else {
		w.scanner.Close()
	}
}

func (w *Watcher) publish(always bool) {
	if r := w.annotated(); always || !r.sameAs(w.Latest()) {
		w.latest.Store(r)
		select {
		case <-w.updates:
		default:
		}
		w.updates <- r
	}
}

// annotated adds the watcher's own troubles to the last decision.
func (w *Watcher) annotated() *Result {
	r := *w.decided
	r.Conditions = slices.Concat(r.Conditions, w.damage)
	if err := w.scanner.WatchError(); err != nil && w.watching() {
		r.Conditions = append(r.Conditions, noFileEvents.New("cannot watch for file changes (%v); polling every %s: "+
			"raise fs.inotify.max_user_watches and max_user_instances", err, r.Settings.SyncPeriod))
	}
	return &r
}
