package health

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/nudge"
	planning "stillproxy/internal/plan"
	"stillproxy/internal/traffic"
	"stillproxy/services"
)

// A passive check begins with a real connection that failed. This file ties that
// to a service's target and keeps the results, and suspect.go decides.

// Reason says how a target fails. The words are a metric's label.
type Reason string

// The reasons.
const (
	Silent      Reason = "silent"
	Refusing    Reason = "refusing"
	Unreachable Reason = "unreachable"
)

// Finding is a target of a service that failed a passive check.
type Finding struct {
	Service services.Name
	Address netip.AddrPort
	Reason  Reason
}

// Suspect has the endpoint of a failed connection probed. It does not wait for that.
func (c *Checker) Suspect(failure traffic.Event, here services.Locality) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil || !failure.Endpoint.IsValid() {
		return
	}
	if c.listing == nil {
		c.listing = new(services.Listing)
		c.listing.Follow(c.catalog)
	}
	for _, s := range c.listing.Candidates(failure.Dialled, failure.Endpoint) {
		for _, port := range s.Ports {
			if s.PassiveCheck == services.Off || port.Protocol != services.TCP || !answersAt(s, port, failure.Dialled) {
				continue
			}
			switch e, target := targetAt(s, port, failure.Endpoint); {
			case e == nil:
			case s.HealthCheck != nil:
				address, _ := s.ProbeAddress(e)
				c.hurry(c.targets[planOf(s.HealthCheck, address)])
			default:
				c.suspectOf(s.Name, port, target, here).note(failure)
			}
		}
	}
}

// answersAt reports whether a client may have dialled the port. Old kernels do not say what it dialled.
func answersAt(s *services.Service, port services.Port, dialled netip.AddrPort) bool {
	number := dialled.Port()
	return !dialled.IsValid() || number == port.NodePort ||
		port.Port <= number && number <= port.Last() &&
			slices.Contains(slices.Concat(s.ClusterIPs, s.ExternalIPs, s.LoadBalancerIPs), dialled.Addr())
}

// targetAt returns the checked endpoint that serves a port at an address, and its target: for a range, the first port.
func targetAt(s *services.Service, port services.Port, at netip.AddrPort) (*services.Endpoint, netip.AddrPort) {
	for i := range s.Endpoints {
		e := &s.Endpoints[i]
		if e.Address != at.Addr() || e.State == services.Down || e.HealthCheck == services.Off {
			continue
		}
		if first, serves := e.Serves(port); serves && first <= at.Port() && at.Port()-first <= port.Last()-port.Port {
			return e, netip.AddrPortFrom(e.Address, first)
		}
	}
	return nil, netip.AddrPort{}
}

// suspectOf returns the suspect at a target, which may be a new one. It needs mu.
func (c *Checker) suspectOf(name services.Name, port services.Port, target netip.AddrPort, here services.Locality) *suspect {
	s := c.suspects[name][target]
	if s == nil {
		s = &suspect{
			Finding: Finding{Service: name, Address: target},
			span:    port.Last() - port.Port, wake: nudge.New(), failed: map[netip.Addr]failures{},
		}
		if c.suspects[name] == nil {
			c.suspects[name] = map[netip.AddrPort]*suspect{}
		}
		c.suspects[name][target] = s
		c.working.Go(func() { c.follow(s) })
	}
	s.here = here
	return s
}

// siblings returns the targets that would take over a suspect's connections. There are none
// if it is the last of its port, or the last local one under a Local policy. It needs mu.
func (c *Checker) siblings(s *suspect) (others []netip.AddrPort) {
	service := c.catalog.Find(s.Service)
	if service == nil || !service.ChecksPassively() {
		return nil
	}
	for _, port := range service.Ports {
		e, target := targetAt(service, port, s.Address)
		if port.Protocol != services.TCP || target != s.Address {
			continue
		}
		var only *services.Locality
		if planning.PicksLocally(service, port) && s.here.IsLocal(e) {
			only = &s.here
		}
		others = nil
		for _, t := range service.Targets(port, services.FamilyOf(e.Address), nil, only) {
			if t.Address != s.Address && !c.suspects[s.Service][t.Address].isOut() {
				others = append(others, t.Address)
			}
		}
		if others == nil {
			break
		}
	}
	return others
}

// review puts back what a change has left without siblings, or has taken from the service. It needs mu.
func (c *Checker) review(name services.Name) {
	for _, s := range c.suspects[name] {
		if s.out && c.siblings(s) == nil {
			c.setOut(s, false)
		}
	}
}

// setOut takes a suspect out, or puts it back. It needs mu.
func (c *Checker) setOut(s *suspect, out bool) {
	if s.out == out {
		return
	}
	s.out, s.since = out, time.Now()
	set := services.ProbeSet{}
	maps.Copy(set, c.failing[s.Service])
	if out {
		set[s.Address] = true
		c.takenOut++
	} else {
		delete(set, s.Address)
	}
	c.setFailing(s.Service, set)
}

// TakenOut lists the targets that passive checks keep out, in order.
func (c *Checker) TakenOut() (list []Finding) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, name := range slices.SortedFunc(maps.Keys(c.failing), services.Name.Compare) {
		for _, address := range slices.SortedFunc(maps.Keys(c.failing[name]), netip.AddrPort.Compare) {
			if s := c.suspects[name][address]; s.isOut() {
				list = append(list, s.Finding)
			}
		}
	}
	return list
}

// passiveStatus is Status for a service without a health check. It is false for an endpoint that is not out.
func (c *Checker) passiveStatus(service *services.Service, e *services.Endpoint) (status Status, out bool) {
	var causes []string
	for _, target := range service.TCPTargets(e) {
		if s := c.suspects[service.Name][target]; s.isOut() {
			status = Status{State: Down, Since: s.since}
			causes = append(causes, s.cause)
		}
	}
	if causes != nil {
		status.LastError = "passive check: " + strings.Join(slices.Compact(causes), "; ")
	}
	return status, causes != nil
}
