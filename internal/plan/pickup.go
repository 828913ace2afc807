package plan

import (
	"slices"

	"stillproxy/services"
)

// Strays returns the endpoints whose replies to clients must not pass without a
// conntrack entry. They are in order, and do not overlap.
//
// A node that takes an address over picks up an open connection at the client's
// next packet. A reply that comes before it would reach the client untranslated
// and draw a reset, and its own entry would take the ports that the connection needs.
// Dropped, it is sent again. The same goes for a reply to one of Host.Floating.
func (p *Plan) Strays() (list []Socket) {
	if p.Catalog.Size().Portable == 0 {
		return nil
	}
	var all []Socket
	for _, s := range p.Catalog.Services() {
		all = append(all, p.straysOf(s)...)
	}
	slices.SortFunc(all, Socket.Compare)
	for _, at := range all {
		if last := len(list) - 1; last >= 0 && list[last].Address == at.Address && list[last].covers(at.First) {
			list[last].Last = max(list[last].Last, at.Last)
		} else {
			list = append(list, at)
		}
	}
	return list
}

// straysOf takes nil too. Health is left out: the last holder may have seen it differently.
func (p *Plan) straysOf(s *services.Service) (list []Socket) {
	if s == nil || !s.Portable() || !s.SourceAddress.Client || !s.ProxiedIn(p.Family) {
		return nil
	}
	for _, port := range s.Ports {
		for _, e := range s.Endpoints {
			first, serves := e.Serves(port)
			if serves && port.Protocol == services.TCP && p.Family.Has(e.Address) {
				list = append(list, Socket{e.Address, services.TCP, first, first + port.Last() - port.Port})
			}
		}
	}
	return list
}

// StraysChanged reports whether Strays or Host.Floating may differ. It costs as much as the change.
func (d Delta) StraysChanged() bool {
	differs := func(c services.Change) bool { return !slices.Equal(d.From.straysOf(c.Before), d.To.straysOf(c.After)) }
	return d.From == nil || !slices.Equal(d.From.Host.Floating, d.To.Host.Floating) ||
		slices.ContainsFunc(d.To.Catalog.ChangesSince(d.From.Catalog), differs)
}
