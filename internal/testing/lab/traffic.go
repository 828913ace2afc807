package lab

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"
)

// Sample holds what many new flows met.
type Sample []Answer

// Sample makes n new flows, up to 100 at once.
func (h *Host) Sample(f Flow, n int) Sample {
	sample := make(Sample, n)
	slots := make(chan struct{}, 100)
	var flows sync.WaitGroup
	for i := range sample {
		slots <- struct{}{}
		flows.Go(func() {
			sample[i] = h.Ask(f)
			<-slots
		})
	}
	flows.Wait()
	return sample
}

// String lists the distinct answers in order, such as "a1:8080/rewritten b1:8080/kept" or "refused".
func (s Sample) String() string { return s.distinct(Answer.String) }

// Backends lists who answered, such as "a1 b1". A failure shows as its outcome.
func (s Sample) Backends() string {
	return s.distinct(func(a Answer) string { return cmp.Or(a.Backend, a.String()) })
}

// Count returns how many flows one backend answered.
func (s Sample) Count(backend string) (n int) {
	for _, a := range s {
		if a.Backend == backend {
			n++
		}
	}
	return n
}

func (s Sample) distinct(label func(Answer) string) string {
	labels := map[string]bool{}
	for _, a := range s {
		labels[label(a)] = true
	}
	return strings.Join(slices.Sorted(maps.Keys(labels)), " ")
}

// Tally counts the requests of a Traffic.
type Tally struct {
	Answered int
	Backends map[string]int // answers by the name of the host
	Failures []Failure
	// Slowest is the longest request. A lost SYN fails nothing, but shows here as over a second.
	Slowest time.Duration
}

// Failure is a request that got no answer.
type Failure struct {
	Began time.Time
	Answer
}

// Err is nil if there were requests and all were answered.
func (t Tally) Err() error {
	if len(t.Failures) > 0 {
		first := t.Failures[0]
		return fmt.Errorf("%d of %d requests failed, the first at %s: %w",
			len(t.Failures), len(t.Failures)+t.Answered, first.Began.Format("15:04:05.000"), first.Err)
	}
	if t.Answered == 0 {
		return errors.New("no request was made")
	}
	return nil
}

// Traffic is a steady stream of requests in the background. It ends with Stop, or with its host.
type Traffic struct {
	stop func()
	done chan struct{}

	mu    sync.Mutex
	tally Tally
}

// StartTraffic makes one new flow after another, with a pause between them.
func (h *Host) StartTraffic(f Flow, pause time.Duration) *Traffic {
	return h.repeat(func() Answer { return h.Ask(f) }, pause)
}

// StartTraffic sends one request after another on this connection, with a pause between them.
func (c *Conn) StartTraffic(pause time.Duration) *Traffic { return c.host.repeat(c.Ask, pause) }

func (h *Host) repeat(ask func() Answer, pause time.Duration) *Traffic {
	stopped := make(chan struct{})
	t := &Traffic{
		stop:  sync.OnceFunc(func() { close(stopped) }),
		done:  make(chan struct{}),
		tally: Tally{Backends: map[string]int{}},
	}
	go func() {
		defer close(t.done)
		for {
			began := time.Now()
			t.record(began, ask())
			select {
			case <-time.After(pause):
			case <-stopped:
				return
			case <-h.ns.done:
				return
			}
		}
	}()
	return t
}

func (t *Traffic) record(began time.Time, a Answer) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.tally.Slowest = max(t.tally.Slowest, time.Since(began))
	if a.Outcome != Answered {
		t.tally.Failures = append(t.tally.Failures, Failure{began, a})
		return
	}
	t.tally.Answered++
	t.tally.Backends[a.Backend]++
}

// Tally returns the counts so far.
func (t *Traffic) Tally() Tally {
	t.mu.Lock()
	defer t.mu.Unlock()
	tally := t.tally
	tally.Backends, tally.Failures = maps.Clone(tally.Backends), slices.Clone(tally.Failures)
	return tally
}

// Stop waits for the request under way, and returns the final counts.
func (t *Traffic) Stop() Tally {
	t.stop()
	<-t.done
	return t.Tally()
}
