package health

import (
	"net/netip"
	"slices"
	"time"

	"stillproxy/services"
)

// roster lists the probed endpoints of one definition of a service.
type roster struct {
	service *services.Service
	members []member
	passed  bool // its question has had a good answer, now or earlier
}

type member struct {
	*target
	id    netip.AddrPort
	added bool // it joined the service while that was running
}

// idOf tells an endpoint again after its service's check or ports have changed.
func idOf(e *services.Endpoint) netip.AddrPort { return netip.AddrPortFrom(e.Address, e.Port) }

// addRoster ties a service to its targets. old is its roster so far, if it had a check.
func (c *Checker) addRoster(s *services.Service, old *roster, now time.Time) *roster {
	running := c.catalog.Find(s.Name)
	before := earlierMembers(running, old)
	r := &roster{service: s, members: make([]member, 0, len(s.Endpoints))}
	_, r.passed = c.passed[r.question()]
	delete(c.passed, r.question())
	for i := range s.Endpoints {
		e := &s.Endpoints[i]
		address, probed := s.ProbeAddress(e)
		if !probed || e.State == services.Down {
			continue
		}
		was, known := before[idOf(e)]
		p := planOf(s.HealthCheck, address)
		t := c.targets[p]
		if t == nil {
			t = newTarget(p, now)
			if was.target != nil {
				// An edit to the check must not bring back the dead.
				t.standing = was.standing
			}
			c.targets[p] = t
		}
		t.rosters[r] = true
		r.members = append(r.members, member{t, idOf(e), was.added || running != nil && !known})
	}
	c.unsettled[r] = true
	return r
}

// earlierMembers returns the endpoints that could serve before a change. Those
// that were not probed have no target.
func earlierMembers(running *services.Service, old *roster) map[netip.AddrPort]member {
	if running == nil {
		return nil
	}
	before := make(map[netip.AddrPort]member, len(running.Endpoints))
	for i := range running.Endpoints {
		if e := &running.Endpoints[i]; e.State != services.Down {
			before[idOf(e)] = member{}
		}
	}
	if old != nil {
		for _, m := range old.members {
			before[m.id] = m
		}
	}
	return before
}

// removeRoster lets go of a roster, and of the targets that no other one needs.
func (c *Checker) removeRoster(r *roster, now time.Time) {
	c.unsettled[r] = true
	for _, m := range r.members {
		delete(m.rosters, r)
		if len(m.rosters) > 0 {
			continue
		}
		delete(c.targets, m.plan)
		m.timer.Stop()
		if m.State == Down {
			c.memory[m.subject] = remembered{m.standing, now}
		}
	}
}

// begin gives the new targets of the rosters what is remembered of them, and starts their
// timers: at once where an endpoint waits for the result, and the others evenly over their interval.
func (c *Checker) begin(rosters []*roster, now time.Time) {
	c.forgetOld(now)
	var urgent, others []*target
	seen := map[*target]bool{}
	for _, r := range rosters {
		for i := range r.members {
			m := &r.members[i]
			switch was, known := c.memory[m.subject]; {
			case !known || m.State != Unknown:
			case was.State == Waiting:
				m.added = true
			default:
				m.standing = was.standing
			}
			if m.timer != nil || seen[m.target] {
				continue
			}
			seen[m.target] = true
			if m.want != "" && m.State == Up {
				// It was up in an earlier run or under another check, and may be a replica now.
				m.standing = standing{Status: Status{Since: now}}
			}
			if m.unproven() || m.added && len(urgent) < maxUrgent {
				urgent = append(urgent, m.target)
			} else {
				others = append(others, m.target)
			}
		}
	}
	for t := range seen {
		delete(c.memory, t.subject)
	}
	for _, t := range urgent {
		c.schedule(t, now)
	}
	for i, t := range others {
		offset := t.interval / time.Duration(len(others)) * time.Duration(i)
		c.schedule(t, now.Add(offset.Truncate(startStep)))
	}
}

// unproven reports whether the expected reply has yet to tell a primary from a replica.
func (m member) unproven() bool { return m.want != "" && m.State == Unknown }

// undecided reports whether the service has no endpoint to use only because first replies are awaited.
func (r *roster) undecided() bool {
	return slices.ContainsFunc(r.members, member.unproven) && !r.has(Up)
}

// awaitsReplies reports whether rules written now would refuse clients, or move those of an endpoint that was in use.
func (r *roster) awaitsReplies() bool {
	return r.undecided() || slices.ContainsFunc(r.members, func(m member) bool { return m.unproven() && !m.added })
}

func (r *roster) has(state State) bool {
	return slices.ContainsFunc(r.members, func(m member) bool { return m.State == state })
}

// failing returns the addresses that must get no new connections; nil for none.
func (r *roster) failing() services.ProbeSet {
	if r == nil {
		return nil
	}
	anotherUp := r.has(Up)
	// While the service refuses connections, one more replica must not get them all.
	fallback := r.service.HealthCheck.WhenAllFail
	turnedAway := !anotherUp && fallback != services.FallbackUse && (r.turnedAway() || r.undecided())
	refuses := turnedAway || !anotherUp && r.has(Down) && fallback == services.FallbackRefuse
	var set services.ProbeSet
	for _, m := range r.members {
		// After a restart no member is added, but one without a status is new to a check that has passed.
		waits := m.unproven() || m.added && anotherUp || refuses && (m.added || r.passed)
		if m.State == Down || m.State == Unknown && waits {
			if set == nil {
				set = services.ProbeSet{}
			}
			set[m.address] = true
			if m.State == Unknown && r.service.ClosesConnections() {
				set.MarkWaiting(m.address)
			}
		}
	}
	if turnedAway {
		set.MarkTurnedAway()
	}
	return set
}
