package services

import (
	"net/netip"
	"slices"
	"strings"
)

// Usable returns the endpoints that take new connections, out of those for which
// among is true: the ready ones, else the backups, else the draining ones,
// else those in maintenance.
//
// Endpoints in failing are left out, unless the service FailsOpen.
func (s *Service) Usable(failing ProbeSet, among func(*Endpoint) bool) []*Endpoint {
	if s.FailsOpen(failing) {
		failing = nil
	}
	var best []*Endpoint
	for i := range s.Endpoints {
		e := &s.Endpoints[i]
		if !s.canServe(e, failing) || !among(e) {
			continue
		}
		switch {
		case best == nil:
			best = append(make([]*Endpoint, 0, len(s.Endpoints)-i), e)
		case e.rank() < best[0].rank():
			best = append(best[:0], e)
		case e.rank() == best[0].rank():
			best = append(best, e)
		}
	}
	return best
}

// Leaving returns the endpoints that keep their open connections although they
// may take no new ones: the healthy ones that are draining or in maintenance.
func (s *Service) Leaving(failing ProbeSet) (leaving []*Endpoint) {
	if s.FailsOpen(failing) {
		failing = nil
	}
	for i := range s.Endpoints {
		if e := &s.Endpoints[i]; (e.State == Draining || e.Maintenance) && s.canServe(e, failing) {
			leaving = append(leaving, e)
		}
	}
	return leaving
}

func (s *Service) canServe(e *Endpoint, failing ProbeSet) bool {
	return e.State != Down && e.Address.IsValid() && !s.fails(e, failing)
}

// AllFail reports whether the service has endpoints that could serve, and
// every one of them is in failing.
func (s *Service) AllFail(failing ProbeSet) bool {
	if len(failing) == 0 {
		return false
	}
	some := false
	for i := range s.Endpoints {
		if e := &s.Endpoints[i]; e.State != Down {
			if !s.fails(e, failing) {
				return false
			}
			some = true
		}
	}
	return some
}

// FailsOpen reports whether every endpoint is in failing and all stay in use,
// since the check may be what is broken.
func (s *Service) FailsOpen(failing ProbeSet) bool {
	if !s.AllFail(failing) {
		return false
	}
	fallback := s.HealthCheck.WhenAllFail
	return fallback == FallbackUse || fallback == "" && !failing[turnedAway]
}

func (s *Service) fails(e *Endpoint, failing ProbeSet) bool {
	if len(failing) == 0 {
		return false
	}
	address, probed := s.ProbeAddress(e)
	return probed && failing[address]
}

func (e *Endpoint) rank() (rank int) {
	switch {
	case e.State == Draining:
		rank = 2
	case e.Backup:
		rank = 1
	}
	if e.Maintenance {
		rank += 3
	}
	return rank
}

// Target is where a connection to one service port can be sent. For a range of
// ports, Address holds the first.
type Target struct {
	Address  netip.AddrPort
	Endpoint *Endpoint
}

// Targets returns the usable endpoints of one port in one family, sorted and
// without repeats. With a Locality it looks only at that node's endpoints.
func (s *Service) Targets(port Port, family Family, failing ProbeSet, only *Locality) []Target {
	fits := func(e *Endpoint) bool {
		_, serves := e.Serves(port)
		return serves && family.Has(e.Address)
	}
	usable := s.Usable(failing, func(e *Endpoint) bool { return fits(e) && (only == nil || only.IsLocal(e)) })
	// Endpoints in maintenance are the last resort of the service, not of one node.
	if only != nil && len(usable) > 0 && usable[0].Maintenance && !s.Usable(failing, fits)[0].Maintenance {
		usable = nil
	}
	targets := make([]Target, len(usable))
	for i, e := range usable {
		number, _ := e.Serves(port)
		targets[i] = Target{netip.AddrPortFrom(e.Address, number), e}
	}
	// A passive check only thins these out: it leaves no port empty, and brings in no backup.
	if len(failing) > 0 && port.Protocol == TCP && s.ChecksPassively() {
		if rest := slices.DeleteFunc(slices.Clone(targets), func(t Target) bool { return failing[t.Address] }); len(rest) > 0 {
			targets = rest
		}
	}
	slices.SortFunc(targets, func(a, b Target) int { return a.Address.Compare(b.Address) })
	return slices.CompactFunc(targets, func(a, b Target) bool { return a.Address == b.Address })
}

// Locality is what decides whether an endpoint is on this node.
type Locality struct {
	NodeName      string
	Addresses     []netip.Addr   // the host's own
	BridgeSubnets []netip.Prefix // where its pods are
	Zone          string         // empty if not known
}

// IsLocal goes by the endpoint's node name, or by its address if it has none.
func (l *Locality) IsLocal(e *Endpoint) bool {
	if e.Node != "" {
		return SameNode(e.Node, l.NodeName)
	}
	return slices.Contains(l.Addresses, e.Address) || InRanges(l.BridgeSubnets, e.Address)
}

// SameNode compares two node names, ignoring letter case. The domain is ignored
// only where one of them has none.
func SameNode(a, b string) bool {
	a, b = strings.TrimSuffix(a, "."), strings.TrimSuffix(b, ".")
	return strings.EqualFold(a, b) || strings.EqualFold(shortName(a), b) || strings.EqualFold(a, shortName(b))
}

func shortName(name string) string {
	short, _, dotted := strings.Cut(name, ".")
	if dotted {
		// Some clusters name nodes by address, and "10" is no host name.
		if _, err := netip.ParseAddr(name); err == nil {
			return name
		}
	}
	return short
}

// InRanges reports whether one of the ranges contains the address.
func InRanges(ranges []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(r netip.Prefix) bool { return r.Contains(addr) })
}

// InSorted reports whether a sorted list has the address.
func InSorted(list []netip.Addr, addr netip.Addr) bool {
	_, found := slices.BinarySearchFunc(list, addr, netip.Addr.Compare)
	return found
}
