package render

import (
	"net/netip"

	"stillproxy/internal/plan"
)

// Picks returns the nat chains that pick an endpoint for a service, which may be nil.
// For each it gives a rule's target by the rule's LastWord. The nat table sees only
// a connection's first packet, so these rules count connections.
func Picks(s *plan.Service) map[string]map[string]netip.AddrPort {
	if s == nil {
		return nil
	}
	picks, w := map[string]map[string]netip.AddrPort{}, portWriter{service: s}
	for _, port := range s.Ports {
		w.turnTo(&port)
		targets := map[string]netip.AddrPort{}
		for _, t := range port.Targets() {
			targets[LastWord(w.sendTo(t))] = t.Address
		}
		picks[prefixService+w.hash] = targets
		if port.Local != nil {
			picks[prefixLocal+w.hash] = targets
		}
	}
	return picks
}
