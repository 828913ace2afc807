package explain

import (
	"cmp"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane"
	"stillproxy/route"
	"stillproxy/services"
)

const loopback = "lo"

// host answers questions about this host's network, each once.
type host struct {
	*dataplane.Site
	routes  map[query]way
	sockets map[services.Protocol][]netip.AddrPort
}

// query is the arguments of "ip route get".
type query struct {
	to, from netip.Addr
	in       string
	mark     uint32
}

// way is the kernel's answer to a query.
type way struct {
	kind        int // such as unix.RTN_LOCAL
	index       int
	link        string
	via, source netip.Addr
	err         error
}

func (h *host) lookUp(q query) way {
	found, known := h.routes[q]
	if !known {
		found = routeGet(&netlink.Handle{}, q)
		if link := h.Net.Link(found.index); link != nil {
			found.link = link.Name
		}
		h.routes[q] = found
	}
	return found
}

func routeGet(handle *netlink.Handle, q query) way {
	routes, err := handle.RouteGetWithOptions(q.to.AsSlice(), &netlink.RouteGetOptions{SrcAddr: q.from.AsSlice(), Iif: q.in, Mark: q.mark})
	if err != nil || len(routes) == 0 {
		return way{err: cmp.Or[error](err, unix.ENETUNREACH)}
	}
	r := routes[0]
	return way{kind: r.Type, index: r.LinkIndex, via: addrOf(r.Gw), source: cmp.Or(q.from, addrOf(r.Src))}
}

func addrOf(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

func (h *host) isLocal(addr netip.Addr) bool { return h.lookUp(query{to: addr}).kind == unix.RTN_LOCAL }

// wayBack names the link that leads to an address.
func (h *host) wayBack(addr netip.Addr) string { return h.lookUp(query{to: addr}).link }

// link returns an empty one for a name that the host lacks.
func (h *host) link(name string) *route.Link {
	for _, link := range h.Net.Links {
		if link.Name == name {
			return link
		}
	}
	return &route.Link{}
}

// owner names the link that holds one of the host's addresses.
func (h *host) owner(addr netip.Addr) string {
	for _, link := range h.Net.Links {
		if slices.ContainsFunc(link.Addresses, func(p netip.Prefix) bool { return p.Addr() == addr }) {
			return link.Name
		}
	}
	return loopback
}

func (h *host) isOverlay(name string) bool {
	// Flannel's UDP back end uses a tun device, as virtual machines and VPNs do.
	return strings.HasPrefix(name, "flannel") || slices.Contains([]string{"vxlan", "geneve", "ipip", "gre", "gretap", "wireguard"}, h.link(name).Kind)
}

func (h *host) isPodBridge(name string) bool { return h.Net.HasBridge() && h.Net.Bridge.Name == name }

func (h *host) isPod(addr netip.Addr) bool {
	return services.InRanges(h.PodRanges, addr) || services.InRanges(h.Locality.BridgeSubnets, addr)
}

func (h *host) isRemotePod(addr netip.Addr) bool {
	if !h.isPod(addr) {
		return false
	}
	back := h.lookUp(query{to: addr})
	return back.via.IsValid() || h.isOverlay(back.link)
}

// neighbours reports whether two addresses share a subnet of the link.
func (h *host) neighbours(link string, a, b netip.Addr) bool {
	return slices.ContainsFunc(h.link(link).Addresses, func(p netip.Prefix) bool { return p.Contains(a) && p.Contains(b) })
}

// firstAddress is where REDIRECT sends a packet that came in by a link, or by none.
func (h *host) firstAddress(link string, like netip.Addr) netip.Addr {
	family := services.FamilyOf(like)
	if addresses := family.Ranges(h.link(link).Addresses); len(addresses) > 0 {
		return addresses[0].Addr()
	}
	return [...]netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}[family]
}

