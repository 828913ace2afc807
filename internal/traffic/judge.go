package traffic

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

const (
	// round is how often samples are read while there are any. Each waits one round for its answer.
	round = 100 * time.Millisecond
	// memory is how long a sample can explain another.
	memory = 2 * time.Second
)

// finder returns the connection of a packet, or unix.ENOENT.
type finder func(from, to netip.AddrPort) (services.Flow, error)

// judge turns samples into events. It is for one goroutine.
type judge struct {
	*Watcher
	find finder

	fresh, waiting []*packet // of this round, and of the last
	checked        bool      // fresh holds a SYN-ACK, whose entry must be found
	// lost holds the SYNs that had no conntrack entry in the last round. A reset removes
	// an entry too, so they wait for its sample.
	lost []*packet
	// reset holds when an endpoint last sent one, or a client sent one to a service.
	reset map[netip.AddrPort]time.Time
	// blind is when a missing entry last proved nothing, as when samples of resets were left out.
	blind  time.Time
	resets int // since the last tidying
	tidied time.Time
	// first holds recent SYNs by sequence number, to tell what a refused client dialled.
	first map[uint32]*packet

	indexes   [2]*plan.Index
	restUntil time.Time // no index is built before then
}

func newJudge(w *Watcher, find finder) *judge {
	return &judge{
		Watcher: w, find: find,
		reset: map[netip.AddrPort]time.Time{}, first: map[uint32]*packet{},
	}
}

func (j *judge) idle() bool { return len(j.waiting)+len(j.lost) == 0 }

func (j *judge) take(p *packet) {
	switch p.sample {
	case plan.SampleAccepted:
		j.noteAnswer(p.from, p.seen)
		to := p.to.Addr()
		if served, _ := j.served(p); served != nil && !served.Host.Owns(to) && !slices.Contains(served.Host.Floating, to) {
			j.noteAnswer(anyPort(p.from.Addr()), p.seen)
		}
		if !j.checked {
			j.fresh, j.checked = append(j.fresh, p), true
		}
	case plan.SampleFirst:
		j.first[p.sequence], j.fresh = p, append(j.fresh, p)
	case plan.SampleAborted:
		j.noteReset(p.to, p.seen)
	case plan.SampleReset:
		j.noteReset(p.from, p.seen)
		fallthrough
	default:
		j.fresh = append(j.fresh, p)
	}
}

func (j *judge) noteReset(at netip.AddrPort, now time.Time) {
	j.reset[at] = now
	j.resets++
	if j.resets > plan.MaxFailureSamples/2 {
		j.blind = now
	}
}

// endRound follows the taking of all that is queued.
func (j *judge) endRound(now time.Time) {
	for _, p := range j.lost {
		j.judgeLost(p)
	}
	j.lost = nil
	for _, p := range j.waiting {
		j.lookUp(p)
	}
	j.fresh, j.waiting, j.checked = nil, j.fresh, false
	if now.Sub(j.tidied) > time.Second {
		j.tidied, j.resets = now, 0
		maps.DeleteFunc(j.reset, func(_ netip.AddrPort, at time.Time) bool { return now.Sub(at) > 2*memory })
		maps.DeleteFunc(j.first, func(_ uint32, p *packet) bool { return now.Sub(p.seen) > memory })
		j.forgetAnswers(now)
	}
}

// lookUp asks conntrack what has become of a sample's connection.
func (j *judge) lookUp(p *packet) {
	if p.sample == plan.SampleUntracked {
		j.lost = append(j.lost, p)
		return
	}
	flow, err := j.find(p.from, p.to)
	gone := errors.Is(err, unix.ENOENT)
	switch {
	case gone && p.sample == plan.SampleFirst:
		j.lost = append(j.lost, p)
	case gone && p.sample == plan.SampleReset:
		// Conntrack keeps the entry if the endpoint had answered first, as when a client provokes a reset.
		e := Event{Kind: Refused, Time: p.seen, Client: p.to, Endpoint: p.from}
		if first := j.first[p.sequence]; first != nil {
			e.Client, e.Dialled = first.from, first.to
		}
		j.publish(e)
	case gone && p.sample == plan.SampleAccepted:
		// It has an entry, so that is in a conntrack zone of another program's, where we do not look.
		j.blind = p.seen
	case err == nil && p.sample == plan.SampleFirst && flow.Accepted && flow.Target != flow.Dialled:
		// Another program's chain, such as Calico's, may accept the SYN-ACK before ours logs it.
		j.noteAnswer(flow.Target, p.seen)
	case err != nil || !flow.Unanswered:
	case p.sample == plan.SampleResent || p.noWay:
		j.reportFlow(Unanswered, p, flow)
	case p.sample == plan.SampleUnreachable:
		j.reportFlow(Refused, p, flow)
	}
}

// reportFlow leaves out what other programs translate, such as Docker's published ports.
func (j *judge) reportFlow(kind Kind, p *packet, flow services.Flow) {
	served, _ := j.served(p)
	if served != nil && (flow.Mark&served.Host.Mark() != 0 || services.InRanges(served.Host.ServiceRanges, flow.Dialled.Addr())) {
		j.publish(Event{Kind: kind, Time: p.seen, Client: flow.Client, Dialled: flow.Dialled, Endpoint: flow.Target, Source: flow.Source})
	}
}

// judgeLost reports a SYN without an entry, if it should have reached an endpoint.
func (j *judge) judgeLost(p *packet) {
	targets := j.targetsOf(p)
	e := Event{Kind: Dropped, Time: p.seen, Client: p.from, Dialled: p.to}
	recent := func(at time.Time) bool { return p.seen.Sub(at) < memory }
	wasReset := func(at netip.AddrPort) bool { return recent(j.reset[at]) }
	switch {
	case len(targets) == 0:
		return
	case p.sample == plan.SampleUntracked:
		e.Kind = Untracked
	case recent(j.blind) || wasReset(p.to) || slices.ContainsFunc(targets, wasReset):
		return
	case len(targets) == 1:
		e.Endpoint = targets[0]
	}
	j.publish(e)
}

// targetsOf returns where the rules may have sent a SYN, or nothing if that is not certain.
func (j *judge) targetsOf(p *packet) []netip.AddrPort {
	served, since := j.served(p)
	if served == nil || p.seen.Sub(since) < 2*round {
		return nil
	}
	index, began := &j.indexes[served.Family], time.Now()
	if *index == nil || (*index).Plan != served {
		if began.Before(j.restUntil) {
			return nil
		}
		// The first question builds the index, which costs as much as the catalog.
		*index = served.Index()
		defer func() { j.restUntil = time.Now().Add(50 * time.Since(began)) }()
	}
	return (*index).Translations(services.Flow{Protocol: services.TCP, Client: p.from, Dialled: p.to})
}
