package render

import (
	"net/netip"
	"strconv"
	"strings"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// part is all that one service adds to one family's rules.
type part struct {
	name   services.Name
	chains []namedChain
	leaves [treeCount][]leaf
}

type namedChain struct{ name, rules string }

func renderService(family services.Family, h *Host, s *plan.Service) *part {
	w := portWriter{part: &part{name: s.Name}, family: family, host: h, service: s}
	if s.AllowFrom != nil {
		w.allow = w.allowChain(*s.AllowFrom)
	}
	for i := range s.Ports {
		w.write(&s.Ports[i])
	}
	if port := s.HealthPort; port != 0 {
		w.open(openPortTree, socket{Protocol: services.TCP, First: port, Last: port})
	}
	return w.part
}

// portWriter adds the ports of one service to its part, one after another.
type portWriter struct {
	*part
	family  services.Family
	host    *Host
	service *plan.Service
	allow   string // the name of the allow_from chain, if any

	port        *plan.Port
	label, hash string
}

func (w *portWriter) chain(name string, r *rules) string {
	w.chains = append(w.chains, namedChain{name, r.text()})
	return name
}

func (w *portWriter) write(port *plan.Port) {
	w.port, w.label = port, portName(w.name, port.Label)
	w.hash = suffix(w.label + port.Protocol.String())
	if local := port.Local; local != nil && local.Drop {
		w.pickChain(prefixLocal, local.Targets, chainDrop)
	} else if local != nil {
		w.pickChain(prefixLocal, local.Targets, chainRefuse)
	}
	w.pickChain(prefixService, port.Cluster, chainRefuse)
	for _, addr := range port.Hairpins {
		self := only(addr)
		w.leaves[hairpinTree] = append(w.leaves[hairpinTree], leaf{socket{Address: addr}, lines(from(self) + to(self) + masquerade(w.host))})
	}
	var external, balancer string
	if e := port.External; e != nil {
		if external = w.externalChain(e); e.Balancer != nil {
			balancer = w.firewallChain(*e.Balancer, external)
		}
	}
	for _, f := range port.Frontends {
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
	kind, matchKind := addressTree, matchAddressTree
	if f.Kind == plan.NodePort {
		kind, matchKind = nodePortTree, matchPortTree
	}
	rule := destination(f.Socket) + comment(strings.TrimSuffix(w.label, ":")) + "-g " + chain + "\n"
	if !f.InRange {
		w.leaves[matchKind] = append(w.leaves[matchKind], leaf{f.Socket, dialled(f.Socket) + toMatched})
		if f.Kind == plan.ClusterIP {
			rule = lines(destination(f.Socket)+"-j "+chainCluster) + rule
		}
	}
	w.leaves[kind] = append(w.leaves[kind], leaf{f.Socket, rule})
}

func (w *portWriter) open(kind treeKind, at socket) {
	w.leaves[kind] = append(w.leaves[kind], leaf{at, destination(at) + comment(w.name.String()) + "-j ACCEPT\n"})
}

func (w *portWriter) allowChain(allowed plan.Sources) string {
	var r rules
	for _, clients := range allowed {
		r.add(from(clients), "-j RETURN")
	}
	r.add(fromHost, "-j RETURN")
	r.add("-j ", chainDrop)
	return w.chain(prefixAllow+suffix(w.name.String()), &r)
}

func (w *portWriter) externalChain(e *plan.External) string {
	var r rules
	if e.Policy == services.PolicyCluster {
		r.add("-j ", chainMasq)
		r.add("-g ", prefixService, w.hash)
		return w.chain(prefixExternal+w.hash, &r)
	}
	r.add("-j ", chainKeep)
	r.add(fromHost, "-j ", chainMasq)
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

// pickChain sends a connection to one of the targets, or to otherwise if there is none.
func (w *portWriter) pickChain(prefix string, targets []plan.Target, otherwise string) {
	var r rules
	r.Grow(128 * len(targets))
	if w.allow != "" {
		r.add("-j ", w.allow)
	}
	protocol := protocolMatch(w.port.Protocol)
	returning := "--update --seconds " + strconv.Itoa(int(w.service.Sticky.Seconds())) + " --reap"
	for _, t := range w.service.Remembering(targets) {
		r.add(protocol, w.clients(returning, t), w.sendTo(t))
	}
	total := 0
	for _, t := range targets {
		total += t.Weight
	}
	for _, t := range targets {
		r.add(protocol, chance(t.Weight, total), w.clients("--set", t), w.sendTo(t))
		if total -= t.Weight; t.Own {
			w.ownAddressChain(t)
		}
	}
	if len(targets) == 0 {
		r.add("-j ", otherwise)
	}
	w.chain(prefix+w.hash, &r)
}

// clients acts on the list of a target's clients. It is empty without session affinity.
func (w *portWriter) clients(action string, t plan.Target) string {
	if t.Server == "" {
		return ""
	}
	return recent(w.family, action, AffinityList(w.name, t.Server))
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
	if len(w.host.SeparateLANs) > 0 && !t.Open {
		// The packet mark alone takes it past STILL-LAN.
		r.add(destination(at), "-j MARK --set-xmark ", w.host.bitSet())
	}
	r.add(protocolMatch(at.Protocol), w.translate(t))
	if w.chain(w.endpointName(t), &r); t.Open {
		w.open(openOwnTree, at)
	}
}
