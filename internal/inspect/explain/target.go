package explain

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/plan"
	"stillproxy/internal/screen"
	"stillproxy/services"
)

// Targets returns a service's ports at each of its main addresses that the origin
// can send to. port, a name or a number, and protocol narrow them where given.
func (e *Explainer) Targets(name services.Name, port string, protocol *services.Protocol) ([]tracer.Target, error) {
	all, err := e.portsOf(name)
	if err != nil {
		return nil, err
	}
	number, notNumber := strconv.ParseUint(port, 10, 16)
	var targets []tracer.Target
	var offered []string
	for _, p := range all {
		to, from := netip.AddrPortFrom(p.Address, p.First), e.origin.Address
		offered = append(offered, to.String()+"/"+p.Protocol.String())
		inRange := notNumber == nil && p.First <= uint16(number) && uint16(number) <= p.Last
		if inRange {
			to = netip.AddrPortFrom(p.Address, uint16(number))
		}
		if (port == "" || port == p.label || inRange) && (protocol == nil || *protocol == p.Protocol) && (!from.IsValid() || from.Is4() == p.Address.Is4()) {
			targets = append(targets, tracer.Target{To: to, Protocol: p.Protocol})
		}
	}
	if len(targets) == 0 {
		return nil, fmt.Errorf("%s has no port that fits: it has %s", name, screen.Some(offered, 8))
	}
	return targets, nil
}

// servicePort is a port of a service at one of its cluster IPs.
type servicePort struct {
	plan.Socket
	label string
}

func (e *Explainer) portsOf(name services.Name) (ports []servicePort, err error) {
	s := e.in.Catalog.Find(name)
	switch {
	case s == nil:
		return nil, fmt.Errorf("neither the files nor the rules have a service %s%s", name, e.namesakes(name))
	case s.Headless:
		return nil, fmt.Errorf("%s is headless, so it has no address and no rules: explain one of its endpoints as ADDRESS:PORT", name)
	case s.ExternalName != "":
		return nil, fmt.Errorf("%s is only a DNS name for %s, so it has no address and no rules", name, s.ExternalName)
	default:
		for i, label := range s.PortLabels() {
			port, addresses := s.Ports[i], s.MainAddresses()
			if len(s.ClusterIPs) == 0 {
				addresses = port.NotAt.Without(addresses)
			}
			if len(addresses) == 0 && port.NodePort != 0 {
				port.Port, addresses = port.NodePort, e.nodePortAddresses(s)
			}
			for _, addr := range addresses {
				ports = append(ports, servicePort{plan.Socket{Address: addr, Protocol: port.Protocol, First: port.Port, Last: port.Last()}, label})
			}
		}
	}
	return ports, nil
}

// nodePortAddresses returns one address of this host in each of the service's families.
func (e *Explainer) nodePortAddresses(s *services.Service) (list []netip.Addr) {
	for _, addr := range e.host.Locality.Addresses {
		family := services.FamilyOf(addr)
		if addr.IsGlobalUnicast() && s.ProxiedIn(family) && e.withholdsNodePorts(addr) == "" && !slices.ContainsFunc(list, family.Has) {
			list = append(list, addr)
		}
	}
	return list
}

func (e *Explainer) namesakes(name services.Name) string {
	var same []string
	for _, s := range e.in.Catalog.Services() {
		if s.Name.Name == name.Name {
			same = append(same, s.Name.String())
		}
	}
	if len(same) == 0 {
		return ""
	}
	return ": did you mean " + screen.Some(same, 3) + "?"
}
