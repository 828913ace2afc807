package render

import (
	"net/netip"
	"slices"
	"strings"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// part is all that one service adds to one family's rules.
type part struct {
	chains []namedChain
	leaves [strayTree][]leaf
	shared []namedChain // those that other services may have too
}

type namedChain struct{ name, rules string }

func (p *part) addLeaf(kind treeKind, at socket, rules string) {
	p.leaves[kind] = append(p.leaves[kind], leaf{at, rules})
}

func (p *part) addTo(rules RuleSet) {
	for _, c := range p.chains {
		rules[NAT][c.name] = c.rules
	}
}

// renderService keeps the part of a service, which may be nil, if it has any rule.
func (r *Renderer) renderService(s *plan.Service) {
	if s == nil {
		return
	}
	w := portWriter{host: &r.host, service: s}
	opened := w.addOpenings(s)
	if r.host.OpeningsOnly {
		if opened {
			r.parts[s.Name] = w.part
		}
		return
	}
	if s.AllowFrom != nil {
		w.allow = w.allowChain(*s.AllowFrom)
	}
	for i := range s.Ports {
		w.write(&s.Ports[i])
	}
	r.parts[s.Name] = w.part
}

// portWriter adds the ports of one service to its part, one after another.
type portWriter struct {
	part
	host    *host
	service *plan.Service
	allow   string // the name of the allow_from chain, if any

	port        *plan.Port
	label, hash string
}

func (w *portWriter) chain(name string, r *rules) string {
	w.chains = append(w.chains, namedChain{name, r.text()})
	return name
}

// share names a chain after its rules, so that the kernel holds it once for all services.
func (w *portWriter) share(prefix string, r *rules) string {
	c := namedChain{prefix + suffix(r.String()), r.text()}
	if !slices.Contains(w.shared, c) {
		w.shared = append(w.shared, c)
	}
	return c.name
}

func (w *portWriter) turnTo(port *plan.Port) {
	w.port, w.label = port, portName(w.service.Name, port.Label)
	w.hash = suffix(w.label + port.Protocol.String())
}

func (w *portWriter) write(port *plan.Port) {
	w.turnTo(port)
	if local := port.Local; local != nil && local.Drop {
		w.pickChain(prefixLocal, local.Targets, chainDrop)
	} else if local != nil {
		w.pickChain(prefixLocal, local.Targets, chainRefuse)
	}
	w.pickChain(prefixService, port.Cluster, chainRefuse)
	for _, addr := range port.Hairpins {
		self := only(addr)
		w.addLeaf(hairpinTree, socket{Address: addr}, lines(from(self)+to(self)+masquerade))
	}
	var external, balancer string
	if e := port.External; e != nil {
		external = w.externalChain(e)
		if e.Balancer != nil {
			balancer = w.firewallChain(*e.Balancer, external)
		}
	}
	for _, f := range port.Frontends {
		if f.Source != nil {
			w.addSource(f)
		}
		switch {
		case f.Kind == plan.ClusterIP && f.Policy == services.PolicyLocal:
			w.dispatch(f, prefixLocal+w.hash)
		case f.Kind == plan.ClusterIP:
			w.dispatch(f, prefixService+w.hash)
		case f.Kind == plan.BalancerIP && balancer != "":
			w.dispatch(f, balancer)
		default:
			w.dispatch(f, external)
		}
	}
}

// dispatch adds the one rule that carries the service's name: legacy iptables
// copies the whole table on every write, and a comment triples a rule's size.
func (w *portWriter) dispatch(f plan.Frontend, chain string) {
	kind := addressTree
	if f.Kind == plan.NodePort {
		kind = nodePortTree
	}
	rule := destination(f.Socket) + comment(strings.TrimSuffix(w.label, ":")) + "-g " + chain + "\n"
	if f.Kind == plan.ClusterIP && !f.InRange {
		rule = lines(destination(f.Socket)+"-j "+chainCluster) + rule
	}
	w.addLeaf(kind, f.Socket, rule)
}

// allowChain shares a long list. The service keeps a chain of its own, so
// that a new list does not reset the counters of those that lead there.
func (w *portWriter) allowChain(allowed plan.Sources) string {
	const short = 8
	var r rules
	for _, clients := range allowed {
		r.add(from(clients), "-j RETURN")
	}
	r.add(fromHost, "-j RETURN")
	r.add("-j ", chainDrop)
	if len(allowed) > short {
		list := w.share(prefixRanges, &r)
		r.Reset()
		r.add("-g ", list)
	}
	return w.chain(prefixAllow+suffix(w.service.Name.String()), &r)
}

func (w *portWriter) externalChain(e *plan.External) string {
	var r rules
	if e.Policy == services.PolicyCluster {
		r.add("-j ", chainMasq)
		r.add("-g ", prefixService, w.hash)
		return w.chain(prefixExternal+w.hash, &r)
	}
	if slices.ContainsFunc(w.port.Frontends, func(f plan.Frontend) bool { return f.Source != nil }) {
		// The mark leads to STILL-SRC-*.
		r.add("-j ", chainMasq)
	} else {
		r.add("-j ", chainKeep)
		r.add(fromHost, "-j ", chainMasq)
	}
	r.add(fromHost, "-g ", prefixService, w.hash)
	for _, pods := range e.Insiders {
		r.add(from(pods), "-g ", prefixService, w.hash)
	}
	r.add("-g ", prefixLocal, w.hash)
	return w.chain(prefixExternal+w.hash, &r)
}

func (w *portWriter) firewallChain(allowed plan.Sources, next string) string {
	var r rules
	if len(w.port.Cluster) == 0 {
		// A port with no endpoint refuses everyone.
		r.add("-g ", next)
		return w.chain(prefixFirewall+w.hash, &r)
	}
	for _, clients := range allowed {
		r.add(from(clients), "-g ", next)
	}
	r.add("-j ", chainDrop)
	return w.chain(prefixFirewall+w.hash, &r)
}

func (w *portWriter) endpointName(t plan.Target) string {
	return endpointChain(w.label, w.port.Protocol, t.Address)
}

func endpointChain(port string, protocol services.Protocol, target netip.AddrPort) string {
	return prefixEndpoint + suffix(port+protocol.String()+target.String())
}

func (w *portWriter) sendTo(t plan.Target) string {
	if t.Own {
		return "-g " + w.endpointName(t)
	}
	return w.translate(t)
}

func (w *portWriter) translate(t plan.Target) string {
	if w.port.Span > 0 {
		return "-j DNAT --to-destination " + t.Address.Addr().String()
	}
	return "-j DNAT --to-destination " + t.Address.String()
}

// ownAddressChain gives up a connection whose translation changes nothing. Conntrack
// does not call that DNAT, so the filter table would take it for a refusal.
func (w *portWriter) ownAddressChain(t plan.Target) {
	at := w.port.SocketOf(t)
	var r rules
	r.add(destination(at), "-j ", chainRelease)
	if t.Mark != 0 {
		// The packet mark alone takes it past STILL-LAN.
		r.add(destination(at), "-j MARK --set-xmark ", markBit(t.Mark))
	}
	r.add(protocolMatch(at.Protocol), w.translate(t))
	w.chain(w.endpointName(t), &r)
}
