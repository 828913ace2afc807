package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"stillproxy/internal/cli/screen"
	"stillproxy/render"
	"stillproxy/services"
)

// Target is where a packet is sent.
type Target struct {
	To       netip.AddrPort
	Protocol services.Protocol
}

// servicePort is a port of a service at one of its cluster IPs.
type servicePort struct {
	Target
	label string
	last  uint16
}

// Targets returns a service's ports at each of its cluster IPs that the origin
// can send to. port, a name or a number, and protocol narrow them where given.
func (e *Explainer) Targets(name services.Name, port string, protocol *services.Protocol) ([]Target, error) {
	all, err := e.portsOf(name)
	if err != nil {
		return nil, err
	}
	number, notNumber := strconv.ParseUint(port, 10, 16)
	var targets []Target
	var offered []string
	for _, p := range all {
		offered = append(offered, p.To.String()+"/"+p.Protocol.String())
		inRange := notNumber == nil && p.To.Port() <= uint16(number) && uint16(number) <= p.last
		if inRange {
			p.To = netip.AddrPortFrom(p.To.Addr(), uint16(number))
		}
		from := e.origin.Address
		if (port == "" || port == p.label || inRange) && (protocol == nil || *protocol == p.Protocol) && (!from.IsValid() || from.Is4() == p.To.Addr().Is4()) {
			targets = append(targets, p.Target)
		}
	}
	if len(targets) == 0 {
		return nil, fmt.Errorf("%s has no port that fits: it has %s", name, screen.Some(offered, 8))
	}
	return targets, nil
}

func (e *Explainer) portsOf(name services.Name) (ports []servicePort, err error) {
	s := e.in.Catalog.Find(name)
	switch {
	case s == nil:
		// Its file may be invalid or gone, and its rules still there.
		for _, family := range services.Families() {
			if k, err := e.kernel.families[family](); err == nil {
				ports = append(ports, k.rules.portsOf(name)...)
			} else if family == services.IPv4 || e.in.Needs(family) {
				return nil, err
			}
		}
		if len(ports) == 0 {
			return nil, fmt.Errorf("neither the files nor the rules have a service %s%s", name, e.namesakes(name))
		}
	case s.Headless:
		return nil, fmt.Errorf("%s is headless, so it has no address and no rules: explain one of its endpoints as ADDRESS:PORT", name)
	case s.ExternalName != "":
		return nil, fmt.Errorf("%s is only a DNS name for %s, so it has no address and no rules", name, s.ExternalName)
	default:
		for i, label := range s.PortLabels() {
			for _, addr := range s.ClusterIPs {
				port := s.Ports[i]
				ports = append(ports, servicePort{Target{netip.AddrPortFrom(addr, port.Port), port.Protocol}, label, port.Last()})
			}
		}
	}
	return ports, nil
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

// portsOf finds a service by the comments of its rules.
func (s *ruleSet) portsOf(name services.Name) (ports []servicePort) {
	for chain, body := range s.dump["nat"].Chains {
		if role, _ := render.RoleOf(chain); role != render.RoleDispatch || !strings.Contains(body, name.String()) {
			continue
		}
		for _, r := range s.chain("nat", chain).rules {
			service, label, _ := strings.Cut(r.comment, ":")
			role, _ := render.RoleOf(r.target)
			if service != name.String() || role != render.RolePick && role != render.RolePickLocal || len(r.matches) < 2 {
				continue
			}
			address, _ := r.matches[0].options.find("-d")
			word, _ := r.matches[0].options.find("-p")
			single, _ := r.matches[1].options.find("--dport")
			run, _ := r.matches[1].options.find("--dports")
			first, last, _ := strings.Cut(single+run, ":")
			prefix, _ := netip.ParsePrefix(address)
			if protocol, err := services.ParseProtocol(word); err == nil && prefix.IsValid() {
				to := netip.AddrPortFrom(prefix.Addr(), uint16(number(first)))
				ports = append(ports, servicePort{Target{to, protocol}, label, uint16(number(cmp.Or(last, first)))})
			}
		}
	}
	slices.SortFunc(ports, func(a, b servicePort) int { return cmp.Or(a.To.Compare(b.To), cmp.Compare(a.Protocol, b.Protocol)) })
	return ports
}
