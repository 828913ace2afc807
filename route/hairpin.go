package route

import (
	"errors"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
)

// Hairpin mode lets a pod reach itself through a service. On a port that leads to
// the LAN it echoes the LAN's broadcasts back, and two such ports make a storm.

// PortsWithoutHairpin lists the guests on a bridge that cannot reach themselves through a service.
func (h *Host) PortsWithoutHairpin(bridge *Link) (Links, error) {
	_, off, err := hairpinModes(bridge)
	return slices.DeleteFunc(off, h.uplinkTest(bridge)), err
}

func (h *Host) setHairpins(bridge *Link, out *Outcome) {
	set := func(ports Links, word string) {
		for _, port := range ports {
			err := netlink.LinkSetHairpin(port.Details, word == "on")
			if err == nil {
				out.Switched = append(out.Switched, port.Name+" hairpin="+word)
			} else if !errors.Is(err, unix.ENODEV) {
				out.warn(hairpin, "cannot turn %s hairpin mode for %s: %v", word, port.Name, err)
			}
		}
	}
	on, off, err := hairpinModes(bridge)
	if err != nil {
		out.warn(hairpin, "cannot read the ports of %s: %v", bridge.Name, err)
	}
	isUplink := h.uplinkTest(bridge)
	set(slices.DeleteFunc(off, isUplink), "on")
	// An uplink may have looked like a guest's port before it was wired up, or to an
	// earlier release. A runtime may have turned it on itself, and knows its ports better.
	if !h.isRuntimeBridge(bridge) {
		set(on.Where((*Link).IsPair).Where(isUplink), "off")
	}
}

// hairpinModes sorts a bridge's ports by their mode.
func hairpinModes(bridge *Link) (on, off Links, _ error) {
	ports, err := bridge.ReadPorts()
	for _, port := range ports {
		if port.Hairpin {
			on = append(on, port.Link)
		} else {
			off = append(off, port.Link)
		}
	}
	return on, off, err
}

// uplinkTest returns a test for the bridge's ports that may lead to other machines.
func (h *Host) uplinkTest(bridge *Link) func(*Link) bool {
	var toGateways Links
	for _, r := range h.routes {
		if r.Link == bridge && r.IsDefault() && r.Via.IsValid() {
			toGateways = append(toGateways, h.ReadNeighbours().Port(Neighbour{bridge, r.Via}))
		}
	}
	return func(port *Link) bool {
		tap, isTap := port.Details.(*netlink.Tuntap)
		switch {
		case port.isCard() || slices.Contains(toGateways, port):
			return true
		case isTap:
			// A VPN's tap leads to a network. libvirt names its own, and hypervisors ask for virtio headers.
			return !strings.HasPrefix(port.Name, "vnet") && tap.Flags&netlink.TUNTAP_VNET_HDR == 0
		}
		return !port.IsPair() || !h.endsInContainer(port)
	}
}

// endsInContainer looks at the far end of a pair. A container's is not plugged
// into a bridge, and is in a namespace that we may look into.
func (h *Host) endsInContainer(l *Link) bool {
	if int32(l.NetNsID) < 0 {
		if far := h.Link(l.ParentIndex); far != nil && far != l {
			return far.Master == nil
		}
		// Early CentOS 7 kernels name no peer at all.
		return hostEndName.MatchString(l.Name)
	}
	namespace := nl.NewRtAttr(unix.IFLA_TARGET_NETNSID, nl.Uint32Attr(uint32(l.NetNsID)))
	replies, err := linkRequest(unix.RTM_GETLINK, unix.NLM_F_ACK, unix.AF_UNSPEC, l.ParentIndex, namespace)
	if errors.Is(err, unix.EACCES) {
		return false
	}
	if len(replies) == 0 || netfilter.Get(replies[0][unix.SizeofIfInfomsg:], unix.IFLA_TARGET_NETNSID) == nil {
		// Before Linux 4.15 the kernel looks in our namespace instead.
		return hostEndName.MatchString(l.Name)
	}
	return netfilter.Get(replies[0][unix.SizeofIfInfomsg:], unix.IFLA_MASTER) == nil
}
