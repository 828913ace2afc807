package dataplane

import (
	"fmt"
	"net/netip"
	"slices"

	"stillproxy/services"
)

// elsewhere holds, by family, an address that only a default route leads to.
// It is looked up in the routing table, and nothing is sent to it.
var elsewhere = []netip.Addr{netip.MustParseAddr("203.0.113.1"), netip.MustParseAddr("2001:db8:ffff::1")}

// findPrimary adds to the ranges of node ports one address per family: this Node's, else
// the default route's source. As with kube-proxy, a family that is left with no range has no limit.
func (s *Host) findPrimary() error {
	hops, err := s.Net.Hops(elsewhere)
	if err != nil {
		return err
	}
	for _, family := range services.Families() {
		candidates := []netip.Addr{s.node.Address, s.node.SecondAddress, hops[elsewhere[family]].Source}
		i := slices.IndexFunc(candidates, func(a netip.Addr) bool { return family.Has(a) && a.IsGlobalUnicast() })
		if i < 0 {
			continue
		}
		primary := candidates[i]
		s.NodePortRanges = append(slices.Clip(s.NodePortRanges), netip.PrefixFrom(primary, primary.BitLen()))
		if !slices.Contains(s.Locality.Addresses, primary) {
			s.Warnings = append(s.Warnings, fmt.Sprintf("%s node ports do not answer at the primary address %s, as this host does not have it: check node_name, or give nodeport_addresses a range", family, primary))
		}
	}
	const why = ", as this host has no Node in the sources and no default route: give nodeport_addresses a range"
	switch {
	case len(s.NodePortRanges) == 0:
		s.Warnings = append(s.Warnings, "node ports answer at every address"+why)
	case !slices.ContainsFunc(s.NodePortRanges, func(r netip.Prefix) bool { return !r.Addr().IsLoopback() }):
		s.Warnings = append(s.Warnings, "node ports answer at no address"+why)
	}
	return nil
}
