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

// frontend is one address at which the plan serves a port of a service.
type frontend struct {
	plan.Frontend
	service *services.Service
	port    services.Port
	label   string
}

// frontends gives a node port no address.
func frontends(s *services.Service, family services.Family) (list []frontend) {
	for i, label := range s.PortLabels() {
		for _, f := range plan.Frontends(s, s.Ports[i], family) {
			list = append(list, frontend{f, s, s.Ports[i], label})
		}
	}
	return list
}

// Targets returns a service's ports at each of its main addresses that the origin
// can send to. port, a name or a number, and protocol narrow them where given.
func (e *Explainer) Targets(name services.Name, port string, protocol *services.Protocol) ([]tracer.Target, error) {
	s := e.in.Catalog.Find(name)
	if s == nil {
		// Its file may be invalid or gone, and its rules still there.
		s = e.served().Find(name)
	}
	switch {
	case s == nil:
		return nil, fmt.Errorf("neither the files nor the rules have a service %s%s", name, e.suggest(name))
	case s.Headless:
		return nil, fmt.Errorf("%s is headless, so it has no address and no rules: explain one of its endpoints as ADDRESS:PORT", name)
	case s.ExternalName != "":
		return nil, fmt.Errorf("%s is only a DNS name for %s, so it has no address and no rules", name, s.ExternalName)
	}
	number, _ := strconv.Atoi(port)
	var targets []tracer.Target
	var offered []string
	for _, f := range e.mainFrontends(s) {
		to := netip.AddrPortFrom(f.Address, f.First)
		offered = append(offered, to.String()+"/"+f.Protocol.String())
		if int(f.First) <= number && number <= int(f.Last) {
			to = netip.AddrPortFrom(f.Address, uint16(number))
		} else if port != "" && port != f.label {
			continue
		}
		from := e.origin.Address
		if (protocol == nil || *protocol == f.Protocol) && (!from.IsValid() || from.Is4() == f.Address.Is4()) {
			targets = append(targets, tracer.Target{To: to, Protocol: f.Protocol})
		}
	}
	if len(targets) == 0 {
		return nil, fmt.Errorf("%s has no port that fits: it has %s", name, screen.Some(offered, 8))
	}
	return targets, nil
}

// mainFrontends gives a port that has only a node port one address of this host.
func (e *Explainer) mainFrontends(s *services.Service) (list []frontend) {
	for _, family := range services.Families() {
		host := e.host.Plan(family, e.in).Host
		here := slices.IndexFunc(host.Addresses, func(addr netip.Addr) bool {
			return addr.IsGlobalUnicast() && host.AnswersNodePortsAt(addr)
		})
		for _, f := range frontends(s, family) {
			if here >= 0 && plan.Frontends(s, f.port, family)[0].Kind == plan.NodePort {
				f.Address = host.Addresses[here]
			} else if !slices.Contains(s.MainAddresses(), f.Address) {
				continue
			}
			list = append(list, f)
		}
	}
	return list
}

// suggest names the services of that name in other namespaces.
func (e *Explainer) suggest(name services.Name) string {
	var same []services.Name
	for _, s := range e.in.Catalog.Services() {
		if s.Name.Name == name.Name {
			same = append(same, s.Name)
		}
	}
	if len(same) == 0 {
		return ""
	}
	return ": did you mean " + screen.Some(same, 3) + "?"
}
