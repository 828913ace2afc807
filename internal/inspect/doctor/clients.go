package doctor

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"stillproxy/internal/inspect/tracer"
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
	net, routes := e.host.Net, e.host.Routes(unix.RT_TABLE_UNSPEC)
	for _, link := range net.Links {
		for _, own := range family.Ranges(link.Addresses) {
			c := client{link: link.Name, addr: neighbourIn(own, own.Addr()), subnet: own.Masked(), own: own.Addr()}
			isDefault := func(r tracer.Route) bool { return r.Link == link.Name && r.To.Bits() == 0 && family.Has(r.To.Addr()) }
			switch uplink := slices.ContainsFunc(routes, isDefault); {
			case !link.Up || link.Name == tracer.Loopback || e.host.IsOverlay(link.Name) || link.Kind == "tuntap":
			case link.Kind == "bridge" && !uplink && e.host.IsPod(c.own) || link == net.Bridge:
				if c.name = "pods on " + link.Name; c.addr.IsValid() && (link.Kind != "bridge" || len(e.portsOf(link)) > 0) {
					all.pods = append(all.pods, c)
				}
			case uplink || !e.host.IsPod(c.own) && (link.Kind != "bridge" || len(e.portsOf(link)) > 0 && !e.holdsGuests(link)):
				// A bridge of guests is no LAN: their owner may well keep them apart.
				c.name, c.group, c.optionalRoute = "outside ("+link.Name+")", c.subnet, e.linkTo(c.addr) != link.Name
				if c.addr.IsValid() && (uplink || !c.optionalRoute) {
					all.outsiders = append(all.outsiders, c)
				}
				if uplink {
					// A second uplink may be a spare one, unless it has a routing table of its own.
					c.addr, c.subnet = tracer.FarAway[family], netip.Prefix{}
					c.group = netip.PrefixFrom(c.addr, 0)
					c.optionalRoute = !slices.ContainsFunc(routes, func(r tracer.Route) bool { return isDefault(r) && r.Table != unix.RT_TABLE_MAIN })
					all.outsiders = append(all.outsiders, c)
				}
			}
		}
	}
	routed := false // One pod with a link of its own stands for all.
	e.eachEndpoint(func(_ *services.Service, endpoint *services.Endpoint) {
		if addr := endpoint.Address; !routed && family.Has(addr) && e.isLocalPod(addr) && e.hops[addr].Link.Kind != "bridge" {
			link := e.hops[addr].Link.Name
			routed, all.pods = true, append(all.pods, client{name: "the pod on " + link, link: link, addr: addr})
		}
	})
	for _, r := range e.podRoutes() {
		addr := cmp.Or(neighbourIn(r.To, r.Via), r.To.Addr())
		if !family.Has(addr) || e.linkTo(addr) != r.Link || slices.ContainsFunc(all.peers, func(c client) bool { return c.link == r.Link }) {
			continue
		}
		all.peers = append(all.peers, client{link: r.Link, addr: addr, group: r.To, subnet: e.podRangeOf(r.To)})
		// With no overlay, what a node masquerades comes from its LAN address.
		if i := slices.IndexFunc(all.outsiders, func(c client) bool { return c.subnet.Contains(r.Via) }); i >= 0 {
			all.peers = append(all.peers, client{link: r.Link, addr: r.Via, subnet: all.outsiders[i].subnet})
		}
	}
	return all
}

// portsOf returns the kinds of a bridge's ports.
func (e *exam) portsOf(bridge *route.Link) (kinds []string) {
	for _, link := range e.links {
		if link.Attrs().MasterIndex == bridge.Index {
			kinds = append(kinds, link.Type())
		}
	}
	return kinds
}

// holdsGuests reports whether a link is a bridge with only containers and virtual machines on it.
func (e *exam) holdsGuests(link *route.Link) bool {
	if link == nil || link.Kind != "bridge" || link == e.hops[tracer.FarAway[services.IPv4]].Link {
		return false
	}
	kinds := e.portsOf(link)
	return len(kinds) > 0 && !slices.ContainsFunc(kinds, func(kind string) bool { return kind != "veth" && kind != "tuntap" })
}

