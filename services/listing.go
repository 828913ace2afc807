package services

import (
	"net/netip"
	"slices"
)

// Listing finds the services that an address belongs to. It follows a catalog at
// the cost of each change. The zero value is empty.
type Listing struct {
	catalog *Catalog
	// at has an address with port 0, and a node port with no address. Each list is sorted by name.
	at map[netip.AddrPort][]*Service
}

// Follow brings the listing up to date.
func (l *Listing) Follow(catalog *Catalog) {
	if l.at == nil {
		l.at = map[netip.AddrPort][]*Service{}
	}
	for _, change := range catalog.ChangesSince(l.catalog) {
		search := func(key netip.AddrPort) (int, bool) {
			return slices.BinarySearchFunc(l.at[key], change.Name, func(s *Service, name Name) int { return s.Name.Compare(name) })
		}
		for _, key := range change.Before.listedAt() {
			if i, found := search(key); found {
				l.at[key] = slices.Delete(l.at[key], i, i+1)
			}
			if len(l.at[key]) == 0 {
				delete(l.at, key)
			}
		}
		for _, key := range change.After.listedAt() {
			if i, found := search(key); !found {
				l.at[key] = slices.Insert(l.at[key], i, change.After)
			}
		}
	}
	l.catalog = catalog
}

func (s *Service) listedAt() (keys []netip.AddrPort) {
	if s == nil {
		return nil
	}
	for _, addr := range slices.Concat(s.ClusterIPs, s.ExternalIPs, s.LoadBalancerIPs) {
		keys = append(keys, netip.AddrPortFrom(addr, 0))
	}
	for _, e := range s.Endpoints {
		keys = append(keys, netip.AddrPortFrom(e.Address, 0))
	}
	for _, port := range s.Ports {
		if port.NodePort != 0 {
			keys = append(keys, netip.AddrPortFrom(netip.Addr{}, port.NodePort))
		}
	}
	return keys
}

// Candidates returns a few services, among which are all that lead from the dialled
// address to the endpoint. One of the two may be unknown.
func (l *Listing) Candidates(dialled, endpoint netip.AddrPort) []*Service {
	byEndpoint := l.at[netip.AddrPortFrom(endpoint.Addr(), 0)]
	byAddress := l.at[netip.AddrPortFrom(dialled.Addr(), 0)]
	byNodePort := l.at[netip.AddrPortFrom(netip.Addr{}, dialled.Port())]
	if !dialled.IsValid() || endpoint.IsValid() && len(byEndpoint) <= len(byAddress)+len(byNodePort) {
		return byEndpoint
	}
	list := slices.Clone(byAddress)
	for _, s := range byNodePort {
		if !slices.Contains(list, s) {
			list = append(list, s)
		}
	}
	return list
}
