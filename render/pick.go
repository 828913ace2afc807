package render

import (
	"net/netip"

	"stillproxy/internal/plan"
)

// Picks returns the nat chains that pick an endpoint for a service, which may be nil.
// For each it gives a rule's target by the rule's LastWord. The nat table sees only
// a connection's first packet, so these rules count connections. A rule that only leads on
// to another of these chains has no target.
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
		var add func(prefix string, branch plan.Server, among []plan.Target)
		add = func(prefix string, branch plan.Server, among []plan.Target) {
			picks[w.branchChain(prefix, branch)] = targets
			for name, some := range branchesOf(s.Balance, branch, among) {
				add(prefix, name, some)
			}
		}
		add(prefixService, "", port.Cluster)
		if port.Local != nil {
			add(prefixLocal, "", port.Local.Targets)
		}
	}
	return picks
}
