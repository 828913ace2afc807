package plan

import (
	"cmp"
	"slices"

	"stillproxy/services"
)

// Strays returns the endpoints whose replies to clients must not pass without a
// conntrack entry.
//
// A node that takes an address over picks up an open connection at the client's
// next packet. A reply that comes before it would reach the client untranslated
// and draw a reset, and its own entry would take the ports that the connection needs.
// Dropped, it is sent again. The same goes for a reply to one of Host.Floating.
func (p *Plan) Strays() (list []Socket) {
	if p.Catalog.Size().Portable == 0 {
		return nil
	}
	for _, s := range p.Catalog.Services() {
		if !s.Portable() || !s.SourceAddress.Client || !s.ProxiedIn(p.Family) {
			continue
		}
		// Health is left out: the last holder may have seen it differently.
		for _, port := range s.Ports {
			for i := range s.Endpoints {
				e := &s.Endpoints[i]
				first, serves := e.Serves(port)
				if serves && port.Protocol == services.TCP && p.Family.Has(e.Address) {
					list = append(list, Socket{e.Address, services.TCP, first, first + port.Last() - port.Port})
				}
			}
		}
	}
	slices.SortFunc(list, func(a, b Socket) int { return cmp.Or(a.Compare(b), cmp.Compare(a.Last, b.Last)) })
	return slices.Compact(list)
}
