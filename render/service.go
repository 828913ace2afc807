package render

import (
	"net/netip"
	"slices"
	"strings"

	"stillproxy/services"
)

// part is all that one service adds to one family's rules.
type part struct {
	service *services.Service
	failing services.ProbeSet

	chains    []namedChain
	leaves    [treeCount][]leaf
	frontends []frontend
}

type namedChain struct{ name, rules string }

// renderService takes a service that has a cluster IP in the family.
func renderService(family services.Family, h *Host, s *services.Service, failing services.ProbeSet) *part {
	p := &part{service: s, failing: failing}
	clusterIP, _ := s.ClusterIP(family)
	w := portWriter{
		part: p, family: family, host: h, clusterIP: clusterIP,
		externalIPs:  addressesIn(family, s.ExternalIPs),
		balancerIPs:  addressesIn(family, s.LoadBalancerIPs),
		sourceRanges: services.SortedRanges(family.Ranges(s.LoadBalancerSourceRanges)),
	}
	w.allow = w.allowChain()
	for i, label := range s.PortLabels() {
		w.write(s.Ports[i], label)
	}
	if port := s.HealthCheckNodePort; port != 0 {
		w.open(openPortTree, spot{protocol: services.TCP, first: port, last: port})
	}
	return p
}

// portWriter adds the ports of one service to its part, one after another.
type portWriter struct {
	*part
	family       services.Family
	host         *Host
	clusterIP    netip.Addr
	externalIPs  []netip.Addr
	balancerIPs  []netip.Addr
	sourceRanges []netip.Prefix
	allow        string // the name of the allow_from chain, if any

	port       services.Port
	name, hash string
}

func (w *portWriter) chain(name string, r *rules) string {
	w.chains = append(w.chains, namedChain{name, r.text()})
	return name
}

func (w *portWriter) write(port services.Port, label string) {
	s := w.service
	w.port, w.name = port, portName(s.Name, label)
	w.hash = suffix(w.name + port.Protocol.String())

	external := port.NodePort != 0 || len(w.externalIPs)+len(w.balancerIPs) > 0
	internalLocal := s.InternalPolicy == services.PolicyLocal
	externalLocal := external && s.ExternalPolicy == services.PolicyLocal

	all := s.TargetsFrom(port, w.family, w.failing, &w.host.Locality)
	var local []services.Target
	if picksLocally(s, port) {
		local = s.Targets(port, w.family, w.failing, &w.host.Locality)
		if len(all) > 0 {
			w.pickChain(prefixLocal, local, chainDrop)
		} else {
			w.pickChain(prefixLocal, nil, chainRefuse)
		}
	}
	w.pickChain(prefixService, all, chainRefuse)
	// With a Local policy even a pod of another node keeps its source.
	w.hairpins(all, externalLocal)
	w.hairpins(local, true)

	if internalLocal {
		w.clusterLeaf(prefixLocal+w.hash, local)
	} else {
		w.clusterLeaf(prefixService+w.hash, all)
	}
	if externalLocal {
		all = slices.Concat(all, local)
	}
	if external {
		w.externalLeaves(all)
	}
}

func (w *portWriter) at(addr netip.Addr) spot {
	return spot{addr, w.port.Protocol, w.port.Port, w.port.Last()}
}

func (w *portWriter) clusterLeaf(chain string, targets []services.Target) {
	at := w.at(w.clusterIP)
	var mark string
	if !services.InRanges(w.host.ServiceRanges, w.clusterIP) {
		mark = lines(at.match() + "-j " + chainCluster)
	}
	w.dispatch(addressTree, at, mark, chain, w.keptTargets(targets))
}

