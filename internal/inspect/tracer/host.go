package tracer

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane"
	"stillproxy/internal/netfilter"
	"stillproxy/route"
	"stillproxy/services"
)

// Loopback is the link by which the host reaches itself.
const Loopback = "lo"

// Host is the host with the kernel's answers to look-ups, each asked for once. It is for one goroutine.
type Host struct {
	*dataplane.Host
	// MainRoutes lists the main routing table.
	MainRoutes func() []route.Route
	// Neighbours reads the neighbour tables.
	Neighbours func() *route.Neighbours
	// Listeners lists the sockets that wait for clients, or is nil where the kernel does not tell.
	Listeners [services.SCTP + 1]func() map[uint16][]Listener

	isOff func(sysctl string) bool
	hops  map[route.Query]route.Hop
	// These are for standIn.
	edges    []netip.Addr
	standIns map[int]netip.Addr
}

// NewHost returns a Host that has asked nothing yet.
func NewHost(host *dataplane.Host) *Host {
	h := &Host{Host: new(*host), hops: map[route.Query]route.Hop{}}
	off := map[string]bool{}
	h.isOff = func(sysctl string) bool {
		if _, known := off[sysctl]; !known {
			off[sysctl] = route.IsOff(sysctl)
		}
		return off[sysctl]
	}
	h.Net = h.WithSocket()
	h.MainRoutes = sync.OnceValue(func() []route.Route { return h.ReadTable(unix.RT_TABLE_MAIN) })
	h.Neighbours = sync.OnceValue(h.ReadNeighbours)
	for protocol := range h.Listeners {
		h.Listeners[protocol] = sync.OnceValue(func() map[uint16][]Listener { return listening(services.Protocol(protocol)) })
	}
	return h
}

func (h *Host) lookUp(q route.Query) route.Hop {
	from := q.From
	q.To, q.From = h.standIn(q.To), h.standIn(q.From)
	hop, known := h.hops[q]
	if !known {
		hop = h.LookUp(q)
		h.hops[q] = hop
	}
	hop.Source = cmp.Or(from, hop.Source)
	return hop
}

// Hop returns the way of this host's own packets to an address.
func (h *Host) Hop(to netip.Addr) route.Hop { return h.lookUp(route.Query{To: to}) }

var addressTypes = map[uint8]string{unix.RTN_LOCAL: "LOCAL", unix.RTN_BROADCAST: "BROADCAST", unix.RTN_MULTICAST: "MULTICAST"}

// IsLocal reports whether an address is the host's own.
func (h *Host) IsLocal(addr netip.Addr) bool { return h.Hop(addr).IsLocal() }

// owner names the link that holds one of the host's addresses.
func (h *Host) owner(addr netip.Addr) string {
	if link := h.Holder(addr); link != nil {
		return link.Name
	}
	return Loopback
}

// IsPrivate reports whether an address is a container's on a network that only this host knows.
func (h *Host) IsPrivate(addr netip.Addr) bool {
	return services.InRanges(slices.Collect(maps.Keys(h.Private)), addr)
}

// IsRemotePod reports whether an address is a pod of another node.
func (h *Host) IsRemotePod(addr netip.Addr) bool {
	back := h.Hop(addr)
	return h.IsPod(addr) && (back.Via.IsValid() || h.Named(back.Device).Overlay)
}

// neighbours reports whether two addresses share a subnet of the link.
func (h *Host) neighbours(link string, a, b netip.Addr) bool {
	return slices.ContainsFunc(h.Named(link).Addresses, func(p netip.Prefix) bool { return p.Contains(a) && p.Contains(b) })
}

// firstAddress is where REDIRECT sends a packet that came in by a link, or by none.
func (h *Host) firstAddress(link string, like netip.Addr) netip.Addr {
	family := services.FamilyOf(like)
	if addresses := family.Ranges(h.Named(link).Addresses); len(addresses) > 0 {
		return addresses[0].Addr()
	}
	return [...]netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}[family]
}

// masqueradeAddress picks as the kernel does. In IPv4 that is the link's address
// beside the next hop, else its first, else the first of any link.
func (h *Host) masqueradeAddress(out string, nextHop, to netip.Addr) netip.Addr {
	if to.Is6() {
		return h.Hop(to).Source
	}
	own := services.IPv4.Ranges(h.Named(out).Addresses)
	if i := slices.IndexFunc(own, func(p netip.Prefix) bool { return p.Contains(nextHop) }); i >= 0 {
		return own[i].Addr()
	}
	for _, link := range slices.Concat(route.Links{h.Named(out)}, h.Links) {
		if addresses := services.IPv4.Ranges(link.Addresses); len(addresses) > 0 {
			return addresses[0].Addr()
		}
	}
	return netip.Addr{}
}

// forwardingOff names the sysctl that keeps a packet from being forwarded, if one does.
func (h *Host) forwardingOff(in string, to netip.Addr) string {
	all, own := route.ForwardingSysctl(services.FamilyOf(to)), route.LinkForwarding(services.IPv4, in)
	switch {
	case to.Is4() && !h.isOff(own):
		return ""
	case h.isOff(all):
		return strings.ReplaceAll(all, "/", ".")
	case to.Is4():
		return own
	}
	return ""
}

func (h *Host) filtersBridge(name string, like netip.Addr) bool {
	on, _ := h.Named(name).Filtered(services.FamilyOf(like))
	return on
}

// lacksHairpin goes by every port of the bridge where the client's is not known.
func (h *Host) lacksHairpin(name, port string) bool {
	bridge := h.Named(name)
	lacking, _ := h.PortsWithoutHairpin(bridge)
	// A promiscuous bridge hands the frame to the host, which routes it back.
	return bridge.Promisc == 0 && slices.ContainsFunc(lacking, func(l *route.Link) bool { return port == "" || l.Name == port })
}

// portTo names the port of a bridge that leads to a neighbour, where that is known.
func (h *Host) portTo(name string, addr netip.Addr) string {
	bridge := h.Named(name)
	if !bridge.IsBridge() {
		return ""
	}
	port := h.Neighbours().Port(route.Neighbour{Link: bridge, Addr: addr})
	if port == nil && !h.IsPod(addr) {
		port = bridge.UplinkPort()
	}
	return cmp.Or(port, &route.Link{}).Name
}

// turnsBack reports whether a bridge lets a frame from a LAN out by the port that it came in by.
func (h *Host) turnsBack(name, port string) bool {
	bridge := h.Named(name)
	// A promiscuous bridge also hands it to the host, but from Linux 6.9 on without its translation.
	routed := bridge.Promisc > 0 && netfilter.RunningRelease().Before(6, 9)
	if uplink := bridge.UplinkPort(); routed || uplink == nil || uplink.Name != port {
		return true
	}
	ports, _ := bridge.ReadPorts()
	return slices.ContainsFunc(ports, func(p route.Port) bool { return p.Name == port && p.Hairpin })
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
