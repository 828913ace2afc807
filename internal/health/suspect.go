package health

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"stillproxy/internal/nudge"
	"stillproxy/internal/traffic"
	"stillproxy/services"
)

const (
	// Two probes of quickTimeout end well before a waiting client's third SYN, which leaves at 3 s on old kernels.
	quickTimeout = 400 * time.Millisecond
	// answerWait is how long to look out for an answer to another client. The kernel reports one in a second.
	answerWait = 1500 * time.Millisecond
	witnesses  = 3
	// crowd is how many clients must fail in a row before it no longer matters that all are new to the target.
	crowd      = 16
	maxClients = 256

	// maxExams, and the rest that each takes, bound the cost of a flood of failures.
	maxExams    = 128
	restIfAlive = time.Second
	restIfKept  = 3 * time.Second
	suspectLife = time.Minute

	returnInterval = 2 * time.Second
	returnRise     = 2
	// longestOut gives real clients another try, as a firewall may hide a recovery from the node.
	longestOut = 5 * time.Minute
)

// suspect is a target of one service at which real connections have failed. mu guards it.
type suspect struct {
	Finding
	span uint16 // further ports of a range
	here services.Locality
	wake nudge.Chan
	// failed has each client's failures since the target last passed a probe, and latest the last of any.
	failed map[netip.Addr]failures
	latest time.Time

	out   bool
	since time.Time
	cause string
}

type failures struct{ first, last time.Time }

func (s *suspect) isOut() bool { return s != nil && s.out }

func (s *suspect) note(failure traffic.Event) {
	s.latest = failure.Time
	if failure.Kind == traffic.Unanswered {
		// The first SYN was lost a second ago. Half of that allows for reports that come late.
		s.latest = s.latest.Add(-time.Second / 2)
	}
	client := failure.Client.Addr()
	if earlier, known := s.failed[client]; known {
		s.failed[client] = failures{earlier.first, s.latest}
	} else if len(s.failed) < maxClients {
		s.failed[client] = failures{s.latest, s.latest}
	}
	s.wake.Send()
}

// follow examines a suspect after each failure, until there are no more.
func (c *Checker) follow(s *suspect) {
	var port sourcePort
	for c.awaitFailure(s) && c.exams.Acquire(c.ctx, 1) == nil {
		c.pause(c.examine(s, &port))
		c.exams.Release(1)
		c.awaitReturn(s, &port)
	}
}

// awaitFailure forgets the suspect if none comes.
func (c *Checker) awaitFailure(s *suspect) bool {
	select {
	case <-s.wake:
		return true
	case <-c.ctx.Done():
		return false
	case <-time.After(suspectLife):
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.suspects[s.Service], s.Address)
	if len(c.suspects[s.Service]) == 0 {
		delete(c.suspects, s.Service)
	}
	return false
}

// examine takes a suspect out if it fails two probes, answers no client, and a sibling passes
// the same probe. Without that witness the fault may be the node's, or a firewall's in front of all.
// It returns how long to leave the suspect alone.
func (c *Checker) examine(s *suspect, port *sourcePort) (rest time.Duration) {
	c.mu.Lock()
	began, failedAt, siblings := time.Now(), s.latest, c.siblings(s)
	c.mu.Unlock()

	var passed []netip.AddrPort
	err := c.knock(s, s.Address, quickTimeout, port)
	if err != nil {
		passed, err = c.knockBeside(s, siblings, port)
	}
	dead := err != nil && !errors.Is(err, errShortage) && !c.servesClients(s, failedAt, began.Add(answerWait))

	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil {
		clear(s.failed)
		return restIfAlive
	}
	if !dead || c.ctx.Err() != nil {
		return restIfKept
	}
	s.Reason, s.cause = describe(s.Address, err)
	// The service may have changed meanwhile.
	if !slices.ContainsFunc(c.siblings(s), func(t netip.AddrPort) bool { return slices.Contains(passed, t) }) {
		return restIfKept
	}
	c.setOut(s, true)
	c.working.Go(c.onChange)
	return 0
}