func (w *portWriter) externalLeaves(targets []services.Target) {
	kept := w.keptTargets(targets)
	external := w.externalChain()
	balancer := external
	if len(w.balancerIPs) > 0 && len(w.sourceRanges) > 0 {
		balancer = w.firewallChain(external, len(targets) > 0)
	}
	for _, addr := range w.port.NotAt.Without(w.balancerIPs) {
		if addr != w.clusterIP {
			w.dispatch(addressTree, w.at(addr), "", balancer, kept)
		}
	}
	for _, addr := range w.port.NotAt.Without(w.externalIPs) {
		// Listed as both, an address keeps its source ranges.
		if _, both := slices.BinarySearchFunc(w.balancerIPs, addr, netip.Addr.Compare); !both && addr != w.clusterIP {
			w.dispatch(addressTree, w.at(addr), "", external, kept)
		}
	}
	if port := w.port.NodePort; port != 0 {
		w.dispatch(nodePortTree, spot{protocol: w.port.Protocol, first: port, last: port}, "", external, kept)
	}
}

// dispatch adds the one rule that carries the service's name: legacy iptables
// copies the whole table on every write, and a comment triples a rule's size.
func (w *portWriter) dispatch(kind treeKind, at spot, before, chain string, kept []netip.AddrPort) {
	rule := before + at.match() + comment(strings.TrimSuffix(w.name, ":")) + "-g " + chain + "\n"
	w.leaves[kind] = append(w.leaves[kind], leaf{at, rule})
	w.frontends = append(w.frontends, frontend{at, kept, w.service})
}

func (w *portWriter) open(kind treeKind, at spot) {
	w.leaves[kind] = append(w.leaves[kind], leaf{at, at.match() + comment(w.service.Name.String()) + "-j ACCEPT\n"})
}

func (w *portWriter) hairpins(targets []services.Target, every bool) {
	for _, t := range targets {
		if every || w.host.mayHost(t.Endpoint) {
			self := only(t.Address.Addr())
			w.leaves[hairpinTree] = append(w.leaves[hairpinTree], leaf{spot{address: self.Addr()}, lines(from(self) + to(self) + masquerade(w.host))})
		}
	}
}

func (w *portWriter) allowChain() string {
	if len(w.service.AllowFrom) == 0 {
		return ""
	}
	var r rules
	for _, allowed := range services.SortedRanges(w.family.Ranges(w.service.AllowFrom)) {
		r.add(from(allowed), "-j RETURN")
	}
	r.add(fromHost, "-j RETURN")
	r.add("-j ", chainDrop)
	return w.chain(prefixAllow+suffix(w.service.Name.String()), &r)
}

func (w *portWriter) externalChain() string {
	var r rules
	if w.service.ExternalPolicy == services.PolicyCluster {
		r.add("-j ", chainMasq)
		r.add("-g ", prefixService, w.hash)
		return w.chain(prefixExternal+w.hash, &r)
	}
	// The host and pods would have come back through the load balancer, so
	// every endpoint is theirs.
	r.add("-j ", chainKeep)
	r.add(fromHost, "-j ", chainMasq)
	r.add(fromHost, "-g ", prefixService, w.hash)
	for _, pods := range w.host.PodRanges {
		r.add(from(pods), "-g ", prefixService, w.hash)
	}
	r.add("-g ", prefixLocal, w.hash)
	return w.chain(prefixExternal+w.hash, &r)
}

func (w *portWriter) firewallChain(next string, served bool) string {
	var r rules
	if !served {
		// A port with no endpoint refuses everyone.
		r.add("-g ", next)
		return w.chain(prefixFirewall+w.hash, &r)
	}
	for _, allowed := range w.sourceRanges {
		r.add(from(allowed), "-g ", next)
	}
	// A host that holds the load balancer's address sends from it.
	if slices.ContainsFunc(w.host.Addresses, func(a netip.Addr) bool { return services.InRanges(w.sourceRanges, a) }) {
		for _, addr := range w.balancerIPs {
			r.add(from(only(addr)), "-g ", next)
		}
	}
	r.add("-j ", chainDrop)
	return w.chain(prefixFirewall+w.hash, &r)
}
