package doctor

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

// A leg is a kind of connection that must get through this host, and back.
type leg struct {
	tracer.Walk
	kind    legKind
	service services.Name
	what    string // in words
	// pass describes all of its kind, for rules that let them by.
	pass []tracer.Traffic
	// optional means that nothing shows that such a client exists. optionalRoute
	// is the same, for routing alone.
	optional, optionalRoute bool
}

type legKind uint8

const (
	toService     legKind = iota
	toHealthCheck         // from a load balancer
	betweenPods           // which meets the firewall only for the sake of services
	toLocalPod            // translated by another node
	toHostPort            // the same for a host endpoint, or the overlay's own packets
	toOtherNode           // the overlay's own packets
)

// walkedInFull is how many services, and frontends of each, are walked even if an earlier one stands for them.
const walkedInFull = 100

// legMaker makes the legs of one family.
type legMaker struct {
	*exam
	family  services.Family
	clients clients
	classOf func(netip.AddrPort) tracer.Class
	seen    map[any]bool
	legs    []*leg
	untried map[netip.Addr]bool
}

// legs returns those that this host has. Among many services, one stands for all
// that no rule or route tells from it. The addresses of the others are added to untried.
func (e *exam) legs(family services.Family, rules *tracer.Ruleset, untried map[netip.Addr]bool) []*leg {
	m := &legMaker{exam: e, family: family, clients: e.clientsIn(family), classOf: rules.Classes(e.host), seen: map[any]bool{}}
	m.untried = untried
	planned := slices.Collect(e.plans[family].Services())
	// A jump that is missing altogether is the rules check's finding.
	if rules.Hooked() {
		floating := 0
		for i, s := range planned {
			// A standby gets no traffic that would show a fault.
			floats := floating < walkedInFull && e.floats(s)
			if floats {
				floating++
			}
			m.addService(s, i < walkedInFull || floats)
		}
		for _, at := range e.plans[family].Host.DNSSockets() {
			m.addFrontend(services.Name{}, "built-in DNS", plan.Frontend{Socket: at}, nil)
		}
	}
	for _, pod := range m.clients.pods {
		if pod.subnet.IsValid() {
			// Each end stands for any pod, so a rule that shields one does not stop it.
			pod.group = pod.subnet
			l := m.add(betweenPods, pod, tracer.Target{To: netip.AddrPortFrom(tracer.NeighbourIn(pod.subnet, pod.own, pod.addr), 0)}, "traffic between "+pod.name)
			l.Destinations, l.pass = pod.subnet, []tracer.Traffic{{In: pod.link, Out: pod.link}}
		}
	}
	for _, s := range planned {
		m.addArrivals(s)
	}
	m.addOverlay()
	return m.legs
}

func (e *exam) floats(s *plan.Service) bool {
	for _, port := range s.Ports {
		if slices.ContainsFunc(port.Frontends, func(f plan.Frontend) bool { return services.InSorted(e.Floating, f.Address) }) {
			return true
		}
	}
	return false
}

func (m *legMaker) add(kind legKind, from client, to tracer.Target, what string) *leg {
	l := &leg{kind: kind, Walk: tracer.Walk{Direct: kind != toService}, what: what, optionalRoute: from.optionalRoute}
	if l.Target, l.Client = to, m.host.Client(netip.Addr{}, to.To.Addr()); from.link != "" {
		l.Client = m.host.Arrival(from.addr, from.link, to.To.Addr())
		l.Client.Group = from.group
	}
	// Its owner may well have shut such a network in, or its containers off from each other.
	l.optional = m.host.IsPrivate(from.addr)
	l.pass = []tracer.Traffic{{Protocol: to.Protocol, Port: to.To.Port()}}
	m.legs = append(m.legs, l)
	return l
}

// class is all that rules and routes can tell of an address and port.
type class struct {
	ranges tracer.Class
	link   string
	via    netip.Addr
}

func (m *legMaker) class(at netip.AddrPort) class {
	hop := m.host.Hop(at.Addr())
	return class{m.classOf(at), hop.Device, hop.Via}
}

func (m *legMaker) isNew(key any) bool {
	seen := m.seen[key]
	m.seen[key] = true
	return !seen
}

func (m *legMaker) addService(s *plan.Service, inFull bool) {
	type kind struct {
		frontend, endpoint class
		plan.Kind
		services.Protocol
		services.Policy
		traits [3]bool
		// In a service that is walked in full, no address stands for another.
		address netip.Addr
	}
	frontends := 0
	for _, port := range s.Ports {
		for _, f := range port.Frontends {
			k := kind{frontend: m.class(netip.AddrPortFrom(f.Address, f.First)), Kind: f.Kind, Protocol: f.Protocol, Policy: f.Policy}
			k.traits = [...]bool{m.owns(f.Address), s.AllowFrom != nil, port.External != nil && port.External.Balancer != nil}
			if inFull {
				k.address = f.Address
			}
			frontends++
			walk := false
			for _, t := range port.Targets() {
				k.endpoint = m.class(t.Address)
				walk = m.isNew(k) || inFull && frontends <= walkedInFull || walk
			}
			if walk {
				m.addFrontend(s.Name, s.Name.String(), f, m.clients.outsiders)
			} else if len(port.Targets()) > 0 && !inFull {
				m.untried[f.Address] = true
			}
		}
	}
	for _, from := range m.clients.outsiders {
		if port := s.HealthPort; port != 0 && m.answersNodePortsAt(from.own) {
			m.add(toHealthCheck, from, tracer.Target{To: netip.AddrPortFrom(from.own, port)}, fmt.Sprintf("health checks of %s on port %d", s.Name, port))
		}
	}
}

