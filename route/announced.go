package route

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Announced is a host route of ours outside the main table, for a routing daemon to export.
type Announced struct {
	Address       netip.Addr
	Table, Metric uint32
}

// Route leads to the loopback. FRR copies it into the main table, where a blackhole
// would stop the host's own connections before the rules could translate them.
func (a Announced) Route() Route {
	const loopback = 1
	link := &Link{LinkAttrs: netlink.LinkAttrs{Index: loopback}}
	return Route{Range: netip.PrefixFrom(a.Address, a.Address.BitLen()), Link: link}
}

func (a Announced) netlink() *netlink.Route {
	r := a.Route().netlink()
	r.Table, r.Priority = int(a.Table), int(a.Metric)
	return r
}

// Announce turns the routes that the kernel has into the wanted ones. It keeps has up to date.
func (h *Host) Announce(has, want map[Announced]bool) (failure error) {
	// Old ones go first: FRR 8.4 forgets an address when one of two routes for it is deleted.
	for a := range has {
		if want[a] {
			continue
		}
		if err := netlink.RouteDel(a.netlink()); err != nil && !errors.Is(err, unix.ESRCH) {
			failure = fmt.Errorf("cannot remove a route from table %d: %w", a.Table, err)
		} else {
			delete(has, a)
		}
	}
	addedIPv4 := false
	for a := range want {
		if has[a] {
			continue
		}
		if err := netlink.RouteAdd(a.netlink()); err != nil && !errors.Is(err, unix.EEXIST) {
			failure = fmt.Errorf("cannot add a route to table %d: %w", a.Table, err)
		} else {
			has[a], addedIPv4 = true, addedIPv4 || a.Address.Is4()
		}
	}
	if addedIPv4 {
		// Traffic may leave by the link that it came in on, and redirects would use up the rate limit of refusals.
		for _, name := range append(h.Where((*Link).IsUplink).Names(), "all") {
			new(Outcome).sysctl("net/ipv4/conf/"+name+"/send_redirects", 0)
		}
	}
	return failure
}
