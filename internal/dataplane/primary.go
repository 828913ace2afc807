package dataplane

import (
	"net/netip"
	"slices"

	"stillproxy/internal/conditions"
	"stillproxy/route"
	"stillproxy/services"
)

var primaryAddress = conditions.Define("nodeport-address", conditions.Note)

// findPrimary adds to the ranges of node ports one address per family: this Node's, else
// the default route's source. As with kube-proxy, a family that is left with no range has no limit.
func (s *Host) findPrimary() {
	for _, family := range services.Families() {
		wayOut := s.LookUp(route.Query{To: route.FarAway[family]})
		candidates := []netip.Addr{s.node.Address, s.node.SecondAddress, wayOut.Source}
		i := slices.IndexFunc(candidates, func(a netip.Addr) bool { return family.Has(a) && a.IsGlobalUnicast() })
		if i < 0 {
			continue
		}
		primary := candidates[i]
		s.NodePortRanges = append(slices.Clip(s.NodePortRanges), netip.PrefixFrom(primary, primary.BitLen()))
		if !slices.Contains(s.Locality.Addresses, primary) {
			s.warn(primaryAddress, "%s node ports do not answer at the primary address %s, as this host does not have it: "+
				"check node_name, or give nodeport_addresses a range", family, primary)
		}
	}
	const why = ", as this host has no Node in the sources and no default route: give nodeport_addresses a range"
	switch {
	case len(s.NodePortRanges) == 0:
		s.warn(primaryAddress, "node ports answer at every address"+why)
	case !slices.ContainsFunc(s.NodePortRanges, func(r netip.Prefix) bool { return !r.Addr().IsLoopback() }):
		s.warn(primaryAddress, "node ports answer at no address"+why)
	}
}
