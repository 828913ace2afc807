package route

import (
	"errors"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
)

// Hairpin mode lets a pod reach itself through a service. On a port that leads to
// the LAN it echoes the LAN's broadcasts back, and two such ports make a storm.

// PortsWithoutHairpin lists the guests on the bridge that cannot reach
// themselves through a service.
func (h *Host) PortsWithoutHairpin() ([]*Link, error) {
	ports, err := h.portsInHairpinMode(false)
	return slices.DeleteFunc(ports, h.uplinkTest()), err
}

func (h *Host) setHairpins(out *Outcome) {
	set := func(port *Link, on bool, word string) {
		err := netlink.LinkSetHairpin(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: port.Index}}, on)
		if err == nil {
			out.Switched = append(out.Switched, port.Name+" hairpin="+word)
		} else if !errors.Is(err, unix.ENODEV) {
			out.warn("cannot turn %s hairpin mode for %s: %v", word, port.Name, err)
		}
	}
	ports, err := h.PortsWithoutHairpin()
	if err != nil {
		out.warn("cannot read the ports of %s: %v", h.Bridge.Name, err)
	}
	for _, port := range ports {
		set(port, true, "on")
	}
	if h.isRuntimeBridge(h.Bridge) {
		return // The runtime may have turned it on, and knows its ports better.
	}
	// An uplink may have looked like a guest's port before it was wired up, or to an earlier release.
	ports, _ = h.portsInHairpinMode(true)
	isUplink := h.uplinkTest()
	for _, port := range ports {
		if port.isPair() && isUplink(port) {
			set(port, false, "off")
		}
	}
}

func (h *Host) portsInHairpinMode(on bool) (ports []*Link, err error) {
	if !h.HasBridge() {
		return nil, nil
	}
	replies, err := linkRequest(unix.RTM_GETLINK, unix.NLM_F_DUMP, unix.AF_BRIDGE, 0).Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil, err
	}
	for _, reply := range replies {
		port := h.Link(int(nl.DeserializeIfInfomsg(reply).Index))
		mode := netfilter.Get(reply[unix.SizeofIfInfomsg:], unix.IFLA_PROTINFO, nl.IFLA_BRPORT_MODE)
		if port != nil && port.master == h.Bridge.Index && len(mode) > 0 && (mode[0] != 0) == on {
			ports = append(ports, port)
		}
	}
	return ports, nil
}

// uplinkTest returns a test for the bridge's ports that may lead to other machines.
func (h *Host) uplinkTest() func(*Link) bool {
	var toGateways []*Link
	for _, r := range h.routes {
		if r.link == h.Bridge && r.to.Bits() == 0 && r.via.IsValid() {
			toGateways = append(toGateways, h.PortOf(h.Bridge, r.via))
		}
	}
	return func(port *Link) bool {
		switch {
		case port.isCard() || slices.Contains(toGateways, port):
			return true
		case port.isPair():
			return !h.endsInContainer(port)
		case port.Kind == "tuntap":
			// A VPN's tap leads to a network. libvirt names its own, and hypervisors ask for virtio headers.
			return !strings.HasPrefix(port.Name, "vnet") && !port.virtio
		}
		return true
	}
}

// endsInContainer looks at the far end of a pair. A container's is not plugged
// into a bridge, and is in a namespace that we may look into.
func (h *Host) endsInContainer(l *Link) bool {
	if l.peerNamespace < 0 {
		if far := h.Link(l.peer); far != nil && far != l {
			return far.master == 0
		}
		// Early CentOS 7 kernels name no peer at all.
		return hostEndName.MatchString(l.Name)
	}
	request := linkRequest(unix.RTM_GETLINK, unix.NLM_F_ACK, unix.AF_UNSPEC, l.peer)
	request.AddData(nl.NewRtAttr(unix.IFLA_TARGET_NETNSID, nl.Uint32Attr(uint32(l.peerNamespace))))
	replies, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	if errors.Is(err, unix.EACCES) {
		return false
	}
	if len(replies) == 0 || netfilter.Get(replies[0][unix.SizeofIfInfomsg:], unix.IFLA_TARGET_NETNSID) == nil {
		// Before Linux 4.15 the kernel looks in our namespace instead.
		return hostEndName.MatchString(l.Name)
	}
	return netfilter.Get(replies[0][unix.SizeofIfInfomsg:], unix.IFLA_MASTER) == nil
}

// PortOf returns the bridge's port that an address was last seen behind, or nil.
func (h *Host) PortOf(bridge *Link, addr netip.Addr) *Link {
	neighbours, _ := netlink.NeighList(bridge.Index, netlink.FAMILY_ALL)
	i := slices.IndexFunc(neighbours, func(n netlink.Neigh) bool { return netfilter.Addr(n.IP) == addr && len(n.HardwareAddr) > 0 })
	if i < 0 {
		return nil
	}
	entries, _ := netlink.NeighList(0, unix.AF_BRIDGE)
	for _, entry := range entries {
		if entry.MasterIndex == bridge.Index && slices.Equal(entry.HardwareAddr, neighbours[i].HardwareAddr) {
			return h.Link(entry.LinkIndex)
		}
	}
	return nil
}
