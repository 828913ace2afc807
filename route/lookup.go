package route

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
)

// Route is an entry of a routing table, with one next hop.
type Route struct {
	Range netip.Prefix
	// Link is nil for a route that leads nowhere. Device is its name.
	Link   *Link
	Device string
	// Via is the gateway, and Source the address that the host sends from, if any.
	Via, Source netip.Addr
	Table       int
	Kind        uint8 // such as unix.RTN_LOCAL

	ours   bool
	metric uint32
}

func (r Route) String() string { return r.Range.String() + " dev " + r.Device }

// IsDefault reports whether the route is for all addresses of its family.
func (r Route) IsDefault() bool { return r.Range.Bits() == 0 }

// IsLocal reports whether the route's addresses are the host's own.
func (r Route) IsLocal() bool { return r.Kind == unix.RTN_LOCAL }

func (r Route) leadsToGuests() bool {
	return r.Link != nil && !r.Via.IsValid() && !r.IsDefault() && (r.Link.isGuest() || r.Link.IsBridge())
}

var anyAddress = map[uint8]netip.Addr{unix.AF_INET: netip.IPv4Unspecified(), unix.AF_INET6: netip.IPv6Unspecified()}

// parseRoute visits each next hop of a message from a dump, a look-up or an event.
func (all Links) parseRoute(message []byte, visit func(Route)) {
	header := nl.DeserializeRtMsg(message)
	to, isIP := anyAddress[header.Family]
	r := Route{Table: int(header.Table), Kind: header.Type, ours: header.Protocol == Protocol}
	var index, nextHops []byte
	for kind, value := range netfilter.All(message[unix.SizeofRtMsg:]) {
		switch kind {
		case unix.RTA_DST:
			to = netfilter.Addr(value)
		case unix.RTA_GATEWAY:
			r.Via = netfilter.Addr(value)
		case unix.RTA_PREFSRC:
			r.Source = netfilter.Addr(value)
		case unix.RTA_TABLE:
			r.Table = int(binary.NativeEndian.Uint32(value))
		case unix.RTA_PRIORITY:
			r.metric = binary.NativeEndian.Uint32(value)
		case unix.RTA_OIF:
			index = value
		case unix.RTA_MULTIPATH:
			nextHops = value
		}
	}
	r.Range = netip.PrefixFrom(to, int(header.Dst_len))
	by := func(index []byte) {
		r.Link, r.Device = nil, ""
		// IPv6 shows the routes that lead nowhere on the loopback.
		if index != nil && r.Kind < unix.RTN_BLACKHOLE {
			r.Link = all.Link(int(binary.NativeEndian.Uint32(index)))
		}
		if r.Link != nil {
			r.Device = r.Link.Name
		}
		if isIP {
			visit(r)
		}
	}
	if nextHops == nil {
		by(index)
	}
	// A next hop begins with its length, as an attribute does. Its link and its own attributes follow.
	for _, hop := range netfilter.All(nextHops) {
		r.Via = netfilter.Addr(netfilter.Get(hop[4:], unix.RTA_GATEWAY))
		by(hop)
	}
}

func (all Links) eachRoute(table int, visit func(Route)) error {
	request := nl.NewNetlinkRequest(unix.RTM_GETROUTE, unix.NLM_F_DUMP)
	request.AddData(&nl.RtMsg{})
	return request.ExecuteIter(unix.NETLINK_ROUTE, unix.RTM_NEWROUTE, func(message []byte) bool {
		cached := nl.DeserializeRtMsg(message).Flags&unix.RTM_F_CLONED != 0
		all.parseRoute(message, func(r Route) {
			if !cached && (table == r.Table || table == unix.RT_TABLE_UNSPEC) {
				visit(r)
			}
		})
		return true
	})
}

// ReadTable lists one routing table, or with unix.RT_TABLE_UNSPEC all of them.
func (all Links) ReadTable(table int) (routes []Route) {
	// A dump that was interrupted still serves.
	_ = all.eachRoute(table, func(r Route) { routes = append(routes, r) })
	return routes
}

