package resolve

import (
	"cmp"
	"context"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"sync"
	"time"
)

// A name is looked up again when its TTL ends, within these bounds. The upper
// one grows with the number of names, so that long TTLs cost few queries.
const (
	shortestPause = 4 * time.Second
	longestPause  = 30 * time.Second
	pausePerName  = 200 * time.Millisecond
	pauseLimit    = 5 * time.Minute
)

// unusedTime is how long the addresses of a name that has left the files are kept, in case it returns.
const unusedTime = 24 * time.Hour

// Follower looks host names up again and again, beside the daemon's loop, and
// keeps the answers in the state directory.
type Follower struct {
	resolver Resolver
	stateDir string
	changed  func()
	unsaved  chan struct{}
	closed   chan struct{}
	working  sync.WaitGroup
	// New names and silent ones have lanes of their own, so that neither waits for the other or delays the rest.
	first, usual, silent lane

	mu      sync.Mutex
	running map[string]*followed
	answers Answers
	shared  bool // answers has been handed on
	earlier Earlier
	unused  map[string]unused
	saveErr error
}

// followed is a name in use.
type followed struct {
	stop    context.CancelFunc
	refresh chan struct{}
	asked   time.Time // when the last finished lookup began
}

type unused struct {
	Answer
	since time.Time
}

// Follow returns a follower of no name yet. changed is called when Answers has
// news, and must not block.
func Follow(resolver Resolver, stateDir string, changed func()) *Follower {
	f := &Follower{
		resolver: resolver, stateDir: stateDir, changed: changed,
		running: map[string]*followed{}, unused: map[string]unused{},
		first: newLane(), usual: newLane(), silent: newLane(),
		unsaved: make(chan struct{}, 1), closed: make(chan struct{}),
	}
	f.answers, f.earlier = recall(stateDir)
	saved := memoryOf(f.answers, f.earlier)
	f.working.Go(func() { f.keep(saved) })
	return f
}

// Known returns the answers so far, and the earlier endpoints that were last set or stored.
func (f *Follower) Known() (Answers, Earlier) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.shared = true
	return f.answers, f.earlier
}

// SaveError says why the answers would not outlive a restart.
func (f *Follower) SaveError() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.saveErr
}

// Set follows these names, which are sorted, and no others. It also stores earlier.
func (f *Follower) Set(hosts []string, earlier Earlier) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !reflect.DeepEqual(earlier, f.earlier) {
		f.earlier = earlier
		nudge(f.unsaved)
	}
	gone := func(host string) bool { _, found := slices.BinarySearch(hosts, host); return !found }
	for host, name := range f.running {
		if gone(host) {
			name.stop()
			delete(f.running, host)
		}
	}
	maps.DeleteFunc(f.unused, func(_ string, u unused) bool { return time.Since(u.since) > unusedTime })
	for host, answer := range f.answers {
		if gone(host) {
			f.unused[host] = unused{answer, time.Now()}
			delete(f.edit(), host)
		}
	}
	for _, host := range hosts {
		if f.running[host] == nil {
			ctx, stop := context.WithCancel(context.Background())
			name := &followed{stop: stop, refresh: make(chan struct{}, 1)}
			f.running[host] = name
			last, known := f.answers[host]
			if !known {
				last = f.unused[host].Answer
			}
			f.working.Go(func() { f.follow(ctx, host, name, last) })
		}
	}
}

// Refresh looks every name up now. The result reports whether that is still under way.
func (f *Follower) Refresh() (pending func() bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	began := time.Now()
	for _, name := range f.running {
		nudge(name.refresh)
	}
	return func() bool {
		f.mu.Lock()
		defer f.mu.Unlock()
		for _, name := range f.running {
			if name.asked.Before(began) {
				return true
			}
		}
		return false
	}
}

func nudge(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// edit returns the answers for a change that is to be saved.
func (f *Follower) edit() Answers {
	if f.shared {
		f.answers, f.shared = maps.Clone(f.answers), false
	}
	nudge(f.unsaved)
	return f.answers
}

func (f *Follower) follow(ctx context.Context, host string, name *followed, last Answer) {
	lane, worked := f.first, time.Now()
	for ctx.Err() == nil {
		var result reply
		began := time.Now()
		lane.run(ctx, func() { last, result = f.resolver.lookup(ctx, host, last) })

		f.mu.Lock()
		shown, known := f.answers[host]
		if !known && result.outcome == noSuchName {
			last = Answer{Error: last.Error} // it has ended while it was unused
		}
		if ctx.Err() == nil && !last.equal(shown) {
			f.edit()[host] = last
			f.changed()
		}
		name.asked = began
		longest := min(max(longestPause, time.Duration(len(f.running))*pausePerName), pauseLimit)
		f.mu.Unlock()

		pause := min(result.ttl, longest)
		if result.outcome == answered {
			worked = time.Now()
		} else {
			// The longer a name has failed, the less often it is tried. A family that works keeps to its TTL.
			pause = min(time.Since(worked)/2, longestPause, cmp.Or(pause, longestPause))
		}
		lane = f.usual
		if result.outcome == timedOut {
			lane = f.silent
		}
		pause = max(pause, shortestPause)
		select {
		case <-time.After(pause + rand.N(pause/10)):
		case <-name.refresh:
		case <-ctx.Done():
		}
	}
}

// keep stores each change, until the follower is closed.
func (f *Follower) keep(saved memory) {
	var retry <-chan time.Time
	for open := true; open; {
		select {
		case <-f.unsaved:
		case <-retry:
		case _, open = <-f.closed:
		}
		var err error
		now := memoryOf(f.Known())
		if !reflect.DeepEqual(now, saved) {
			err = now.save(f.stateDir)
		}
		if err == nil {
			saved = now
		} else {
			retry = time.After(shortestPause)
		}
		f.mu.Lock()
		f.saveErr = err
		f.mu.Unlock()
	}
}

// Close ends the lookups, and stores their answers.
func (f *Follower) Close() {
	f.mu.Lock()
	for _, name := range f.running {
		name.stop()
	}
	f.mu.Unlock()
	close(f.closed)
	f.working.Wait()
}
