// Package health probes the endpoints of services that have a health check,
// and those of any service at which real connections fail. It says which of
// them must get no new connections.
//
// A target is one address under one check, shared by all the services that
// list it. A roster ties one service's endpoints to their targets.
package health

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"stillproxy/services"
)

// settleDelay folds the statuses of probes that started together into one change.
const settleDelay = 5 * time.Millisecond

// firstReplies is the longest that a change waits for the probes which a service cannot do without.
const firstReplies = time.Second

// Checker keeps the status of every checked endpoint. It is safe for concurrent use.
type Checker struct {
	onChange func()
	probe    func(context.Context, plan, *sourcePort) error
	ctx      context.Context
	cancel   context.CancelFunc
	slots    slots
	exams    *semaphore.Weighted
	clients  *Clients
	working  sync.WaitGroup

	mu               sync.Mutex
	catalog          *services.Catalog
	rosters          map[services.Name]*roster
	targets          map[plan]*target
	memory           memory
	passed           passedQuestions
	failing          services.Failing
	ownsFailing      bool             // nobody else has that map, so it may be changed in place
	unsettled        map[*roster]bool // their part of failing may be out of date
	unsaved          bool             // since onChange was called, an endpoint died or a check first passed
	probes, failures uint64

	suspects map[services.Name]map[netip.AddrPort]*suspect
	listing  *services.Listing // nil until a connection fails
	takenOut uint64
}

// New returns a checker with nothing to probe. onChange is called when probes
// have changed what Failing returns or found something worth saving. It must not block.
func New(clients *Clients, onChange func()) *Checker {
	c := &Checker{
		onChange:  onChange,
		probe:     probe,
		clients:   clients,
		exams:     semaphore.NewWeighted(maxExams),
		suspects:  map[services.Name]map[netip.AddrPort]*suspect{},
		rosters:   map[services.Name]*roster{},
		targets:   map[plan]*target{},
		memory:    memory{},
		passed:    passedQuestions{},
		unsettled: map[*roster]bool{},
		slots:     newSlots(probeLimit()),
	}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c
}

// Set makes the checker follow the catalog. Failing reflects it on return. Where a check expects a reply,
// Set waits briefly for the first ones, so that a restart refuses and moves nobody.
func (c *Checker) Set(catalog *services.Catalog) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if catalog == c.catalog || c.ctx.Err() != nil {
		return
	}
	now := time.Now()
	var made, replaced []*roster
	changes := catalog.ChangesSince(c.catalog)
	for _, change := range changes {
		old := c.rosters[change.Name]
		delete(c.rosters, change.Name)
		if old != nil {
			replaced = append(replaced, old)
			old.notePassed()
			if old.passed {
				c.passed[old.question()] = now
			}
		}
		if s := change.After; s != nil && s.HealthCheck != nil {
			c.rosters[s.Name] = c.addRoster(s, old, now)
			made = append(made, c.rosters[s.Name])
		}
	}
	// Only now, so that a target which moves between services lives on.
	for _, r := range replaced {
		c.removeRoster(r, now)
	}
	c.begin(made, now)
	c.catalog = catalog
	if c.listing != nil {
		c.listing.Follow(catalog)
	}
	for _, change := range changes {
		c.review(change.Name)
	}
	c.settle()
	for slices.ContainsFunc(made, (*roster).awaitsReplies) && time.Since(now) < firstReplies {
		c.mu.Unlock()
		time.Sleep(settleDelay)
		c.mu.Lock()
		c.settle()
	}
}

// Failing returns the dead endpoints, and the new ones that await their first
// good probe.
func (c *Checker) Failing() services.Failing {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ownsFailing = false
	return c.failing
}

// Status returns what is known of an endpoint. It is false for one that is
// not probed, unless a passive check has taken it out.
func (c *Checker) Status(s *services.Service, e *services.Endpoint) (Status, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	address, probed := s.ProbeAddress(e)
	if !probed || e.State == services.Down {
		return c.passiveStatus(s, e)
	}
	t := c.targets[planOf(s.HealthCheck, address)]
	if t == nil {
		return Status{}, false
	}
	status := t.Status
	if status.State == Unknown && c.failing[s.Name][address] {
		status.State = Waiting
	}
	return status, true
}

// Totals sums up the statuses. An endpoint that services share counts once.
func (c *Checker) Totals() Totals {
	c.mu.Lock()
	defer c.mu.Unlock()
	var count [len(stateWords)]int
	for _, t := range c.targets {
		count[t.State]++
	}
	return Totals{
		Up: count[Up], Down: count[Down], Unknown: count[Unknown],
		Probes: c.probes, Failures: c.failures, TakenOut: c.takenOut,
	}
}

// Close ends the probes. The statuses can still be read and exported.
func (c *Checker) Close() {
	c.mu.Lock()
	c.cancel()
	c.mu.Unlock()
	c.working.Wait()
}

// changed arranges for a target's new state to reach Failing.
func (c *Checker) changed(t *target) {
	if len(c.unsettled) == 0 {
		c.working.Go(func() {
			time.Sleep(settleDelay)
			c.mu.Lock()
			news := c.settle() || c.unsaved
			c.unsaved = false
			c.mu.Unlock()
			if news {
				c.onChange()
			}
		})
	}
	// A waiting endpoint is in Failing already, yet its death is worth saving.
	c.unsaved = c.unsaved || t.State == Down
	for r := range t.rosters {
		c.unsettled[r] = true
	}
}

// settle brings failing up to date, and reports whether it changed. Sets that
// did not change stay the same maps.
func (c *Checker) settle() (differs bool) {
	for r := range c.unsettled {
		name := r.service.Name
		c.unsaved = r.notePassed() || c.unsaved
		set := c.rosters[name].failing()
		if !maps.Equal(set, c.failing[name]) {
			c.setFailing(name, set)
			differs = true
		}
	}
	clear(c.unsettled)
	return differs
}

// setFailing copies the map only once for all changes between two calls of Failing. It needs mu.
func (c *Checker) setFailing(name services.Name, set services.ProbeSet) {
	if !c.ownsFailing {
		next := make(services.Failing, len(c.failing)+1)
		maps.Copy(next, c.failing)
		c.failing, c.ownsFailing = next, true
	}
	c.failing[name] = set
	if len(set) == 0 {
		delete(c.failing, name)
	}
}