// masqueradeAddress picks as the kernel does. In IPv4 that is the link's address
// beside the next hop, else its first, else the first of any link.
func (h *host) masqueradeAddress(out string, nextHop, to netip.Addr) netip.Addr {
	if to.Is6() {
		return h.lookUp(query{to: to}).source
	}
	own := services.IPv4.Ranges(h.link(out).Addresses)
	if i := slices.IndexFunc(own, func(p netip.Prefix) bool { return p.Contains(nextHop) }); i >= 0 {
		return own[i].Addr()
	}
	for _, link := range slices.Concat([]*route.Link{h.link(out)}, h.Net.Links) {
		if addresses := services.IPv4.Ranges(link.Addresses); len(addresses) > 0 {
			return addresses[0].Addr()
		}
	}
	return netip.Addr{}
}

// forwardingOff names the sysctl that keeps a packet from being forwarded, if one does.
func (h *host) forwardingOff(in string, to netip.Addr) string {
	isOff := func(name string) bool {
		on, err := route.Sysctl(name)
		return err == nil && on == 0
	}
	all, own := route.ForwardingSysctl(services.FamilyOf(to)), "net/ipv4/conf/"+in+"/forwarding"
	switch {
	case to.Is4() && !isOff(own):
		return ""
	case isOff(all):
		return strings.ReplaceAll(all, "/", ".")
	case to.Is4():
		return own
	}
	return ""
}

// onBridge returns the host as if a link were its pods' bridge.
func (h *host) onBridge(name string) *route.Host {
	view := *h.Net
	view.Bridge = h.link(name)
	return &view
}

func (h *host) filtersBridge(name string, family services.Family) bool {
	view := h.onBridge(name)
	if !view.HasBridge() {
		return false
	}
	on, _ := view.BridgeFiltered(family)
	return on
}

// lacksHairpin goes by every port of the bridge where the client's is not known.
func (h *host) lacksHairpin(bridge, port string) bool {
	// A promiscuous bridge hands the frame to the host, which routes it back.
	if link, err := netlink.LinkByName(bridge); err != nil || link.Attrs().Promisc != 0 {
		return false
	}
	lacking, _ := h.onBridge(bridge).PortsWithoutHairpin()
	return slices.ContainsFunc(lacking, func(l *route.Link) bool { return port == "" || l.Name == port })
}

// portOf names the bridge's port that an address was last seen behind, if any.
func (h *host) portOf(bridge string, addr netip.Addr) string {
	index := h.link(bridge).Index
	neighbours, _ := netlink.NeighList(index, netlink.FAMILY_ALL)
	i := slices.IndexFunc(neighbours, func(n netlink.Neigh) bool { return addrOf(n.IP) == addr && len(n.HardwareAddr) > 0 })
	if i < 0 {
		return ""
	}
	entries, _ := netlink.NeighList(0, unix.AF_BRIDGE)
	for _, entry := range entries {
		if link := h.Net.Link(entry.LinkIndex); link != nil && entry.MasterIndex == index && slices.Equal(entry.HardwareAddr, neighbours[i].HardwareAddr) {
			return link.Name
		}
	}
	return ""
}

// listens reports whether a socket takes packets for an address. Where the
// kernel does not tell, one is taken to.
func (h *host) listens(protocol services.Protocol, at netip.AddrPort) bool {
	if _, asked := h.sockets[protocol]; !asked {
		h.sockets[protocol] = listening(protocol)
	}
	return h.sockets[protocol] == nil || slices.ContainsFunc(h.sockets[protocol], func(s netip.AddrPort) bool {
		// "::" takes IPv4 too, unless its owner said otherwise.
		return s.Port() == at.Port() && (s.Addr() == at.Addr() || s.Addr().IsUnspecified() && (s.Addr().Is6() || at.Addr().Is4()))
	})
}

func listening(protocol services.Protocol) []netip.AddrPort {
	if protocol == services.SCTP {
		return nil
	}
	list := netlink.SocketDiagTCP
	if protocol == services.UDP {
		list = netlink.SocketDiagUDP
	}
	found := []netip.AddrPort{}
	for _, family := range [...]uint8{unix.AF_INET, unix.AF_INET6} {
		sockets, err := list(family)
		if err != nil {
			return nil
		}
		for _, s := range sockets {
			if s.ID.DestinationPort == 0 {
				found = append(found, netip.AddrPortFrom(addrOf(s.ID.Source), s.ID.SourcePort))
			}
		}
	}
	return found
}
