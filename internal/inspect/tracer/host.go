package tracer

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane"
	"stillproxy/internal/netfilter"
	"stillproxy/route"
	"stillproxy/services"
)

// Loopback is the link by which the host reaches itself.
const Loopback = "lo"

// Host answers questions about this host's network, each once. It is for one goroutine.
type Host struct {
	*dataplane.Host
	// MainRoutes lists the main routing table.
	MainRoutes func() []Route
	// Listeners lists the sockets that wait for clients, or is nil where the kernel does not tell.
	Listeners [services.SCTP + 1]func() map[uint16][]Listener

	sysctl  func(name string) (int, error)
	routes  map[query]way
	bridges map[bridgeFamily]bool
}

type bridgeFamily struct {
	name   string
	family services.Family
}

// NewHost returns a Host that has asked nothing yet.
func NewHost(host *dataplane.Host) *Host {
	h := &Host{Host: host, sysctl: route.Sysctl, routes: map[query]way{}, bridges: map[bridgeFamily]bool{}}
	h.MainRoutes = sync.OnceValue(func() []Route { return h.Routes(unix.RT_TABLE_MAIN) })
	for protocol := range h.Listeners {
		h.Listeners[protocol] = sync.OnceValue(func() map[uint16][]Listener { return listening(services.Protocol(protocol)) })
	}
	return h
}

// query is the arguments of "ip route get".
type query struct {
	to, from netip.Addr
	in       string
	mark     uint32
	// Routing rules may go by these too.
	protocol     uint8
	sport, dport uint16
}

// way is the kernel's answer to a query.
type way struct {
	kind         int // such as unix.RTN_LOCAL
	index, table int
	link         string
	via, source  netip.Addr
	err          error
}

func (h *Host) lookUp(q query) way {
	found, known := h.routes[q]
	if !known {
		found = routeGet(q, h.link(q.in).Index)
		if link := h.Net.Link(found.index); link != nil {
			found.link = link.Name
		}
		h.routes[q] = found
	}
	return found
}

// routeGet makes its own request, as the library's has no protocol and no ports.
func routeGet(q query, in int) (found way) {
	request, bits := nl.NewNetlinkRequest(unix.RTM_GETROUTE, 0), uint8(q.to.BitLen())
	request.AddData(&nl.RtMsg{RtMsg: unix.RtMsg{
		Family: uint8(nl.GetIPFamily(q.to.AsSlice())), Dst_len: bits, Src_len: uint8(q.from.BitLen()), Flags: unix.RTM_F_LOOKUP_TABLE,
	}})
	for kind, value := range map[int][]byte{
		unix.RTA_DST: q.to.AsSlice(), unix.RTA_SRC: q.from.AsSlice(), unix.RTA_IIF: nl.Uint32Attr(uint32(in)), unix.RTA_MARK: nl.Uint32Attr(q.mark),
		unix.RTA_IP_PROTO: {q.protocol}, unix.RTA_SPORT: nl.BEUint16Attr(q.sport), unix.RTA_DPORT: nl.BEUint16Attr(q.dport),
	} {
		if kind == unix.RTA_DST || slices.ContainsFunc(value, func(b byte) bool { return b != 0 }) {
			request.AddData(nl.NewRtAttr(kind, value))
		}
	}
	answers, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWROUTE)
	if err != nil || len(answers) == 0 {
		return way{err: cmp.Or[error](err, unix.ENETUNREACH)}
	}
	found = way{kind: int(nl.DeserializeRtMsg(answers[0]).Type), source: q.from}
	attributes, _ := nl.ParseRouteAttr(answers[0][unix.SizeofRtMsg:])
	for _, a := range attributes {
		switch a.Attr.Type {
		case unix.RTA_OIF:
			found.index = int(nl.NativeEndian().Uint32(a.Value))
		case unix.RTA_TABLE:
			found.table = int(nl.NativeEndian().Uint32(a.Value))
		case unix.RTA_GATEWAY:
			found.via = netfilter.Addr(a.Value)
		case unix.RTA_PREFSRC:
			found.source = cmp.Or(q.from, netfilter.Addr(a.Value))
		}
	}
	return found
}

var addressTypes = map[int]string{unix.RTN_LOCAL: "LOCAL", unix.RTN_BROADCAST: "BROADCAST", unix.RTN_MULTICAST: "MULTICAST"}

// IsLocal reports whether an address is the host's own.
func (h *Host) IsLocal(addr netip.Addr) bool { return h.lookUp(query{to: addr}).kind == unix.RTN_LOCAL }

// WayTo names the link that leads to an address.
func (h *Host) WayTo(addr netip.Addr) string { return h.lookUp(query{to: addr}).link }

// link returns an empty one for a name that the host lacks.
func (h *Host) link(name string) *route.Link {
	for _, link := range h.Net.Links {
		if link.Name == name {
			return link
		}
	}
	return &route.Link{}
}

// Speaks reports whether a link has an address in the family.
func (h *Host) Speaks(link string, family services.Family) bool {
	return len(family.Ranges(h.link(link).Addresses)) > 0
}

// owner names the link that holds one of the host's addresses.
func (h *Host) owner(addr netip.Addr) string {
	for _, link := range h.Net.Links {
		if slices.ContainsFunc(link.Addresses, func(p netip.Prefix) bool { return p.Addr() == addr }) {
			return link.Name
		}
	}
	return Loopback
}

