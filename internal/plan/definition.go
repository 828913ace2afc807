package plan

import (
	"net/netip"
	"slices"

	"stillproxy/services"
)

// elsewhere is the node of endpoints that are not local. No host has that name.
const elsewhere = "(another node)"

// Definition undoes Plan.Service: it returns a service that meets packets on this
// host as the parts do, one for each family or nil. It is nil if they have no cluster IP.
func Definition(parts [2]*Service, host *services.Locality) *services.Service {
	d := definer{host: host, families: map[*Port]services.Family{}}
	for family, part := range parts {
		if part != nil {
			d.add(services.Family(family), part)
		}
	}
	if !d.Proxied() {
		return nil
	}
	d.finish()
	for family, part := range parts {
		if part != nil && len(d.ClusterIPs) == 0 {
			// Its families are its endpoints', and the rules may have none.
			d.Endpoints = append(d.Endpoints, services.Endpoint{Address: nowhere[family], State: services.Down})
		}
	}
	s := d.Service
	return &s
}

// nowhere is, by family, the address of an endpoint that no rule leads to.
var nowhere = [2]netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()}

type definer struct {
	services.Service
	host     *services.Locality
	parts    [][]*Port // for each of Ports
	families map[*Port]services.Family
	limited  bool    // the rules have allow_from
	local    [2]bool // a Local policy applies, by family
}

func addNew[T comparable](list *[]T, values ...T) {
	for _, v := range values {
		if !slices.Contains(*list, v) {
			*list = append(*list, v)
		}
	}
}

func (d *definer) add(family services.Family, s *Service) {
	d.Name, d.HealthCheckNodePort = s.Name, max(d.HealthCheckNodePort, s.HealthPort)
	if s.Sticky > 0 {
		d.Affinity, d.AffinityTimeout = services.AffinityClientIP, s.Sticky
	}
	if s.AllowFrom != nil {
		d.limited, d.AllowFrom = true, append(d.AllowFrom, *s.AllowFrom...)
	}
	var sources Sources
	told := false // the rules of a port with no endpoint do not tell the ranges
	for i := range s.Ports {
		p := &s.Ports[i]
		if d.families[p] = family; p.Frontends[0].Kind == NodePort && len(d.ClusterIPs) > 0 {
			continue
		}
		d.local[family] = d.local[family] || p.Local != nil
		if d.addPort(p); p.External != nil && p.External.Balancer != nil && len(*p.External.Balancer) >= len(sources) {
			sources, told = *p.External.Balancer, told || len(p.Cluster) > 0
		}
	}
	// See balancerSources.
	balancers := addressesIn(family, d.LoadBalancerIPs)
	if n := len(sources) - len(balancers); n > 0 &&
		slices.EqualFunc(sources[n:], balancers, func(r netip.Prefix, a netip.Addr) bool { return r.IsSingleIP() && r.Addr() == a }) &&
		slices.ContainsFunc(d.host.Addresses, func(a netip.Addr) bool { return services.InRanges(sources[:n], a) }) {
		sources = sources[:n]
	}
	if !told && len(balancers) > 0 {
		sources = Sources{netip.PrefixFrom(balancers[0], 0).Masked()}
	}
	d.LoadBalancerSourceRanges = append(d.LoadBalancerSourceRanges, sources...)
}

func (d *definer) addPort(p *Port) {
	first := p.Frontends[0].First
	// In a family with no address, the rules tell only the node port.
	last := p.Frontends[len(p.Frontends)-1]
	i := slices.IndexFunc(d.Ports, func(other services.Port) bool {
		return other.Protocol == p.Protocol && (last.Kind == NodePort && other.NodePort == last.First || p.Frontends[0].Kind != NodePort && other.Port == first)
	})
	if i < 0 {
		i = len(d.Ports)
		d.Ports, d.parts = append(d.Ports, services.Port{Name: p.Label, Protocol: p.Protocol, Port: first}), append(d.parts, nil)
	} else if p.Frontends[0].Kind != NodePort {
		d.Ports[i].Port = first
	}
	if d.parts[i] = append(d.parts[i], p); p.Span > 0 {
		d.Ports[i].EndPort = first + p.Span
	}
	for _, f := range p.Frontends {
		switch f.Kind {
		case ClusterIP:
			addNew(&d.ClusterIPs, f.Address)
			d.InternalPolicy = f.Policy
			continue
		case BalancerIP:
			addNew(&d.LoadBalancerIPs, f.Address)
		case ExternalIP:
			addNew(&d.ExternalIPs, f.Address)
		case NodePort:
			d.Ports[i].NodePort = f.First
		}
		d.ExternalPolicy = f.Policy
	}
}