// neighbourIn returns an address of the subnet other than those taken, if it has one.
func neighbourIn(subnet netip.Prefix, taken ...netip.Addr) netip.Addr {
	addr := subnet.Masked().Addr().Next()
	for slices.Contains(taken, addr) && addr.IsValid() {
		addr = addr.Next()
	}
	if !subnet.Contains(addr) {
		return netip.Addr{}
	}
	return addr
}

// podRoutes returns the main table's routes to the pods of other nodes.
func (e *exam) podRoutes() []tracer.Route {
	return slices.DeleteFunc(slices.Clone(e.host.MainRoutes()), func(r tracer.Route) bool {
		pods := e.host.IsPod(r.To.Addr()) || strings.HasPrefix(r.Link, "flannel") && r.To.Addr().IsGlobalUnicast()
		return !pods || r.To.Bits() == 0 || !r.Via.IsValid() && !e.host.IsOverlay(r.Link)
	})
}

// podRangeOf widens a subnet to the pod range that it lies in.
func (e *exam) podRangeOf(subnet netip.Prefix) netip.Prefix {
	for _, pods := range slices.Concat(e.host.PodRanges, e.host.Locality.BridgeSubnets) {
		if pods.Contains(subnet.Addr()) && pods.Bits() <= subnet.Bits() {
			return pods
		}
	}
	return subnet
}

// linkTo names the link of the main table's route, whatever routing rules say.
func (e *exam) linkTo(addr netip.Addr) string { return e.host.MainRoute(addr).Link }

func (e *exam) isLocalPod(addr netip.Addr) bool {
	hop := e.hops[addr]
	return hop.Link != nil && !hop.Local && !hop.Via.IsValid() && e.host.IsPod(addr) && slices.Contains([]string{"bridge", "veth", "netkit"}, hop.Link.Kind)
}

func (e *exam) answersNodePortsAt(addr netip.Addr) bool {
	ranges := services.FamilyOf(addr).Ranges(e.host.NodePortRanges)
	return e.owns(addr) && (len(ranges) == 0 || services.InRanges(ranges, addr))
}

// nodePortAddress returns the address at which pods and the host would dial a node port.
func (e *exam) nodePortAddress(family services.Family) netip.Addr {
	for _, addr := range append([]netip.Addr{e.hops[tracer.FarAway[family]].Source}, e.host.Locality.Addresses...) {
		if family.Has(addr) && e.answersNodePortsAt(addr) {
			return addr
		}
	}
	return netip.Addr{}
}

func linkName(hop route.Hop) string { return cmp.Or(hop.Link, &route.Link{}).Name }

// A tunnel is the way of an overlay's own packets to one other node.
type tunnel struct {
	link      string
	own, peer netip.Addr // own is zero where routing picks it
	port      uint16     // of UDP, or else:
	carrier   uint8
}

// tunnels lists those of the VXLAN, Geneve, IPIP and GRE links that lead to pods.
func (e *exam) tunnels() (all []tunnel) {
	addrOf := func(ip []byte) netip.Addr { addr, _ := netip.AddrFromSlice(ip); return addr.Unmap() }
	routes := e.podRoutes()
	for _, link := range e.links {
		t := tunnel{link: link.Attrs().Name}
		var peers []netip.Addr
		switch link := link.(type) {
		case *netlink.Vxlan:
			t.own, t.port, peers = addrOf(link.SrcAddr), uint16(link.Port), []netip.Addr{addrOf(link.Group)}
			entries, _ := netlink.NeighList(link.Index, unix.AF_BRIDGE)
			for _, entry := range entries {
				peers = append(peers, addrOf(entry.IP))
			}
		case *netlink.Geneve:
			t.port, peers = link.Dport, []netip.Addr{addrOf(link.Remote)}
		case *netlink.Iptun:
			t.own, t.carrier, peers = addrOf(link.Local), unix.IPPROTO_IPIP, []netip.Addr{addrOf(link.Remote)}
		case *netlink.Gretun:
			t.own, t.carrier, peers = addrOf(link.Local), unix.IPPROTO_GRE, []netip.Addr{addrOf(link.Remote)}
		case *netlink.Gretap:
			t.own, t.carrier, peers = addrOf(link.Local), unix.IPPROTO_GRE, []netip.Addr{addrOf(link.Remote)}
		}
		used := slices.DeleteFunc(slices.Clone(routes), func(r tracer.Route) bool { return r.Link != t.link })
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
