package doctor

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/netfilter"
	"stillproxy/route"
	"stillproxy/services"
)

// A client stands for those whose packets come in by one link. With no link it is this host.
type client struct {
	name, link string
	addr       netip.Addr
	group      netip.Prefix // that addr stands for, if it is not exact
	// subnet is where such clients are, and own this host's address beside them.
	subnet        netip.Prefix
	own           netip.Addr
	optionalRoute bool
}

type clients struct {
	pods      []client // of this node
	outsiders []client // on each LAN, and behind each default gateway
	peers     []client // other nodes and their pods
}

func (e *exam) clientsIn(family services.Family) (all clients) {
	defaults := slices.DeleteFunc(e.host.ReadTable(unix.RT_TABLE_UNSPEC), func(r route.Route) bool {
		return !r.IsDefault() || !family.Has(r.Range.Addr())
	})
	for _, link := range e.host.Links {
		for _, own := range family.Ranges(link.Addresses) {
			c := client{link: link.Name, addr: tracer.NeighbourIn(own, own.Addr()), subnet: own.Masked(), own: own.Addr()}
			uplink := slices.ContainsFunc(defaults, func(r route.Route) bool { return r.Link == link })
			switch {
			case !link.Up || link.Name == tracer.Loopback || link.Overlay || link.Kind == "tuntap":
			case link.IsBridge() && !uplink && e.host.IsPod(c.own) || link == e.host.Bridge:
				c.name = "pods on " + link.Name
				if c.addr.IsValid() && (!link.IsBridge() || len(link.Ports) > 0) {
					all.pods = append(all.pods, c)
				}
			case uplink || !e.host.IsPod(c.own) && !link.IsGuestBridge():
				// A bridge of guests is no LAN: their owner may well keep them apart.
				c.name, c.group, c.optionalRoute = "outside ("+link.Name+")", c.subnet, e.linkTo(c.addr) != link.Name
				if c.addr.IsValid() && (uplink || !c.optionalRoute) {
					all.outsiders = append(all.outsiders, c)
				}
				if uplink {
					// A second uplink may be a spare one, unless it has a routing table of its own.
					c.addr, c.subnet = route.FarAway[family], netip.Prefix{}
					c.group = netip.PrefixFrom(c.addr, 0)
					c.optionalRoute = !slices.ContainsFunc(defaults, func(r route.Route) bool { return r.Link == link && r.Table != unix.RT_TABLE_MAIN })
					all.outsiders = append(all.outsiders, c)
				}
			}
		}
	}
	routed := false // One pod with a link of its own stands for all.
	e.eachEndpoint(func(_ *services.Service, endpoint *services.Endpoint) {
		if addr := endpoint.Address; !routed && family.Has(addr) && e.isLocalPod(addr) && !e.host.Hop(addr).Link.IsBridge() {
			link := e.host.Hop(addr).Device
			routed, all.pods = true, append(all.pods, client{name: "the pod on " + link, link: link, addr: addr})
		}
	})
	for _, r := range e.podRoutes() {
		addr := cmp.Or(tracer.NeighbourIn(r.Range, r.Via), r.Range.Addr())
		if !family.Has(addr) || e.linkTo(addr) != r.Device || slices.ContainsFunc(all.peers, func(c client) bool { return c.link == r.Device }) {
			continue
		}
		all.peers = append(all.peers, client{link: r.Device, addr: addr, group: r.Range, subnet: e.host.PodRangeOf(r.Range)})
		// With no overlay, what a node masquerades comes from its LAN address.
		if i := slices.IndexFunc(all.outsiders, func(c client) bool { return c.subnet.Contains(r.Via) }); i >= 0 {
			all.peers = append(all.peers, client{link: r.Device, addr: r.Via, subnet: all.outsiders[i].subnet})
		}
	}
	return all
}

// podRoutes returns the main table's routes to the pods of other nodes.
func (e *exam) podRoutes() []route.Route {
	return slices.DeleteFunc(slices.Clone(e.host.MainRoutes()), func(r route.Route) bool {
		pods := e.host.IsPod(r.Range.Addr()) || strings.HasPrefix(r.Device, "flannel") && r.Range.Addr().IsGlobalUnicast()
		return !pods || r.IsDefault() || !r.Via.IsValid() && !e.host.Named(r.Device).Overlay
	})
}

// linkTo names the link of the main table's route, whatever routing rules say.
func (e *exam) linkTo(addr netip.Addr) string { return e.host.MainRoute(addr).Device }

func (e *exam) isLocalPod(addr netip.Addr) bool {
	hop := e.host.Hop(addr)
	return hop.Link != nil && !hop.IsLocal() && !hop.Via.IsValid() && e.host.IsPod(addr) && (hop.Link.IsBridge() || hop.Link.IsPair())
}

func (e *exam) answersNodePortsAt(addr netip.Addr) bool {
	return e.plans[services.FamilyOf(addr)].Host.AnswersNodePortsAt(addr)
}

// nodePortAddress returns the address at which pods and the host would dial a node port.
func (e *exam) nodePortAddress(family services.Family) netip.Addr {
	for _, addr := range append([]netip.Addr{e.wayOut(family).Source}, e.host.Locality.Addresses...) {
		if family.Has(addr) && e.answersNodePortsAt(addr) {
			return addr
		}
	}
	return netip.Addr{}
}

// A tunnel is the way of an overlay's own packets to one other node.
type tunnel struct {
	link      string
	own, peer netip.Addr // own is zero where routing picks it
	port      uint16     // of UDP, or else:
	carrier   uint8
}

// tunnels lists those of the VXLAN, Geneve, IPIP and GRE links that lead to pods.
func (e *exam) tunnels() (all []tunnel) {
	routes := e.podRoutes()
	for _, link := range e.host.Links {
		t := tunnel{link: link.Name}
		var peers []netip.Addr
		switch link := link.Details.(type) {
		case *netlink.Vxlan:
			t.own, t.port, peers = netfilter.Addr(link.SrcAddr), uint16(link.Port), []netip.Addr{netfilter.Addr(link.Group)}
			entries, _ := netlink.NeighList(link.Index, unix.AF_BRIDGE)
			for _, entry := range entries {
				peers = append(peers, netfilter.Addr(entry.IP))
			}
		case *netlink.Geneve:
			t.port, peers = link.Dport, []netip.Addr{netfilter.Addr(link.Remote)}
		case *netlink.Iptun:
			t.own, t.carrier, peers = netfilter.Addr(link.Local), unix.IPPROTO_IPIP, []netip.Addr{netfilter.Addr(link.Remote)}
		case *netlink.Gretun:
			t.own, t.carrier, peers = netfilter.Addr(link.Local), unix.IPPROTO_GRE, []netip.Addr{netfilter.Addr(link.Remote)}
		case *netlink.Gretap:
			t.own, t.carrier, peers = netfilter.Addr(link.Local), unix.IPPROTO_GRE, []netip.Addr{netfilter.Addr(link.Remote)}
		}
		used := slices.DeleteFunc(slices.Clone(routes), func(r route.Route) bool { return r.Device != t.link })
		for _, r := range used {
			// With no far end of its own, as Calico's tunl0, it sends to a route's gateway.
			if t.carrier != 0 && !peers[0].IsGlobalUnicast() {
				peers = append(peers, r.Via)
			}
		}
		for _, t.peer = range peers {
			if t.peer.IsGlobalUnicast() && len(used) > 0 {
				all = append(all, t)
			}
		}
	}
	return all
}
