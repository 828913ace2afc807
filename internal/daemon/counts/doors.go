package counts

import (
	"net/netip"
	"slices"

	"stillproxy/services"
)

// door is where a client dials. A node port has no address.
type door struct {
	address  netip.Addr
	protocol services.Protocol
	port     uint16
}

type portRange struct {
	services.Port
	service *services.Service
}

// doors finds the service of a flow.
type doors struct {
	single     map[door]*services.Service
	ranges     map[netip.Addr][]portRange
	clusterIPs map[netip.Addr]*services.Service // nil where services share one
	host       map[netip.Addr]bool
}

func doorsOf(catalog *services.Catalog, hostAddresses []netip.Addr) *doors {
	d := &doors{map[door]*services.Service{}, map[netip.Addr][]portRange{}, map[netip.Addr]*services.Service{}, map[netip.Addr]bool{}}
	for _, addr := range hostAddresses {
		d.host[addr] = true
	}
	for _, s := range catalog.Services() {
		if len(s.ClusterIPs) == 0 {
			continue
		}
		for _, addr := range s.ClusterIPs {
			if _, shared := d.clusterIPs[addr]; shared {
				d.clusterIPs[addr] = nil
			} else {
				d.clusterIPs[addr] = s
			}
		}
		outside := slices.Concat(s.ExternalIPs, s.LoadBalancerIPs)
		for _, port := range s.Ports {
			if port.NodePort != 0 {
				d.single[door{protocol: port.Protocol, port: port.NodePort}] = s
			}
			for _, addr := range slices.Concat(s.ClusterIPs, port.NotAt.Without(outside)) {
				if port.IsRange() {
					d.ranges[addr] = append(d.ranges[addr], portRange{port, s})
				} else {
					d.single[door{addr, port.Protocol, port.Port}] = s
				}
			}
		}
	}
	return d
}

// find returns the service that a flow came through, or nil, and its target.
func (d *doors) find(f services.Flow) (*services.Service, netip.AddrPort) {
	s, target := d.dialled(f)
	// A flow that was not translated went past the rules, unless the client
	// dialled the endpoint's own address.
	if s != nil && f.Target == f.Dialled && !slices.ContainsFunc(s.Endpoints, func(e services.Endpoint) bool { return e.Address == target.Addr() }) {
		return nil, target
	}
	return s, target
}

func (d *doors) dialled(f services.Flow) (*services.Service, netip.AddrPort) {
	addr, port := f.Dialled.Addr(), f.Dialled.Port()
	if s := d.single[door{addr, f.Protocol, port}]; s != nil {
		return s, f.Target
	}
	for _, r := range d.ranges[addr] {
		if r.Protocol == f.Protocol && r.Port.Port <= port && port <= r.EndPort {
			return r.service, netip.AddrPortFrom(f.Target.Addr(), r.Port.Port)
		}
	}
	if s := d.single[door{protocol: f.Protocol, port: port}]; s != nil && d.host[addr] {
		return s, f.Target
	}
	if f.Target == f.Dialled {
		return nil, f.Target
	}
	// Connections outlive the port that they came through.
	return d.clusterIPs[addr], f.Target
}
