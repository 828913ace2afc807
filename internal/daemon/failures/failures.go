// Package failures remembers the real connections that have lately failed, and
// tells at which service ports none gets through.
package failures

import (
	"cmp"
	"net/netip"
	"slices"
	"sync"
	"time"

	"stillproxy/internal/plan"
	"stillproxy/internal/traffic"
	"stillproxy/services"
)

const (
	// lasting tells an outage from a lost packet or a restart.
	lasting = 1500 * time.Millisecond
	// mixed is how long answers must stay away once some came between the failures.
	mixed = 10 * time.Second
	// A failure counts for hold, or for longer where clients are rare. It is forgotten after memory.
	hold, memory = 8 * time.Second, 70 * time.Second
	// enough failing endpoints stand for all of a port's.
	enough = 3

	maxWays, maxClients = 4096, 4
)

// Way is an address that clients dial, and the endpoint that they get. Either may be unknown.
type Way struct{ Dialled, Endpoint netip.AddrPort }

// Streak is the failures of one way.
type Streak struct {
	Way
	Kind    traffic.Kind // of the latest
	Clients []netip.Addr // the latest few

	first, last time.Time
	gap         time.Duration   // between the last two
	owners      []services.Name // the services that led the way at the last review
}

// Port is a service port at which connections fail.
type Port struct {
	Service services.Name
	*plan.Port
	Streaks []Streak
	// Dark means that none gets through.
	Dark bool
}

// Ledger holds the streaks. The zero Ledger is ready.
type Ledger struct {
	mu     sync.Mutex
	events []traffic.Event

	streaks  map[Way]*Streak
	listings [2]services.Listing // by family
}

// Add notes a failure. Any goroutine may call it, and it never waits for Review.
func (l *Ledger) Add(e traffic.Event) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.events) < maxWays {
		l.events = append(l.events, e)
	}
}

func (l *Ledger) takeEvents() {
	l.mu.Lock()
	events := l.events
	l.events = nil
	l.mu.Unlock()
	if l.streaks == nil {
		l.streaks = map[Way]*Streak{}
	}
	for _, e := range events {
		way := Way{e.Dialled, e.Endpoint}
		s := l.streaks[way]
		if s == nil && len(l.streaks) == maxWays {
			continue
		} else if s == nil {
			s = &Streak{Way: way, first: e.Time, last: e.Time}
			l.streaks[way] = s
		}
		s.Kind, s.gap, s.last = e.Kind, e.Time.Sub(s.last), e.Time
		// A client that is dropped soon tries again. Port scans that meet a firewall must not add up.
		if s.gap > hold && (e.Kind == traffic.Dropped || e.Kind == traffic.Untracked) {
			s.first, s.gap = e.Time, 0
		}
		if client := e.Client.Addr(); !slices.Contains(s.Clients, client) {
			s.Clients = append([]netip.Addr{client}, s.Clients[:min(len(s.Clients), maxClients-1)]...)
		}
	}
}

// Review returns the ports at which connections fail now, by service. A way that
// the plans no longer have, as to an endpoint that was taken out, is forgotten.
func (l *Ledger) Review(now time.Time, plans []*plan.Plan, lastAnswer func(netip.AddrPort) time.Time) (ports []Port) {
	l.takeEvents()
	byService := map[services.Name][]*Streak{}
	for _, s := range l.streaks {
		quiet := now.Sub(s.last)
		if quiet < memory && (quiet < lasting || !lastAnswer(s.Endpoint).After(s.last)) {
			if s.owners == nil {
				s.owners = l.candidates(s.Way, plans)
			}
			for _, name := range slices.Compact(s.owners) {
				byService[name] = append(byService[name], s)
			}
			s.owners = nil
		}
	}
	clear(l.streaks)
	for name, streaks := range byService {
		slices.SortFunc(streaks, func(a, b *Streak) int {
			return cmp.Or(a.Dialled.Compare(b.Dialled), a.Endpoint.Compare(b.Endpoint))
		})
		for _, p := range plans {
			service := p.Service(p.Catalog.Find(name))
			for i := 0; service != nil && i < len(service.Ports); i++ {
				port := Port{Service: name, Port: &service.Ports[i]}
				for _, s := range streaks {
					if !s.through(p, port.Port) {
						continue
					}
					l.streaks[s.Way], s.owners = s, append(s.owners, name)
					if now.Sub(s.last) < max(hold, 2*s.gap) {
						port.Streaks = append(port.Streaks, *s)
					}
				}
				if len(port.Streaks) > 0 {
					port.Dark = port.dark(lastAnswer)
					ports = append(ports, port)
				}
			}
		}
	}
	slices.SortStableFunc(ports, func(a, b Port) int { return a.Service.Compare(b.Service) })
	return ports
}

// candidates names the services that may lead a new way.
func (l *Ledger) candidates(way Way, plans []*plan.Plan) (names []services.Name) {
	for _, p := range plans {
		if p.Family.Has(cmp.Or(way.Endpoint, way.Dialled).Addr()) {
			listing := &l.listings[p.Family]
			listing.Follow(p.Catalog)
			for _, s := range listing.Candidates(way.Dialled, way.Endpoint) {
				names = append(names, s.Name)
			}
		}
	}
	return names
}

// through reports whether the port still leads the way.
func (s *Streak) through(p *plan.Plan, port *plan.Port) bool {
	covers := func(socket plan.Socket, at netip.AddrPort) bool {
		here := socket.Address == at.Addr() || !socket.Address.IsValid() && p.Host.AnswersNodePortsAt(at.Addr())
		return here && socket.Protocol == services.TCP && socket.First <= at.Port() && at.Port() <= socket.Last
	}
	dialled := func(f plan.Frontend) bool {
		// A program of the host may have taken the address on purpose, as NodeLocal DNSCache does.
		return covers(f.Socket, s.Dialled) && (s.Kind != traffic.Untracked || !p.Host.Owns(f.Address))
	}
	return (!s.Dialled.IsValid() || slices.ContainsFunc(port.Frontends, dialled)) &&
		(!s.Endpoint.IsValid() || slices.ContainsFunc(port.Targets(), func(t plan.Target) bool { return covers(port.SocketOf(t), s.Endpoint) }))
}

// Lasts reports whether the way has failed for longer than a passing fault explains.
func (s *Streak) Lasts() bool { return s.last.Sub(s.first) >= lasting }

func (p *Port) dark(lastAnswer func(netip.AddrPort) time.Time) bool {
	var answered, since, last time.Time
	for _, t := range p.Targets() {
		for next := range int(p.Span) + 1 {
			answered = later(answered, lastAnswer(netip.AddrPortFrom(t.Address.Addr(), t.Address.Port()+uint16(next))))
		}
	}
	failed := map[netip.AddrPort]bool{}
	for _, s := range p.Streaks {
		began := s.first
		if answered.After(began) {
			began = answered.Add(mixed)
		}
		if since.IsZero() || began.Before(since) {
			since = began
		}
		last, failed[s.Endpoint] = later(last, s.last), true
	}
	needed := min(enough, len(p.Cluster))
	if p.Local != nil && len(p.Local.Targets) > 0 {
		needed = min(needed, len(p.Local.Targets))
	}
	// What fails before it has an endpoint fails for all of them.
	return last.Sub(since) >= lasting && (len(failed) >= needed || failed[netip.AddrPort{}])
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