func describe(target netip.AddrPort, err error) (Reason, string) {
	reason := Unreachable
	switch {
	case errors.Is(err, errSilent):
		reason, err = Silent, errSilent
	case errors.Is(err, syscall.ECONNREFUSED):
		reason = Refusing
	}
	return reason, fmt.Sprintf("port %d: %v", target.Port(), err)
}

// knock probes a suspect or one of its siblings.
func (c *Checker) knock(s *suspect, target netip.AddrPort, timeout time.Duration, port *sourcePort) error {
	err := c.probe(c.ctx, plan{subject: subject{kind: services.ProbeTCP, address: target}, pace: pace{timeout: timeout}}, port)
	// In a range most ports are closed most of the time, so a refusal is a sign of life.
	if s.span > 0 && errors.Is(err, syscall.ECONNREFUSED) {
		return nil
	}
	return err
}

// knockBeside probes a suspect and a few of its siblings at one moment, and returns those of them that pass.
func (c *Checker) knockBeside(s *suspect, siblings []netip.AddrPort, port *sourcePort) (passed []netip.AddrPort, err error) {
	rand.Shuffle(len(siblings), func(i, j int) { siblings[i], siblings[j] = siblings[j], siblings[i] })
	passed = siblings[:min(len(siblings), witnesses)]
	var probes sync.WaitGroup
	for i, sibling := range passed {
		probes.Go(func() {
			if c.knock(s, sibling, quickTimeout, new(sourcePort)) != nil {
				passed[i] = netip.AddrPort{}
			}
		})
	}
	err = c.knock(s, s.Address, quickTimeout, port)
	probes.Wait()
	return passed, err
}

// servesClients reports whether a suspect that fails the node's probe may be alive for others, as
// behind a network policy. While a client that it has answered is yet to fail, that waits for the deadline.
func (c *Checker) servesClients(s *suspect, failedAt, deadline time.Time) bool {
	table := c.clients.table(services.FamilyOf(s.Address.Addr()))
	served := table.servedAt(s.Address, s.span)
	yetToFail := maps.Clone(served)
	for {
		lastAnswer := c.clients.lastAnswer(s.Address, s.span)
		lost, strangers := 0, 0
		c.mu.Lock()
		for client, failed := range s.failed {
			known := false
			for _, source := range table.sourcesOf(client) {
				known = known || served[source]
				if !lastAnswer.After(failed.last) { // Or else that answer may have been to this client.
					delete(yetToFail, source)
				}
			}
			switch {
			case lastAnswer.After(failed.first): // It failed while others were served, so it is blocked.
			case known:
				lost++
			default:
				strangers++
			}
		}
		c.mu.Unlock()
		switch {
		case lastAnswer.After(failedAt):
			return true
		case len(yetToFail) == 0:
			return false
		case time.Now().After(deadline) || !c.pause(startStep):
			// Clients that never got through say nothing of what the others would meet.
			return lost == 0 && strangers < crowd
		}
	}
}

// awaitReturn probes a suspect for as long as it is out.
func (c *Checker) awaitReturn(s *suspect, port *sourcePort) {
	for good := 0; c.staysOut(s, good) && c.pause(returnInterval); {
		good++
		if c.slots.silentAndDown.Acquire(c.ctx, 1) != nil {
			return
		}
		if c.knock(s, s.Address, time.Second, port) != nil {
			good = 0
		}
		c.slots.silentAndDown.Release(1)
	}
}

// staysOut puts a suspect back after enough good probes in a row, when it has answered
// a client after all, as through another service, or when its time is up.
func (c *Checker) staysOut(s *suspect, good int) bool {
	lastAnswer := c.clients.lastAnswer(s.Address, s.span)
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.out && (good >= returnRise || lastAnswer.After(s.since) || time.Since(s.since) > longestOut) {
		clear(s.failed)
		s.wake.Clear()
		c.setOut(s, false)
		c.working.Go(c.onChange)
	}
	return s.out
}

// pause is false if the checker was closed meanwhile.
func (c *Checker) pause(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-c.ctx.Done():
		return false
	}
}
