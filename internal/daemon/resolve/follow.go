package resolve

import (
	"bytes"
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"stillproxy/internal/source/store"
)

// period is the longest pause between two lookups of a name.
const period = 5 * time.Second

// Follower looks host names up again and again, beside the daemon's loop, and
// keeps the answers in the state directory.
type Follower struct {
	lookup   LookupFunc
	stateDir string
	changed  func()
	room     chan struct{}
	unsaved  chan struct{}
	closed   chan struct{}
	working  sync.WaitGroup

	mu      sync.Mutex
	running map[string]context.CancelFunc
	answers Answers
	shared  bool // answers has been handed on
	saveErr error
}

// Follow returns a follower of no name yet. changed is called when Answers has
// news, and must not block.
func Follow(lookup LookupFunc, stateDir string, changed func()) *Follower {
	f := &Follower{
		lookup: lookup, stateDir: stateDir, changed: changed, answers: recall(stateDir), running: map[string]context.CancelFunc{},
		room: make(chan struct{}, maxLookups), unsaved: make(chan struct{}, 1), closed: make(chan struct{}),
	}
	saved := f.answers.encode()
	f.working.Go(func() { f.keep(saved) })
	return f
}

// Answers returns what is known now.
func (f *Follower) Answers() Answers {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.shared = true
	return f.answers
}

// SaveError says why the answers would not outlive a restart.
func (f *Follower) SaveError() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.saveErr
}

// Set follows these names, which are sorted, and forgets all others.
func (f *Follower) Set(hosts []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	gone := func(host string) bool { _, found := slices.BinarySearch(hosts, host); return !found }
	for host, stop := range f.running {
		if gone(host) {
			stop()
			delete(f.running, host)
		}
	}
	for host := range f.answers {
		if gone(host) {
			delete(f.edit(), host)
		}
	}
	for _, host := range hosts {
		if f.running[host] == nil {
			ctx, stop := context.WithCancel(context.Background())
			f.running[host] = stop
			last := f.answers[host]
			f.working.Go(func() { f.follow(ctx, host, last) })
		}
	}
}

// edit returns the answers for a change that is to be saved.
func (f *Follower) edit() Answers {
	if f.shared {
		f.answers, f.shared = maps.Clone(f.answers), false
	}
	select {
	case f.unsaved <- struct{}{}:
	default:
	}
	return f.answers
}

func (f *Follower) follow(ctx context.Context, host string, last Answer) {
	for ctx.Err() == nil {
		f.room <- struct{}{}
		answer := f.lookup.again(ctx, host, last)
		<-f.room
		f.mu.Lock()
		if ctx.Err() == nil && !answer.equal(last) {
			f.edit()[host], last = answer, answer
			f.changed()
		}
		f.mu.Unlock()
		select {
		case <-time.After(period - rand.N(period/2)):
		case <-ctx.Done():
		}
	}
}

// keep stores each change, until the follower is closed.
func (f *Follower) keep(saved []byte) {
	var retry <-chan time.Time
	for open := true; open; {
		select {
		case <-f.unsaved:
		case <-retry:
		case _, open = <-f.closed:
		}
		var err error
		data := f.Answers().encode()
		if !bytes.Equal(data, saved) {
			err = store.SaveNames(f.stateDir, data)
		}
		if err == nil {
			saved = data
		} else {
			retry = time.After(period)
		}
		f.mu.Lock()
		f.saveErr = err
		f.mu.Unlock()
	}
}

// Close ends the lookups, and stores their answers.
func (f *Follower) Close() {
	f.mu.Lock()
	for _, stop := range f.running {
		stop()
	}
	f.mu.Unlock()
	close(f.closed)
	f.working.Wait()
}
