package dns

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"

	"stillproxy/services"
)

// inServices takes the labels below "svc": namespace, service, and then an
// endpoint's name, or a protocol and a port.
func (l *lookup) inServices(path []string) {
	switch len(path) {
	case 0:
		l.exists = true
		return
	case 1:
		_, l.exists = slices.BinarySearchFunc(l.Catalog.Services(), path[0], func(s *services.Service, namespace string) int {
			return cmp.Compare(s.Name.Namespace, namespace)
		})
		return
	}
	s, below := l.Catalog.Find(services.Name{Namespace: path[0], Name: path[1]}), path[2:]
	switch {
	case s == nil:
	case s.ExternalName != "":
		if len(below) == 0 {
			l.alias = dns.CanonicalName(s.ExternalName)
		}
	case len(below) == 0:
		l.service(s)
	case strings.HasPrefix(below[0], "_"):
		l.namedPort(s, below)
	case len(below) == 1:
		addr := undash(below[0])
		l.addEndpoints(l.usable(s, func(e *services.Endpoint) bool { return e.Hostname == below[0] || e.Address == addr }))
	}
}

// service answers for a service's own name. SRV gives all its ports there,
// which is how the members of a headless service find each other.
func (l *lookup) service(s *services.Service) {
	if s.Headless {
		l.addEndpoints(l.usable(s, func(*services.Endpoint) bool { return true }))
	} else {
		l.exists = true
		l.addAddresses(s.MainAddresses()...)
	}
	if l.qtype == dns.TypeSRV {
		l.addPorts(s, s.Ports)
	}
}

// namedPort answers for _port._protocol, and for _protocol, which only has
// names below it.
func (l *lookup) namedPort(s *services.Service, path []string) {
	if len(path) > 2 {
		return
	}
	var ports []services.Port
	for _, p := range s.Ports {
		if p.Name != "" && path[0] == "_"+p.Protocol.String() && (len(path) == 1 || path[1] == "_"+p.Name) {
			ports = append(ports, p)
		}
	}
	l.addPorts(s, ports)
	if len(path) == 1 || len(l.answer) == 0 {
		l.answer, l.extra = nil, nil
	}
}

// addPorts adds SRV records: to the service itself, or if it is headless to
// each of its endpoints.
func (l *lookup) addPorts(s *services.Service, ports []services.Port) {
	type key struct {
		host string
		port uint16
		addr netip.Addr
	}
	seen := map[key]bool{}
	add := func(host string, port uint16, weight int, addrs ...netip.Addr) {
		if k := (key{host: host, port: port}); !seen[k] {
			seen[k] = true
			l.add(&dns.SRV{Hdr: l.header(l.name, dns.TypeSRV), Weight: uint16(weight), Port: port, Target: host})
		}
		for _, addr := range addrs {
			if k := (key{host: host, addr: addr}); !seen[k] {
				seen[k] = true
				l.addExtra(host, addr)
			}
		}
	}
	for _, p := range ports {
		if !s.Headless {
			add(l.serviceName(s), p.Port, 100, s.MainAddresses()...)
			continue
		}
		for _, e := range l.usable(s, func(e *services.Endpoint) bool { _, serves := e.Serves(p); return serves }) {
			number, _ := e.Serves(p)
			add(l.endpointName(s, e), number, e.Share(), e.Address)
		}
	}
}

// usable chooses among a service's endpoints as the rules do: in each family
// by itself.
func (z *zone) usable(s *services.Service, among func(*services.Endpoint) bool) []*services.Endpoint {
	var all []*services.Endpoint
	for _, family := range services.Families() {
		all = append(all, s.Usable(z.Failing[s.Name], func(e *services.Endpoint) bool { return family.Has(e.Address) && among(e) })...)
	}
	return all
}

func (l *lookup) addEndpoints(endpoints []*services.Endpoint) {
	addrs := make([]netip.Addr, len(endpoints))
	for i, e := range endpoints {
		addrs[i] = e.Address
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	l.addAddresses(slices.Compact(addrs)...)
}

func (z *zone) serviceName(s *services.Service) string {
	return s.Name.Name + "." + s.Name.Namespace + ".svc." + z.origin
}

func (z *zone) endpointName(s *services.Service, e *services.Endpoint) string {
	host := e.Hostname
	if host == "" {
		host = dash(e.Address)
	}
	return host + "." + z.serviceName(s)
}

// dash spells an address as a label, which must not begin or end with a dash.
func dash(addr netip.Addr) string {
	if addr.Is4() {
		return strings.ReplaceAll(addr.String(), ".", "-")
	}
	label := strings.ReplaceAll(addr.String(), ":", "-")
	if label[0] == '-' {
		label = "0" + label
	}
	if label[len(label)-1] == '-' {
		label += "0"
	}
	return label
}

// undash returns the address that a label spells, or the zero address.
func undash(label string) netip.Addr {
	addr, err := netip.ParseAddr(strings.ReplaceAll(label, "-", "."))
	if err != nil {
		addr, _ = netip.ParseAddr(strings.ReplaceAll(label, "-", ":"))
	}
	return addr
}
