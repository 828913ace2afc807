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
	"stillproxy/route"
)

// MainRoute returns the main table's route to an address, whatever routing rules say.
func (h *Host) MainRoute(addr netip.Addr) (best route.Route) {
	for _, r := range h.MainRoutes() {
		if r.Range.Contains(addr) && r.Range.Bits() > best.Range.Bits() {
			best = r
		}
	}
	return best
}

// Blackhole returns the range of the blackhole, prohibit or unreachable route that wins for an address, if one does.
func (h *Host) Blackhole(addr netip.Addr) netip.Prefix {
	if r := h.MainRoute(addr); r.Link == nil {
		return r.Range
	}
	return netip.Prefix{}
}

func (h *Host) noRoute(to netip.Addr) string {
	if hole := h.Blackhole(to); hole.IsValid() {
		return fmt.Sprintf("a blackhole, prohibit or unreachable route for %s covers %s", hole, to)
	}
	return "this host has no route to " + to.String()
}

func routingRuleEdges() (edges []netip.Addr, ports []int, tables map[int]bool) {
	rules, _ := netlink.RuleList(netlink.FAMILY_ALL)
	tables = map[int]bool{}
	for _, r := range rules {
		tables[r.Table] = true
		for _, p := range []netip.Prefix{netfilter.Prefix(r.Src), netfilter.Prefix(r.Dst)} {
			edges = append(edges, p.Addr(), lastIn(p).Next())
		}
		for _, p := range []*netlink.RulePortRange{r.Sport, r.Dport} {
			if p != nil {
				ports = append(ports, int(p.Start), int(p.End)+1)
			}
		}
	}
	return edges, ports, tables
}

// detour says how a routing rule keeps a lookup from the main table's own route
// to a subnet, if that cannot be meant: for a pod, into a VPN, for no way at all,
// or on the way back to a machine that is known to be elsewhere.
func (h *Host) detour(q route.Query, wayBack bool) (main netip.Prefix, cause string) {
	found := h.lookUp(q)
	// Network plug-ins that encrypt steer pods into a tunnel of their own.
	plugIn := slices.ContainsFunc([]string{"flannel", "cali", "cilium"}, func(name string) bool { return strings.Contains(found.Device, name) })
	suspect := wayBack || found.IsLocal() || h.IsPod(q.To) || slices.Contains([]string{"tuntap", "wireguard"}, h.Named(found.Device).Kind)
	if found.Err == nil && (found.Table == unix.RT_TABLE_MAIN || h.IsLocal(q.To) || plugIn || !suspect) {
		return main, ""
	}
	switch best := h.MainRoute(q.To); {
	case best.Device == "" || best.Device == found.Device || best.IsDefault():
	case found.Err == nil:
		return best.Range, fmt.Sprintf("a routing rule sends packets for %s into %s (table %d), and not out of %s", best.Range, found.Device, found.Table, best.Device)
	case !errors.Is(found.Err, unix.EINVAL) || !q.From.IsLoopback() && (q.In == "" || !h.IsLocal(q.From)): // Else the source is a martian.
		return best.Range, fmt.Sprintf("a routing rule discards packets for %s, which %s leads to", best.Range, best.Device)
	}
	return main, ""
}
