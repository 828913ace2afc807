package source

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"stillproxy/services"
)

// Watcher follows the files as they change.
type Watcher struct {
	updates chan *Result
	latest  atomic.Pointer[Result]
	reloads chan *reload
	cancel  context.CancelFunc
	done    chan struct{}
	saver   *saver // nil when nothing is remembered

	// The rest belongs to the goroutine in run.
	*reader
	openNotifier func() (*notifier, error)
	deaf         error // why there is no notifier
	damage       []services.Problem
	waiting      []*reload
	pace         pace
	polled, wake time.Time
	decided      *Result // the ledger's last word
}

type reload struct {
	ctx    context.Context //nolint:containedctx // It is a request.
	force  bool
	at     time.Time
	result chan *Result
}

// Watch reads everything, falling back on the state directory, and then follows
// the files until Close is called or ctx ends.
func Watch(ctx context.Context, o Options) (*Watcher, *Result) { return watch(ctx, o, newNotifier) }

func watch(ctx context.Context, o Options, openNotifier func() (*notifier, error)) (*Watcher, *Result) {
	ctx, cancel := context.WithCancel(ctx)
	w := &Watcher{
		updates: make(chan *Result, 1), reloads: make(chan *reload), cancel: cancel, done: make(chan struct{}),
		openNotifier: openNotifier, polled: time.Now(),
	}
	var n *notifier
	n, w.deaf = openNotifier()
	w.reader = newReader(o, n)
	w.decided, w.wake = w.first(ctx, true)
	if w.damage = w.memory.warnings(); w.memory != nil {
		w.saver = startSaver(w.memory.dir)
	}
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
func (w *Watcher) Stalled() []services.Problem { return w.scanner.underWay.stalled() }

var errClosed = errors.New("the sources are no longer watched")

// ErrStalled ends a Reload while Stalled has a problem.
var ErrStalled = errors.New("reading the sources hangs")

// Reload reads everything now. It returns after its Result, which is always a
// new one, has been put on Updates. With force, the brake lets go.
func (w *Watcher) Reload(ctx context.Context, force bool) (*Result, error) {
	if w.saver != nil && w.saver.failure.Load() != nil {
		w.saver.flush(ctx) // the operator may just have mended it
	}
	ctx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	second := time.NewTicker(time.Second)
	defer second.Stop()
	r := &reload{ctx: ctx, force: force, result: make(chan *Result, 1)}
	for requests := w.reloads; ; {
		select {
		case requests <- r:
			requests = nil
		case result := <-r.result:
			if w.saver != nil {
				w.saver.flush(ctx)
			}
			return result, nil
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

// Close stops watching, and waits for the state to be written.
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
	defer func() { s.notifier.close() }()
	var saves <-chan struct{}
	if w.saver != nil {
		saves = w.saver.changed
		defer func() { close(w.saver.stop); <-w.saver.stopped }()
	}
	if ctx.Err() != nil {
		return
	}
	w.listen()
	turn := func(do func()) {
		defer s.underWay.begin("").end()
		do()
	}
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		events, overflows := s.notifier.channels()
		select {
		case <-ctx.Done():
			return
		case event := <-events:
			if !s.notifier.matters(event) || !w.pace.event(time.Now()) {
				continue
			}
		case <-overflows:
			w.pace.event(time.Now())
		case done := <-s.finished:
			turn(func() { s.finish(ctx, done); w.update(ctx) })
		case r := <-w.reloads:
			r.at = time.Now()
			w.waiting = append(w.waiting, r)
			turn(func() { w.scan(ctx, onDemand, r.at); w.update(ctx) })
		case <-saves:
			w.publish(false)
		case <-timer.C:
			turn(func() { w.tick(ctx) })
		}
		if next := w.nextTick(); !next.IsZero() {
			timer.Reset(time.Until(next))
		}
	}
}

func (w *Watcher) watching() bool { return w.decided.Settings.Watch }

// nextPoll is a little early, so that the sync too falls within the period.
func (w *Watcher) nextPoll() time.Time { return w.polled.Add(w.decided.Settings.SyncPeriod / 10 * 9) }

func (w *Watcher) nextTick() time.Time {
	next := earliest(w.scanner.nextRetry(w.watching()), w.pace.due())
	return earliest(earliest(next, w.wake), w.nextPoll())
}

func (w *Watcher) tick(ctx context.Context) {
	now := time.Now()
	come := func(t time.Time) bool { return !t.IsZero() && !t.After(now) }
	poll, wake := come(w.nextPoll()), come(w.wake)
	if wake {
		w.wake = time.Time{}
	}
	if poll {
		w.polled = now
		w.listen()
	}
	switch {
	case w.watching() && poll:
		w.scan(ctx, onPoll, now)
	case w.watching() && (wake || come(w.pace.due())):
		// Look again before a service goes: its new file may have come with no event.
		w.scan(ctx, onEvent, now)
	case come(w.scanner.nextRetry(w.watching())) && w.retry(ctx):
	case !poll && !wake:
		return
	}
	w.update(ctx)
}

// retry reports whether a file that was in the middle of a save has been read.
func (w *Watcher) retry(ctx context.Context) bool {
	settings := w.scanner.settingsReading()
	if !w.scanner.retry(ctx) {
		return false
	}
	// It may name other sources, or have become a directory.
	if len(w.waiting) > 0 && settings != w.scanner.settingsReading() {
		w.scan(ctx, onDemand, w.waiting[0].at)
	} else if w.watching() {
		w.scan(ctx, onEvent, time.Now())
	}
	return true
}

func (w *Watcher) scan(ctx context.Context, d depth, now time.Time) {
	w.scanner.scan(ctx, w.decided.Settings, d, earliest(w.pace.take(), now))
}

// update decides what is in force, and answers the reloads that have been read in full.
func (w *Watcher) update(ctx context.Context) {
	if ctx.Err() != nil {
		return // a read that was cut short says nothing of its file
	}
	v := w.scanner.view(w.decided.Settings)
	var answered []*reload
	w.waiting = slices.DeleteFunc(w.waiting, func(r *reload) bool {
		if !v.owedSince.IsZero() && !v.owedSince.After(r.at) {
			return false
		}
		// A caller that has given up no longer means its force.
		answered, v.force = append(answered, r), v.force || r.force && r.ctx.Err() == nil
		return true
	})
	if v.prompt = len(answered) > 0; !v.prompt && !w.watching() && len(w.waiting) > 0 {
		return // the files of one reload take effect together
	}
	v.thorough = v.prompt
	before := w.decided
	if w.decided, w.wake = w.decide(v); w.decided.Catalog != before.Catalog {
		w.pace.changed(time.Now())
	}
	if v.prompt && w.saver != nil && w.saver.failure.Load() == nil {
		w.damage = nil
		w.saver.mended.Store(false)
	}
	w.publish(v.prompt)
	w.remember()
	for _, r := range answered {
		r.result <- w.Latest()
	}
	if w.watching() != before.Settings.Watch {
		w.listen()
	}
}

func (w *Watcher) remember() {
	if w.saver != nil && !w.decided.Nothing {
		replaceIn(w.saver.records, w.ledger.record())
	}
}

// listen opens or closes the notifier, as the settings have it.
func (w *Watcher) listen() {
	s := w.scanner
	switch {
	case !w.watching():
		s.notifier.close()
		s.notifier, w.deaf = nil, nil
		w.pace.take()
	case s.notifier == nil:
		if s.notifier, w.deaf = w.openNotifier(); w.deaf == nil {
			w.pace.event(time.Now()) // the scan sets the watches
		}
	}
}

func (w *Watcher) publish(always bool) {
	if r := w.annotated(); always || !r.sameAs(w.Latest()) {
		w.latest.Store(r)
		replaceIn(w.updates, r)
	}
}

// annotated adds the watcher's own troubles to the ledger's last word.
func (w *Watcher) annotated() *Result {
	r := *w.decided
	if w.saver != nil {
		if failure := w.saver.failure.Load(); failure != nil {
			r.Problems = append(slices.Clip(r.Problems), *failure)
		}
		if w.damage == nil && w.saver.mended.Load() {
			w.damage = []services.Problem{damaged(w.saver.dir, "content did not match its checksum")}
		}
	}
	r.Warnings = slices.Concat(r.Warnings, w.damage)
	deaf := w.deaf
	if n := w.scanner.notifier; n != nil {
		deaf = n.failure
	}
	if deaf != nil && w.watching() {
		r.Warnings = append(r.Warnings, services.Problem{Message: fmt.Sprintf(
			"file events are not to be had (%v), so a change may take %s to be noticed: raise fs.inotify.max_user_watches and max_user_instances",
			deaf, r.Settings.SyncPeriod)})
	}
	return &r
}
