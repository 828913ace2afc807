package tracer

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
)

// Route is an entry of a routing table. One that leads nowhere has no Link.
type Route struct {
	To    netip.Prefix
	Via   netip.Addr
	Link  string
	Table int
}

// Routes lists one routing table, or with 0 all of them.
func (h *Host) Routes(table int) (routes []Route) {
	_ = netlink.RouteListFilteredIter(netlink.FAMILY_ALL, &netlink.Route{Table: table}, netlink.RT_FILTER_TABLE, func(r netlink.Route) bool {
		hops := r.MultiPath
		if len(hops) == 0 {
			hops = []*netlink.NexthopInfo{{LinkIndex: r.LinkIndex, Gw: r.Gw}}
		}
		for _, hop := range hops {
			found := Route{To: netfilter.Prefix(r.Dst), Via: netfilter.Addr(hop.Gw), Table: r.Table}
			if link := h.Net.Link(hop.LinkIndex); link != nil && r.Type == unix.RTN_UNICAST {
				found.Link = link.Name
			}
			routes = append(routes, found)
		}
		return true
	})
	return routes
}

// MainRoute returns the main table's route to an address, whatever routing rules say.
func (h *Host) MainRoute(addr netip.Addr) (best Route) {
	for _, r := range h.MainRoutes() {
		if r.To.Contains(addr) && r.To.Bits() > best.To.Bits() {
			best = r
		}
	}
	return best
}

// Blackhole returns the range of the blackhole, prohibit or unreachable route that wins for an address, if one does.
func (h *Host) Blackhole(addr netip.Addr) netip.Prefix {
	if r := h.MainRoute(addr); r.Link == "" {
		return r.To
	}
	return netip.Prefix{}
}

func (h *Host) noRoute(to netip.Addr) string {
	if hole := h.Blackhole(to); hole.IsValid() {
		return fmt.Sprintf("a blackhole, prohibit or unreachable route for %s covers %s", hole, to)
	}
	return "this host has no route to " + to.String()
}

func routingRuleEdges() (edges []netip.Addr, ports []int) {
	rules, _ := netlink.RuleList(netlink.FAMILY_ALL)
	for _, r := range rules {
		for _, p := range []netip.Prefix{netfilter.Prefix(r.Src), netfilter.Prefix(r.Dst)} {
			edges = append(edges, p.Addr(), lastIn(p).Next())
		}
		for _, p := range []*netlink.RulePortRange{r.Sport, r.Dport} {
			if p != nil {
				ports = append(ports, int(p.Start), int(p.End)+1)
			}
		}
	}
	return edges, ports
}

// detour says how a routing rule keeps a lookup from the main table's own route
// to a subnet, if that cannot be meant: for a pod, into a VPN, for no way at all,
// or on the way back to a machine that is known to be elsewhere.
func (h *Host) detour(q query, wayBack bool) (main netip.Prefix, cause string) {
	found := h.lookUp(q)
	// Network plug-ins that encrypt steer pods into a tunnel of their own.
	plugIn := slices.ContainsFunc([]string{"flannel", "cali", "cilium"}, func(name string) bool { return strings.Contains(found.link, name) })
	suspect := wayBack || found.kind == unix.RTN_LOCAL || h.IsPod(q.to) || slices.Contains([]string{"tuntap", "wireguard"}, h.link(found.link).Kind)
	if found.err == nil && (found.table == unix.RT_TABLE_MAIN || h.IsLocal(q.to) || plugIn || !suspect) {
		return main, ""
	}
	switch best := h.MainRoute(q.to); {
	case best.Link == "" || best.Link == found.link || best.To.Bits() == 0:
	case found.err == nil:
		return best.To, fmt.Sprintf("a routing rule sends packets for %s into %s (table %d), and not out of %s", best.To, found.link, found.table, best.Link)
	case !errors.Is(found.err, unix.EINVAL) || !q.from.IsLoopback() && (q.in == "" || !h.IsLocal(q.from)): // Else the source is a martian.
		return best.To, fmt.Sprintf("a routing rule discards packets for %s, which %s leads to", best.To, best.Link)
	}
	return main, ""
}