func (m *legMaker) addFrontend(service services.Name, name string, f plan.Frontend, outsiders []client) {
	// A finding speaks of the first client, so those come first whom the frontend is for.
	clients := slices.Concat(m.clients.pods, []client{{name: "this host"}}, outsiders)
	if f.Kind != plan.ClusterIP {
		clients = slices.Concat(outsiders, clients[:len(clients)-len(outsiders)])
	}
	for _, from := range clients {
		addr, outside := f.Address, slices.Contains(outsiders, from)
		if f.Kind == plan.NodePort {
			addr = from.own
			if !outside {
				addr = m.nodePortAddress(m.family)
			}
			if !m.answersNodePortsAt(addr) {
				continue
			}
		}
		if m.owns(addr) && slices.Contains(m.Settings.ProtectedPorts, f.First) {
			continue
		}
		to := tracer.Target{To: netip.AddrPortFrom(addr, f.First), Protocol: f.Protocol}
		l := m.add(toService, from, to, "traffic from "+from.name+" to "+name)
		l.ClassOf = func(endpoint netip.AddrPort) any { return m.class(endpoint) }
		// Only a machine with a route for the service range can dial a cluster IP.
		l.service, l.pass, l.optional = service, []tracer.Traffic{{Mark: 1 << m.Settings.MasqueradeBit}}, l.optional || outside && f.Kind == plan.ClusterIP
	}
}

// addArrivals adds what other nodes send to the service's endpoints on this one.
func (m *legMaker) addArrivals(s *plan.Service) {
	for _, port := range s.Ports {
		if !slices.ContainsFunc(port.Frontends, func(f plan.Frontend) bool { return f.Policy != services.PolicyLocal }) {
			continue
		}
		for _, t := range port.Cluster {
			addr, to := t.Address.Addr(), tracer.Target{To: t.Address, Protocol: port.Protocol}
			if m.owns(addr) && m.isNew(to) {
				for _, from := range m.clients.outsiders {
					if from.subnet.Contains(addr) {
						l := m.add(toHostPort, from, to, fmt.Sprintf("traffic from other nodes to %s/%s, an endpoint of %s", to.To, to.Protocol, s.Name))
						l.optional = len(m.clients.peers) == 0 && len(m.Catalog.Cluster().Nodes) < 2
					}
				}
			} else if m.isLocalPod(addr) && !m.host.IsPrivate(addr) && m.isNew([...]any{m.class(t.Address), port.Protocol}) {
				for _, from := range m.clients.peers {
					l := m.add(toLocalPod, from, to, fmt.Sprintf("traffic from other nodes on %s to the pod %s of %s", from.link, to.To, s.Name))
					pods := m.host.PodRangeOf(netip.PrefixFrom(addr, addr.BitLen()))
					l.service, l.pass = s.Name, []tracer.Traffic{{In: from.link, From: from.subnet, To: pods}, {Out: from.link, From: pods, Replies: true}}
				}
			}
		}
	}
}

func (m *legMaker) addOverlay() {
	for _, t := range m.tunnels() {
		if !m.family.Has(t.peer) {
			continue
		}
		out := m.host.Client(netip.Addr{}, t.peer)
		if !t.own.IsGlobalUnicast() {
			t.own = out.Source
		}
		link := cmp.Or(m.linkTo(t.peer), out.Interface)
		if !m.isNew([...]any{t.link, link, m.classOf(netip.AddrPortFrom(t.peer, t.port))}) {
			continue
		}
		what := fmt.Sprintf("the packets of the overlay %s (UDP port %d)", t.link, t.port)
		if t.carrier != 0 {
			what = fmt.Sprintf("the packets of the overlay %s (IP protocol %d)", t.link, t.carrier)
		}
		add := func(kind legKind, from client, to netip.Addr, way string) {
			l := m.add(kind, from, tracer.Target{To: netip.AddrPortFrom(to, t.port), Protocol: services.UDP}, what+way+t.peer.String())
			l.OneWay, l.Carrier, l.pass[0].Carrier = true, t.carrier, t.carrier
		}
		add(toOtherNode, client{}, t.peer, " to ")
		if t.own.IsValid() && link != "" {
			add(toHostPort, client{addr: t.peer, link: link}, t.own, " from ")
		}
	}
}