// FarAway holds, by family, an address that only a default route leads to. It is
// looked up to learn the way out of the host, and nothing is sent to it.
var FarAway = [2]netip.Addr{netip.MustParseAddr("203.0.113.1"), netip.MustParseAddr("2001:db8::1")}

// Query is the arguments of "ip route get". Only To is needed.
type Query struct {
	To, From netip.Addr
	In, Out  string
	// Routing rules may go by these too.
	Mark             uint32
	Protocol         uint8
	FromPort, ToPort uint16
}

// Hop is the route that the kernel gives a packet. With an error it has no Link.
type Hop struct {
	Route
	Err error
}

// Unasked reports whether the look-up could not be made, as for want of descriptors. That is no evidence of an outage.
func (hop Hop) Unasked() bool {
	errno, _ := errors.AsType[unix.Errno](hop.Err)
	return errno.Temporary()
}

// LookUp asks the kernel, which applies its routing rules and its reverse-path filter.
// It makes its own request, as the library's has no protocol and no ports.
func (h *Host) LookUp(q Query) Hop {
	if !q.To.IsValid() {
		// The kernel would refuse it too, and complain in its log.
		return Hop{Err: unix.EDESTADDRREQ}
	}
	request := nl.NewNetlinkRequest(unix.RTM_GETROUTE, 0)
	request.Sockets = h.sockets
	request.AddData(&nl.RtMsg{RtMsg: unix.RtMsg{
		Family: uint8(nl.GetIPFamily(q.To.AsSlice())), Flags: unix.RTM_F_LOOKUP_TABLE,
		Dst_len: uint8(q.To.BitLen()), Src_len: uint8(q.From.BitLen()),
	}})
	for kind, value := range [...][]byte{
		unix.RTA_DST:      q.To.AsSlice(),
		unix.RTA_SRC:      q.From.AsSlice(),
		unix.RTA_IIF:      nl.Uint32Attr(uint32(h.Named(q.In).Index)),
		unix.RTA_OIF:      nl.Uint32Attr(uint32(h.Named(q.Out).Index)),
		unix.RTA_MARK:     nl.Uint32Attr(q.Mark),
		unix.RTA_IP_PROTO: {q.Protocol},
		unix.RTA_SPORT:    nl.BEUint16Attr(q.FromPort),
		unix.RTA_DPORT:    nl.BEUint16Attr(q.ToPort),
	} {
		if kind == unix.RTA_DST || slices.ContainsFunc(value, func(b byte) bool { return b != 0 }) {
			request.AddData(nl.NewRtAttr(kind, value))
		}
	}
	answers, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWROUTE)
	hop := Hop{Err: err}
	for _, answer := range answers {
		h.parseRoute(answer, func(r Route) { hop.Route = r })
	}
	if q.From.IsValid() {
		hop.Source = q.From
	}
	return hop
}

// WithSocket returns the host with one socket for all look-ups, which makes
// thousands of them quick. The garbage collector closes it.
func (h Host) WithSocket() *Host {
	if socket, err := nl.Subscribe(unix.NETLINK_ROUTE); err == nil {
		h.sockets = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: {Socket: socket}}
	}
	return &h
}

// ByDefault reports whether a hop leads to a default gateway.
func (h *Host) ByDefault(hop Hop) bool {
	return hop.Via.IsValid() &&
		slices.ContainsFunc(h.routes, func(r Route) bool { return r.IsDefault() && r.Via == hop.Via && r.Link == hop.Link })
}

// Rivals returns others' routes in the main table for a service range or a part of it.
func (h *Host) Rivals(serviceRange netip.Prefix) []Route {
	return slices.DeleteFunc(slices.Clone(h.routes), func(r Route) bool { return r.ours || !covers(serviceRange, r.Range) })
}
