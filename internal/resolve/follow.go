package resolve

import (
	"cmp"
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"stillproxy/internal/nudge"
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

// Follower looks host names up again and again, beside the daemon's loop.
type Follower struct {
	resolver Resolver
	changed  func()
	// New names and silent ones have queues of their own, so that neither waits for the other or delays the rest.
	first, usual, silent queue

	mu      sync.Mutex
	running map[string]*followed
	answers Answers
	unused  map[string]unused
}

// followed is a name in use.
type followed struct {
	stop    context.CancelFunc
	refresh nudge.Chan
	asked   time.Time // when the last finished lookup began
}

type unused struct {
	Answer
	since time.Time
}

// Follow returns a follower of no name yet, which starts from the remembered answers.
// changed is called when Answers has news, and must not block.
func Follow(resolver Resolver, remembered Answers, changed func()) *Follower {
	f := &Follower{
		resolver: resolver, changed: changed,
		first: newQueue(), usual: newQueue(), silent: newQueue(),
		running: map[string]*followed{}, answers: Answers{}, unused: map[string]unused{},
	}
	maps.Copy(f.answers, remembered)
	return f
}

// Answers returns the answers so far.
func (f *Follower) Answers() Answers {
	f.mu.Lock()
	defer f.mu.Unlock()
	return maps.Clone(f.answers)
}

// Set follows these names, which are sorted, and no others. With none, all lookups end.
func (f *Follower) Set(hosts ...string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	gone := func(host string) bool {
		_, found := slices.BinarySearch(hosts, host)
		return !found
	}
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
			delete(f.answers, host)
		}
	}
	for _, host := range hosts {
		if f.running[host] == nil {
			ctx, stop := context.WithCancel(context.Background())
			f.running[host] = &followed{stop: stop, refresh: nudge.New()}
			last, known := f.answers[host]
			if !known {
				last = f.unused[host].Answer
			}
			go f.follow(ctx, host, f.running[host], last)
		}
	}
}

// Refresh looks every name up now. The result reports whether that is still under way.
func (f *Follower) Refresh() (pending func() bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	began := time.Now()
	for _, name := range f.running {
		name.refresh.Send()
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

func (f *Follower) follow(ctx context.Context, host string, name *followed, last Answer) {
	queue, worked := f.first, time.Now()
	for ctx.Err() == nil {
		var result reply
		began := time.Now()
		queue.run(ctx, func() { last, result = f.resolver.lookup(ctx, host, last) })

		f.mu.Lock()
		shown, known := f.answers[host]
		if !known && result.outcome == noSuchName {
			last = Answer{Error: last.Error} // it was deleted from DNS while it was unused
		}
		if ctx.Err() == nil && !last.equal(shown) {
			f.answers[host] = last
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
		queue = f.usual
		if result.outcome == timedOut {
			queue = f.silent
		}
		pause = max(pause, shortestPause)
		select {
		case <-time.After(pause + rand.N(pause/10)):
		case <-name.refresh:
		case <-ctx.Done():
		}
	}
}
