package dataplane

import (
	"net/netip"
	"slices"

	"stillproxy/internal/conditions"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

var sourceAddress = conditions.Define("source-address", conditions.Note)

// subnets returns plan.Host.Subnets.
func (s *Host) subnets(catalog *services.Catalog) (subnets []netip.Prefix) {
	if catalog.Size().Sourced == 0 {
		return nil
	}
	for _, link := range s.Links {
		// An overlay's address may have the mask of the whole pod range.
		if !link.Overlay {
			subnets = append(subnets, link.Addresses...)
		}
	}
	return slices.DeleteFunc(subnets, netip.Prefix.IsSingleIP)
}

// sourceWarnings returns what keeps lists in source_address from working as they are written.
func sourceWarnings(p *plan.Plan, announced []netip.Prefix) (all []conditions.Condition) {
	if p.Catalog.Size().Sourced == 0 {
		return nil
	}
	unanswered := func(a netip.Addr) bool { return p.Host.LeavesUnanswered(a) && !services.InRanges(announced, a) }
	for _, s := range p.Catalog.Services() {
		pool := s.SourceAddress.Pool
		if len(pool) == 0 || !s.ProxiedIn(p.Family) {
			continue
		}
		var warning conditions.Condition
		switch i := slices.IndexFunc(pool, unanswered); {
		case i >= 0:
			warning = sourceAddress.New("this node does not answer for the source address %s, so replies to it may not come back: "+
				"add it to announce.addresses, or to a link", pool[i])
		case !slices.ContainsFunc(pool, p.Family.Has):
			warning = sourceAddress.New("source_address has no %s address, so it is \"node\" in that family: add one", p.Family)
		default:
			continue
		}
		warning.Service = s.Name.String()
		all = append(all, warning)
	}
	return all
}
