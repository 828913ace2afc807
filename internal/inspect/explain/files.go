package explain

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"stillproxy/internal/inspect/tracer"
	"stillproxy/render"
	"stillproxy/services"
)

// definition is a port of a service in the files.
type definition struct {
	service *services.Service
	port    services.Port
	label   string
	// offset is how far into a range of ports the target lies.
	offset uint16
	// withheld says why the settings keep the service from this address, if they do.
	withheld string
}

// definition names the connection's service as the rules do, or else as the files do.
func (e *Explainer) definition(target tracer.Target, f *Flow, ways []tracer.Packet) definition {
	d := e.find(target)
	if d.service != nil {
		f.Service, f.Port = d.service.Name.String(), d.label
	}
	for i := range ways {
		for s := ways[i].Trail; s != nil; s = s.Previous {
			if s.By == nil || s.By.Chain.Role != render.RoleDispatch || s.By.Comment == "" {
				continue
			}
			name, label, _ := strings.Cut(s.By.Comment, ":")
			if name != f.Service {
				f.Warnings = append(f.Warnings, "the rules serve "+name+` here, and the files do not: see "stillproxy diff"`)
				f.Service, f.Port = name, label
				return definition{}
			}
		}
	}
	if d.service != nil {
		f.File, f.Line = d.service.Origin.File, d.service.Origin.Line
	}
	return d
}

func (e *Explainer) find(target tracer.Target) (found definition) {
	addr, number := target.To.Addr(), target.To.Port()
	atNode := e.host.IsLocal(addr)
	for _, s := range e.in.Catalog.Services() {
		if !s.ProxiedIn(services.FamilyOf(addr)) {
			continue
		}
		has := slices.Contains(s.ClusterIPs, addr) || slices.Contains(s.ExternalIPs, addr) || slices.Contains(s.LoadBalancerIPs, addr)
		for i, port := range s.Ports {
			switch {
			case port.Protocol != target.Protocol:
			case has && (slices.Contains(s.ClusterIPs, addr) || !slices.Contains(port.NotAt.List(), addr)) && port.Port <= number && number <= port.Last():
				found = definition{s, port, s.PortLabels()[i], number - port.Port, ""}
				if atNode && slices.Contains(e.in.Settings.ProtectedPorts, number) {
					found.withheld = "the port is in protected_ports, so no service takes it at this host's own addresses"
				}
				return found
			case atNode && port.NodePort == number:
				found = definition{s, port, s.PortLabels()[i], 0, e.withholdsNodePorts(addr)}
			}
		}
	}
	return found
}

func (e *Explainer) withholdsNodePorts(addr netip.Addr) string {
	ranges := services.FamilyOf(addr).Ranges(e.host.NodePortRanges)
	switch {
	case addr.IsLoopback():
		return "node ports do not answer at loopback addresses: use another of this host's"
	case len(ranges) > 0 && !services.InRanges(ranges, addr):
		return addr.String() + " is outside nodeport_addresses, so node ports do not answer there"
	}
	return ""
}

func (d definition) at(addr netip.Addr, port uint16) netip.AddrPort {
	return netip.AddrPortFrom(addr, port+d.offset)
}

// compareWithFiles says why each other endpoint gets nothing, and notices rules
// that have fallen behind the files.
func (e *Explainer) compareWithFiles(f *Flow, d definition, w *walk) {
	ways := w.ways
	s, family := d.service, services.FamilyOf(f.Destination.Addr())
	var picked *tracer.Step
	for i := 0; picked == nil && i < len(ways); i++ {
		picked = ways[i].Last(render.RolePick, render.RolePickLocal)
	}
	var only *services.Locality
	if picked != nil && picked.Chain.Role == render.RolePickLocal {
		only = &e.host.Locality
	}
	targets := s.TargetsFrom(d.port, family, e.in.Failing[s.Name], &e.host.Locality)
	if only != nil {
		targets = s.Targets(d.port, family, e.in.Failing[s.Name], only)
	}
	var usable []netip.AddrPort
	for _, t := range targets {
		usable = append(usable, d.at(t.Address.Addr(), t.Address.Port()))
	}
	barred := ways[0].Decision()
	switch {
	case ways[0].Last(render.RoleDNS) != nil:
		f.Service, f.Port, f.File, f.Line = "", "", "", 0
		return
	case picked == nil:
		if len(f.endpoints) == 0 {
			f.endpoints = usable
			if len(f.Warnings) == 0 && w.isUnserved() && w.Client.Unsent() {
				f.Warnings = append(f.Warnings, `the files have this service, and the host has no route for it: see "stillproxy doctor"`)
			} else if len(f.Warnings) == 0 && w.isUnserved() {
				f.Warnings = append(f.Warnings, cmp.Or(d.withheld, `the files have this service, and no rule serves it here: see "stillproxy diff"`))
			}
		}
		return
	case barred != nil && barred.Chain.Role == render.RoleAllow:
		return
	case !ways[0].Sticky && !slices.Equal(usable, f.endpoints):
		f.Warnings = append(f.Warnings, `the rules and the files differ in this service's endpoints: see "stillproxy diff"`)
	}
	for i := range s.Endpoints {
		endpoint := &s.Endpoints[i]
		port, serves := endpoint.Serves(d.port)
		at := d.at(endpoint.Address, port)
		if _, used := slices.BinarySearchFunc(f.endpoints, at, netip.AddrPort.Compare); serves && !used && family.Has(at.Addr()) {
			f.Unused = append(f.Unused, Unused{at, e.whyUnused(s, endpoint, only, ways[0].Sticky)})
		}
	}
}

// isUnserved tells a missing rule from a packet that was stopped before it came to ours.
func (w *walk) isUnserved() bool {
	p := &w.ways[0]
	return p.Last(render.RoleFirewall) == nil && !p.EndedBy.Foreign() && (!w.Client.Unsent() || w.Client.Name == tracer.ThisHost)
}

func (e *Explainer) whyUnused(s *services.Service, endpoint *services.Endpoint, only *services.Locality, sticky bool) string {
	probed, checked := s.ProbeAddress(endpoint)
	switch {
	case endpoint.State == services.Down:
		return "down"
	case endpoint.Maintenance:
		return "in maintenance"
	case only != nil && !only.IsLocal(endpoint):
		return "on another node"
	case checked && e.in.Failing[s.Name][probed]:
		return "fails its health check"
	case endpoint.State == services.Draining:
		return "draining"
	case endpoint.Backup:
		return "a backup"
	case only == nil && endpoint.Hints != nil && !sticky:
		return "hinted for another node or zone"
	case sticky:
		return "for other clients"
	}
	return "not in the rules"
}
