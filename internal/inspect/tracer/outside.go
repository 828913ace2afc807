package tracer

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"stillproxy/internal/config"
	"stillproxy/route"
	"stillproxy/services"
)

// LANOf returns the link on which outside clients ask for an address. It is nil
// for an address that only a router can bring here.
func (h *Host) LANOf(addr netip.Addr, announce config.Announce) *route.Link {
	near := h.Find(func(l *route.Link) bool { return l.IsUplink() && services.InRanges(l.Addresses, addr) })
	ownLink := near != nil && slices.Contains(slices.Concat(announce.Together...), addr)
	if announce.Interface != "" && services.InRanges(announce.Addresses, addr) && !ownLink {
		return h.Find(func(l *route.Link) bool { return l.Name == announce.Interface })
	}
	if link := h.Hop(addr).Link; link != nil && link.IsUplink() && services.InRanges(link.Addresses, addr) {
		return link
	}
	return near
}

// Outsider stands for any client in a subnet that comes in by a link. With no
// subnet it is a client behind that link's router.
func (h *Host) Outsider(link *route.Link, subnet netip.Prefix, to netip.Addr) *Client {
	from, name := route.FarAway[services.FamilyOf(to)], "a client behind the router on "
	if subnet.IsValid() {
		from, name = NeighbourIn(subnet, subnet.Addr(), to), "a client on "
	} else {
		subnet = netip.PrefixFrom(from, 0)
	}
	c := &Client{Name: name + link.Name, Source: from, Group: subnet.Masked(), Link: link.Name, port: h.portTo(link.Name, from)}
	return c.arrive(h, false, to)
}

// NeighbourIn returns an address of the subnet other than those taken, if it has one.
func NeighbourIn(subnet netip.Prefix, taken ...netip.Addr) netip.Addr {
	addr := subnet.Masked().Addr().Next()
	for slices.Contains(taken, addr) && addr.IsValid() {
		addr = addr.Next()
	}
	if !subnet.Contains(addr) {
		return netip.Addr{}
	}
	return addr
}

// RouterOn returns a default route by the link, from any table, and whether clients
// are likely to come from behind a router there. With no route to show that, it goes by
// filtered, the count of packets that the reverse-path filter has dropped.
func (h *Host) RouterOn(link *route.Link, family services.Family, filtered uint64) (way route.Route, likely bool) {
	routed := false
	for _, r := range h.ReadTable(unix.RT_TABLE_UNSPEC) {
		if r.Link == link && r.Via.IsValid() && family.Has(r.Range.Addr()) {
			if r.IsDefault() {
				return r, true
			}
			routed = routed || !h.IsPod(r.Range.Addr())
		}
	}
	return way, !routed && family == services.IPv4 && filtered > 0
}

// Strays names the link by which the reply leaves, if that is not the one that the client came in by.
func (p *Packet) Strays() string {
	if p.Reply && p.Outcome == Delivered && p.out != p.walk.Client.Link {
		return p.out
	}
	return ""
}