// IsOverlay reports whether a link is a tunnel that may carry pods' traffic.
func (h *Host) IsOverlay(name string) bool {
	// Flannel's UDP back end uses a tun device, as virtual machines and VPNs do.
	return strings.HasPrefix(name, "flannel") || slices.Contains([]string{"vxlan", "geneve", "ipip", "gre", "gretap", "wireguard"}, h.link(name).Kind)
}

func (h *Host) leadsToGuests(name string) bool {
	return h.link(name).Kind == "bridge" && h.WayTo(FarAway[services.IPv4]) != name
}

// FarAway is looked up, never sent to, to learn the way out of the host.
var FarAway = [2]netip.Addr{netip.MustParseAddr("203.0.113.1"), netip.MustParseAddr("2001:db8::1")}

// IsPod reports whether an address lies in a pod range or on the pods' bridge.
func (h *Host) IsPod(addr netip.Addr) bool {
	return services.InRanges(h.PodRanges, addr) || services.InRanges(h.Locality.BridgeSubnets, addr)
}

// IsPrivate reports whether an address is a container's on a network that only this host knows.
func (h *Host) IsPrivate(addr netip.Addr) bool {
	return services.InRanges(slices.Collect(maps.Keys(h.Private)), addr)
}

// IsRemotePod reports whether an address is a pod of another node.
func (h *Host) IsRemotePod(addr netip.Addr) bool {
	if !h.IsPod(addr) {
		return false
	}
	back := h.lookUp(query{to: addr})
	return back.via.IsValid() || h.IsOverlay(back.link)
}

// neighbours reports whether two addresses share a subnet of the link.
func (h *Host) neighbours(link string, a, b netip.Addr) bool {
	return slices.ContainsFunc(h.link(link).Addresses, func(p netip.Prefix) bool { return p.Contains(a) && p.Contains(b) })
}

// firstAddress is where REDIRECT sends a packet that came in by a link, or by none.
func (h *Host) firstAddress(link string, like netip.Addr) netip.Addr {
	family := services.FamilyOf(like)
	if addresses := family.Ranges(h.link(link).Addresses); len(addresses) > 0 {
		return addresses[0].Addr()
	}
	return [...]netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}[family]
}

// masqueradeAddress picks as the kernel does. In IPv4 that is the link's address
// beside the next hop, else its first, else the first of any link.
func (h *Host) masqueradeAddress(out string, nextHop, to netip.Addr) netip.Addr {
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
func (h *Host) forwardingOff(in string, to netip.Addr) string {
	isOff := func(name string) bool {
		on, err := h.sysctl(name)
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

func (h *Host) filtersBridge(name string, family services.Family) bool {
	on, known := h.bridges[bridgeFamily{name, family}]
	if view := h.Net.OnBridge(h.link(name)); !known && view.HasBridge() {
		on, _ = view.BridgeFiltered(family)
		h.bridges[bridgeFamily{name, family}] = on
	}
	return on
}

// lacksHairpin goes by every port of the bridge where the client's is not known.
func (h *Host) lacksHairpin(bridge, port string) bool {
	// A promiscuous bridge hands the frame to the host, which routes it back.
	if link, err := route.LinkByIndex(h.link(bridge).Index); err != nil || link.Attrs().Promisc != 0 {
		return false
	}
	lacking, _ := h.Net.OnBridge(h.link(bridge)).PortsWithoutHairpin()
	return slices.ContainsFunc(lacking, func(l *route.Link) bool { return port == "" || l.Name == port })
}

// portOf names the bridge's port that an address was last seen behind, if any.
func (h *Host) portOf(bridge string, addr netip.Addr) string {
	return cmp.Or(h.Net.PortOf(h.link(bridge), addr), &route.Link{}).Name
}

// Listener is a socket that waits for clients.
type Listener struct {
	Address netip.Addr
	Inode   uint32
}

// Hears reports whether it takes packets for an address. "::" takes IPv4 too,
// unless its owner said otherwise.
func (l Listener) Hears(addr netip.Addr) bool {
	return l.Address == addr || l.Address.IsUnspecified() && (l.Address.Is6() || addr.Is4())
}

// listens takes a socket for granted where the kernel does not tell.
func (h *Host) listens(protocol services.Protocol, at netip.AddrPort) bool {
	all := h.Listeners[protocol]()
	return all == nil || slices.ContainsFunc(all[at.Port()], func(l Listener) bool { return l.Hears(at.Addr()) })
}

func listening(protocol services.Protocol) map[uint16][]Listener {
	list := map[services.Protocol]func(uint8) ([]*netlink.Socket, error){services.TCP: netlink.SocketDiagTCP, services.UDP: netlink.SocketDiagUDP}[protocol]
	if list == nil {
		return nil
	}
	sockets, err := list(unix.AF_INET)
	if err != nil {
		return nil
	}
	more, _ := list(unix.AF_INET6)
	found := map[uint16][]Listener{}
	for _, s := range append(sockets, more...) {
		if s.ID.DestinationPort == 0 {
			found[s.ID.SourcePort] = append(found[s.ID.SourcePort], Listener{netfilter.Addr(s.ID.Source), s.INode})
		}
	}
	return found
}