// nobodyIn returns ranges that let no client of a family in.
func nobodyIn(family services.Family) []netip.Prefix {
	return []netip.Prefix{netip.MustParsePrefix([...]string{"::1/128", "127.0.0.1/32"}[family])}
}

func (d *definer) finish() {
	if d.limited && len(d.AllowFrom) == 0 {
		// The list names only clients of a family that is not served.
		d.AllowFrom = nobodyIn(d.families[d.parts[0][0]])
	}
	if len(d.LoadBalancerIPs) > 0 && len(d.LoadBalancerSourceRanges) == 0 {
		d.LoadBalancerSourceRanges = nobodyIn(services.FamilyOf(d.LoadBalancerIPs[0]))
	}
	// Endpoints tell ports apart by name. Those of ports that share one serve every port alike.
	names, everyPort := map[string]int{}, map[netip.Addr]bool{}
	for _, port := range d.Ports {
		names[port.Name]++
	}
	d.eachEndpoint(func(port *services.Port, e services.Endpoint, _ uint16) {
		everyPort[e.Address] = everyPort[e.Address] || names[port.Name] > 1
	})
	type identity struct {
		address netip.Addr
		backup  bool
	}
	added := map[identity]bool{}
	d.eachEndpoint(func(port *services.Port, e services.Endpoint, number uint16) {
		if !everyPort[e.Address] {
			e.Ports = map[string]uint16{port.Name: number}
		} else if port.TargetPort = number; added[identity{e.Address, e.Backup}] {
			return
		}
		d.Endpoints, added[identity{e.Address, e.Backup}] = append(d.Endpoints, e), true
	})
	for i, parts := range d.parts {
		absent := slices.Concat(d.ExternalIPs, d.LoadBalancerIPs)
		for _, p := range parts {
			if at := p.Frontends[0]; p.Local != nil && p.Local.Drop && len(d.Targets(d.Ports[i], d.families[p], nil, nil)) == 0 {
				// The rules say only that some other node has an endpoint. No frontend leads to this one.
				d.Endpoints = append(d.Endpoints, services.Endpoint{Address: nowhere[d.families[p]], Node: elsewhere, Ports: map[string]uint16{p.Label: at.First}})
			}
			for _, f := range p.Frontends {
				absent = slices.DeleteFunc(absent, func(a netip.Addr) bool { return a == f.Address })
			}
		}
		d.Ports[i].NotAt = services.NewAddressSet(absent...)
	}
}

// eachEndpoint makes the Cluster targets ready endpoints of another node, and the
// Local ones backups of this node. Each policy then finds just its own.
func (d *definer) eachEndpoint(visit func(port *services.Port, e services.Endpoint, number uint16)) {
	for i, parts := range d.parts {
		for _, p := range parts {
			each := func(targets []Target, backup bool) {
				for _, t := range targets {
					e := services.Endpoint{Address: t.Address.Addr(), Weight: uint16(t.Weight), Backup: backup, Node: elsewhere}
					if backup || !d.local[services.FamilyOf(e.Address)] && slices.Contains(p.Hairpins, e.Address) {
						e.Node = d.host.NodeName
					}
					visit(&d.Ports[i], e, t.Address.Port())
				}
			}
			if each(p.Cluster, false); p.Local != nil {
				each(p.Local.Targets, true)
			}
		}
	}
}
