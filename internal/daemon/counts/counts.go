// Package counts says how many connections a service has had, from the counters
// of its rules, and how many are open, from conntrack.
package counts

import (
	"net/netip"
	"slices"

	"stillproxy/internal/dataplane"
	"stillproxy/internal/netfilter"
	"stillproxy/services"
)

// Source is what is counted.
type Source struct {
	Catalog *services.Catalog
	Rules   dataplane.Serving
}

// eachOpen visits the open connections of all services, in the families of the
// listed ones. For a range of ports, target holds the first.
func (src Source) eachOpen(list []*services.Service, visit func(service services.Name, target netip.AddrPort)) error {
	for _, rules := range src.Rules {
		if !slices.ContainsFunc(list, func(s *services.Service) bool { return s.ProxiedIn(rules.Family) }) {
			continue
		}
		index := rules.Index()
		err := netfilter.EachFlow(rules.Family, func(c services.Flow) {
			if name, target, found := index.Owner(c); found && !c.Closed {
				visit(name, target)
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}
