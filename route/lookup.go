package route

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
)

// Hop is where the kernel sends a packet of this host. Without a Link, the
// address is unreachable.
type Hop struct {
	Link   *Link
	Via    netip.Addr // the gateway, if any
	Source netip.Addr
	Local  bool // the address is the host's own
	// ByDefault means that the packet goes to a default gateway.
	ByDefault bool
}

// Hops asks the kernel where it would send a packet to each of the addresses.
func (h *Host) Hops(addresses []netip.Addr) (map[netip.Addr]Hop, error) {
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("looking up routes: %w", err)
	}
	defer handle.Close()
	defaults := slices.DeleteFunc(slices.Clone(h.routes), func(r kernelRoute) bool { return r.to.Bits() > 0 || !r.via.IsValid() })
	hops := make(map[netip.Addr]Hop, len(addresses))
	for _, addr := range addresses {
		if _, asked := hops[addr]; asked {
			continue
		}
		found, err := handle.RouteGet(addr.AsSlice())
		// Each kind of route that leads nowhere has an error number of its own.
		if errno := unix.Errno(0); err != nil && !errors.As(err, &errno) {
			return nil, fmt.Errorf("looking up the route to %s: %w", addr, err)
		}
		var hop Hop
		if len(found) > 0 {
			r := found[0]
			hop = Hop{Link: h.Link(r.LinkIndex), Via: netfilter.Addr(r.Gw), Source: netfilter.Addr(r.Src), Local: r.Type == unix.RTN_LOCAL}
			hop.ByDefault = slices.ContainsFunc(defaults, func(d kernelRoute) bool { return d.via == hop.Via && d.link == hop.Link })
		}
		hops[addr] = hop
	}
	return hops, nil
}

// Rivals returns others' routes in the main table for a service range or a part
// of it. One that leads nowhere has no device.
func (h *Host) Rivals(serviceRange netip.Prefix) []Route {
	var rivals []Route
	for _, r := range h.routes {
		if r.ours || r.to.Bits() < serviceRange.Bits() || !serviceRange.Contains(r.to.Addr()) {
			continue
		}
		rival := Route{Range: r.to}
		if r.link != nil && r.unicast {
			rival.Device, rival.index = r.link.Name, r.link.Index
		}
		rivals = append(rivals, rival)
	}
	return rivals
}

// BridgeInUse reports whether anything is plugged into the pods' bridge.
func (h *Host) BridgeInUse() bool {
	return h.HasBridge() && slices.ContainsFunc(h.Links, func(l *Link) bool { return l.master == h.Bridge.Index })
}
