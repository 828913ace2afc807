package dns

import (
	"encoding/hex"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/miekg/dns"

	"stillproxy/services"
)

// pointerIndex lists, for an address, the services that have it as a cluster
// IP or, being headless, as an endpoint.
type pointerIndex map[netip.Addr][]*services.Service

// lazyPointerIndex puts the work off, as few catalogs see a reverse query.
func lazyPointerIndex(catalog *services.Catalog) func() pointerIndex {
	return sync.OnceValue(func() pointerIndex {
		index := make(pointerIndex, len(catalog.Services()))
		for _, s := range catalog.Services() {
			for _, ip := range s.ClusterIPs {
				index[ip] = append(index[ip], s)
			}
			for i := 0; s.Headless && i < len(s.Endpoints); i++ {
				addr := s.Endpoints[i].Address
				if list := index[addr]; len(list) == 0 || list[len(list)-1] != s {
					index[addr] = append(list, s)
				}
			}
		}
		return index
	})
}

// inReverse answers for addresses that services have, and for the rest of the
// service ranges. It returns the apex of the zone, or "" for other names.
func (l *lookup) inReverse(labels []string) string {
	addr, apex := reverseAddress(labels)
	if !addr.IsValid() {
		return ""
	}
	var names []string
	for _, s := range l.pointers()[addr] {
		if !s.Headless {
			names = append(names, l.serviceName(s))
			continue
		}
		for _, e := range l.usable(s, func(e *services.Endpoint) bool { return e.Address == addr }) {
			names = append(names, l.endpointName(s, e))
		}
	}
	if len(names) == 0 && !services.InRanges(l.ServiceRanges, addr) {
		return ""
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		l.add(&dns.PTR{Hdr: l.header(l.name, dns.TypePTR), Ptr: name})
	}
	return apex
}

// reverseAddress reads a whole address from a name such as 4.3.2.1.in-addr.arpa.
func reverseAddress(labels []string) (addr netip.Addr, apex string) {
	if len(labels) != 4+2 && len(labels) != 32+2 {
		return addr, ""
	}
	parts := slices.Clone(labels[:len(labels)-2])
	slices.Reverse(parts)
	switch apex = strings.Join(labels[len(parts):], ".") + "."; {
	case apex == "in-addr.arpa.":
		if parsed, _ := netip.ParseAddr(strings.Join(parts, ".")); parsed.Is4() {
			addr = parsed
		}
	case apex == "ip6.arpa." && len(parts) == 32:
		if raw, err := hex.DecodeString(strings.Join(parts, "")); err == nil && len(raw) == 16 {
			addr = netip.AddrFrom16([16]byte(raw))
		}
	}
	return addr, apex
}
