// Package counts says how many connections a service has had, from the counters
// of its rules, and how many are open, from conntrack.
package counts

import (
	"context"
	"net/netip"
	"slices"

	"stillproxy/internal/dataplane/iptables"
	"stillproxy/render"
	"stillproxy/route"
	"stillproxy/services"
)

// Source is what is counted.
type Source struct {
	Catalog *services.Catalog
	Totals  *iptables.Totals
	DNSPort uint16 // of built-in DNS, whose queries reach no endpoint
}

func servedIn(family services.Family, list []*services.Service) []*services.Service {
	return slices.DeleteFunc(slices.Clone(list), func(s *services.Service) bool { return !slices.ContainsFunc(s.ClusterIPs, family.Has) })
}

// eachCounter visits the counters of the listed services' chains.
func (src Source) eachCounter(ctx context.Context, list []*services.Service, visit func(*services.Service, render.Pick, iptables.Counters)) error {
	for _, family := range services.Families() {
		var (
			owners []*services.Service
			picks  []render.Pick
			chains []string
		)
		for _, s := range servedIn(family, list) {
			for _, pick := range render.Picks(s) {
				owners, picks, chains = append(owners, s), append(picks, pick), append(chains, pick.Chain)
			}
		}
		if len(chains) == 0 {
			continue
		}
		counters, err := src.Totals.Read(ctx, family, chains)
		if err != nil {
			return err
		}
		for i, pick := range picks {
			visit(owners[i], pick, counters[pick.Chain])
		}
	}
	return nil
}

// eachOpen visits the open connections of all services, in the families of the
// listed ones. For a range of ports, target holds the first.
func (src Source) eachOpen(list []*services.Service, visit func(s *services.Service, target netip.AddrPort)) error {
	host, err := route.Inspect(route.Wanted{Bridge: route.NoBridge})
	if err != nil {
		return err
	}
	doors := doorsOf(src.Catalog, host.Locality("").Addresses)
	for _, family := range services.Families() {
		if len(servedIn(family, list)) == 0 {
			continue
		}
		err := route.EachFlow(family, func(f services.Flow) {
			if f.Closed || f.Dialled.Port() == 53 && f.Target.Port() == src.DNSPort {
				return
			}
			if s, target := doors.find(f); s != nil {
				visit(s, target)
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}
