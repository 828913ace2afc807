package doctor

import (
	"cmp"
	"fmt"
	"net/netip"
	"strconv"

	"stillproxy/route"
	"stillproxy/services"
)

// A packet is the first of a flow that must get through. What is not known of it
// is left zero.
type packet struct {
	kind     packetKind
	service  services.Name
	protocol services.Protocol
	source   netip.Addr
	// It is addressed to dialled until the nat table, and to target after it.
	dialled, target netip.AddrPort
	in, out         string
	fromHost        bool
	// These say whether dialled and target are the host's own addresses.
	dialsHost, endsHere bool
	mark                uint32 // our bit
}

type packetKind uint8

const (
	toService     packetKind = iota
	toNeighbour              // between two pods, which meets the firewall only for the sake of services
	toHealthCheck            // from a load balancer to a health check node port
)

func (p *packet) String() string {
	from := "outside"
	if p.fromHost {
		from = "this host"
	} else if p.source.IsValid() {
		from = "pods on " + p.in
	}
	switch p.kind {
	case toNeighbour:
		return "traffic between " + from
	case toHealthCheck:
		return fmt.Sprintf("health checks of %s on port %d", p.service, p.target.Port())
	}
	return fmt.Sprintf("traffic from %s to %s", from, p.service)
}

// meets reports whether the packet comes by a hook.
func (p *packet) meets(hook string) bool {
	switch hook {
	case "prerouting":
		return !p.fromHost
	case "output":
		return p.fromHost
	case "input":
		return p.endsHere && !p.fromHost
	case "forward":
		return !p.endsHere && !p.fromHost
	}
	return false
}

// passIPTables and passNFT are matches for all packets of the kind, and no others.
func (p *packet) passIPTables(mark string) []string {
	switch p.kind {
	case toNeighbour:
		return []string{"-i", p.in, "-o", p.out}
	case toHealthCheck:
		return []string{"-p", "tcp", "--dport", strconv.Itoa(int(p.target.Port()))}
	}
	return []string{"-m", "connmark", "--mark", mark + "/" + mark, "-m", "conntrack", "--ctstate", "DNAT"}
}

func (p *packet) passNFT(mark string) string {
	switch p.kind {
	case toNeighbour:
		return fmt.Sprintf("iifname %q oifname %q", p.in, p.out)
	case toHealthCheck:
		return fmt.Sprintf("tcp dport %d", p.target.Port())
	}
	return "ct mark and " + mark + " == " + mark + " ct status dnat"
}

func (e *exam) mark() string { return fmt.Sprintf("%#x", 1<<e.Settings.MasqueradeBit) }

// packets returns a packet for each way into each service port: from this host
// and a pod to each endpoint, and from outside to each external address.
func (e *exam) packets(family services.Family) []packet {
	if e.samples[family] != nil || !e.speaks(family) {
		return e.samples[family]
	}
	maker := packetMaker{exam: e, family: family}
	if net := e.site.Net; net.BridgeInUse() {
		for _, own := range family.Ranges(net.Bridge.Addresses) {
			maker.pod, maker.bridge = own.Addr().Next(), net.Bridge.Name
		}
	}
	if out := e.hops[farAway[family]]; out.Link != nil {
		maker.uplink, maker.own = out.Link.Name, out.Source
	}
	for _, s := range e.Catalog.Services() {
		maker.addService(s)
	}
	if maker.pod.IsValid() {
		// It has no destination, so a rule that shields one pod does not stop it.
		maker.list = append(maker.list, packet{kind: toNeighbour, source: maker.pod, in: maker.bridge, out: maker.bridge})
	}
	e.samples[family] = maker.list
	return maker.list
}

type packetMaker struct {
	*exam
	family         services.Family
	pod, own       netip.Addr
	bridge, uplink string
	list           []packet
}

func (m *packetMaker) addService(s *services.Service) {
	clusterIP, served := s.ClusterIP(m.family)
	if !served {
		return
	}
	for _, port := range s.Ports {
		for _, t := range s.Targets(port, m.family, m.Failing[s.Name], m.only(s.InternalPolicy)) {
			if m.hostAnswers(port.Protocol, netip.AddrPortFrom(clusterIP, port.Port)) {
				break
			}
			p := m.to(s, port, netip.AddrPortFrom(clusterIP, port.Port), t)
			if m.pod.IsValid() {
				fromPod := p
				fromPod.source, fromPod.in = m.pod, m.bridge
				m.list = append(m.list, fromPod)
			}
			// The route is looked up anew only after the OUTPUT chains.
			p.source, p.out, p.fromHost = m.hops[clusterIP].Source, linkName(m.hops[clusterIP]), true
			m.list = append(m.list, p)
		}
		doors := m.externalDoors(s, port)
		if len(doors) == 0 {
			continue
		}
		for _, t := range s.Targets(port, m.family, m.Failing[s.Name], m.only(s.ExternalPolicy)) {
			for _, door := range doors {
				p := m.to(s, port, door, t)
				p.in = m.uplink
				m.list = append(m.list, p)
			}
			doors = doors[:1] // The others are told apart only before translation.
		}
	}
	if port := s.HealthCheckNodePort; port != 0 && m.own.IsValid() {
		at := netip.AddrPortFrom(m.own, port)
		m.list = append(m.list, packet{kind: toHealthCheck, service: s.Name, dialled: at, target: at, in: m.uplink, dialsHost: true, endsHere: true})
	}
}

func (m *packetMaker) only(policy services.Policy) *services.Locality {
	if policy == services.PolicyLocal {
		return &m.site.Locality
	}
	return nil
}

func (m *packetMaker) externalDoors(s *services.Service, port services.Port) (doors []netip.AddrPort) {
	if port.NodePort != 0 && m.answersNodePortsAt(m.own) {
		doors = append(doors, netip.AddrPortFrom(m.own, port.NodePort))
	}
	for _, list := range [][]netip.Addr{s.ExternalIPs, s.LoadBalancerIPs} {
		for _, addr := range port.NotAt.Without(list) {
			if m.family.Has(addr) {
				doors = append(doors, netip.AddrPortFrom(addr, port.Port))
			}
		}
	}
	return doors
}

func (e *exam) answersNodePortsAt(addr netip.Addr) bool {
	ranges := services.FamilyOf(addr).Ranges(e.site.NodePortRanges)
	return e.owns(addr) && (len(ranges) == 0 || services.InRanges(ranges, addr))
}

func (m *packetMaker) to(s *services.Service, port services.Port, door netip.AddrPort, t services.Target) packet {
	hop := m.hops[t.Address.Addr()]
	return packet{
		service: s.Name, protocol: port.Protocol, dialled: door, target: t.Address, out: linkName(hop),
		dialsHost: m.owns(door.Addr()), endsHere: hop.Local, mark: 1 << m.Settings.MasqueradeBit,
	}
}

func linkName(hop route.Hop) string { return cmp.Or(hop.Link, &route.Link{}).Name }
