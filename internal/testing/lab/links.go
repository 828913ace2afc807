package lab

import (
	"crypto/rand"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// AddAddress gives one of the host's links further addresses.
func (h *Host) AddAddress(name string, addresses ...netip.Prefix) error {
	link, err := h.Netlink.LinkByName(name)
	if err != nil {
		return fmt.Errorf("%s: %s: %w", h.Name, name, err)
	}
	for _, address := range addresses {
		if err := h.Netlink.AddrAdd(link, &netlink.Addr{IPNet: ipNet(address), Flags: unix.IFA_F_NODAD}); err != nil {
			return fmt.Errorf("%s: adding %s to %s: %w", h.Name, address, name, err)
		}
	}
	return nil
}

// AddRoute routes a range through a gateway on one of the host's subnets.
func (h *Host) AddRoute(to netip.Prefix, via netip.Addr) error {
	if err := h.Netlink.RouteAdd(&netlink.Route{Dst: ipNet(to), Gw: via.AsSlice()}); err != nil {
		return fmt.Errorf("%s: routing %s through %s: %w", h.Name, to, via, err)
	}
	return nil
}

// AddBridge makes a bridge with no ports, and brings it up.
func (h *Host) AddBridge(name string, addresses ...netip.Prefix) error {
	// Without a MAC address of its own, a bridge changes it as ports come and go. With snooping,
	// it loses the first neighbour solicitations.
	bridge := &netlink.Bridge{LinkAttrs: linkAttrs(name), MulticastSnooping: new(false)}
	bridge.HardwareAddr = randomMAC()
	if err := h.Netlink.LinkAdd(bridge); err != nil {
		return fmt.Errorf("%s: making bridge %s: %w", h.Name, name, err)
	}
	return h.raise(name, addresses...)
}

// Plug joins another host to one of this host's bridges. The port is named after the guest
// ("veth-a1"), and the guest's end is eth0, with the given addresses.
func (h *Host) Plug(guest *Host, bridge string, mtu int, addresses ...netip.Prefix) error {
	return h.plug(guest, Uplink, bridge, mtu, addresses...)
}

func (h *Host) plug(guest *Host, link, bridge string, mtu int, addresses ...netip.Prefix) error {
	master, err := h.Netlink.LinkByName(bridge)
	if err != nil {
		return fmt.Errorf("%s: %s: %w", h.Name, bridge, err)
	}
	port := fmt.Sprintf("veth-%.10s", guest.Name)
	veth := netlink.NewVeth(linkAttrs(port))
	veth.MTU, veth.PeerName, veth.PeerNamespace = mtu, link, netlink.NsFd(guest.Namespace())
	return inTurn(
		func() error { return h.Netlink.LinkAdd(veth) },
		func() error { return h.Netlink.LinkSetMaster(veth, master) },
		func() error { return h.raise(port) },
		func() error { return guest.raise(link, addresses...) },
		func() error { return h.awaitCarrier(port) },
		func() error { return h.awaitCarrier(bridge) },
		func() error { return guest.awaitCarrier(link) },
		func() error { return guest.awaitLocal(addresses) },
	)
}

// raise brings a link up with addresses.
func (h *Host) raise(name string, addresses ...netip.Prefix) error {
	link, err := h.Netlink.LinkByName(name)
	if err == nil {
		err = h.Netlink.LinkSetUp(link)
	}
	if err != nil {
		return fmt.Errorf("%s: bringing up %s: %w", h.Name, name, err)
	}
	return h.AddAddress(name, addresses...)
}

// awaitCarrier waits for the kernel's deferred work on a link, before which packets are lost.
func (h *Host) awaitCarrier(name string) error {
	return Await(func() error {
		link, err := h.Netlink.LinkByName(name)
		if err != nil {
			return err
		}
		if link.Attrs().OperState != netlink.OperUp {
			return fmt.Errorf("%s: %s has no carrier", h.Name, name)
		}
		// IPv6 starts on a link after the carrier does, and a tentative address is passed over.
		addresses, err := h.Netlink.AddrList(link, netlink.FAMILY_V6)
		ready := func(a netlink.Addr) bool { return a.IP.IsLinkLocalUnicast() && a.Flags&unix.IFA_F_TENTATIVE == 0 }
		if err == nil && !slices.ContainsFunc(addresses, ready) {
			return fmt.Errorf("%s: %s has no link-local address", h.Name, name)
		}
		return err
	})
}

// awaitLocal waits until the host takes packets for its addresses, which in IPv6 is deferred too.
func (h *Host) awaitLocal(addresses []netip.Prefix) error {
	return Await(func() error {
		for _, address := range addresses {
			routes, err := h.Netlink.RouteGet(address.Addr().AsSlice())
			if err != nil || routes[0].Type != unix.RTN_LOCAL {
				return fmt.Errorf("%s: %s is not local yet (%v)", h.Name, address.Addr(), err)
			}
		}
		return nil
	})
}

func linkAttrs(name string) netlink.LinkAttrs {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = name
	return attrs
}

func randomMAC() net.HardwareAddr {
	mac := net.HardwareAddr{0x02, 0, 0, 0, 0, 0}
	rand.Read(mac[1:])
	return mac
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

// inTurn runs steps up to the first that fails.
func inTurn(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// Patience is how long Await waits. It is generous because test machines are busy.
const Patience = 60 * time.Second

// Await calls check until it returns nil. After Patience it returns check's last error.
func Await(check func() error) error { return await(nil, check) }

// await also gives up, after a last try, once hopeless is closed.
func await(hopeless <-chan struct{}, check func() error) error {
	deadline := time.After(Patience)
	for pause := time.Millisecond; check() != nil; pause = min(2*pause, 100*time.Millisecond) {
		select {
		case <-time.After(pause):
		case <-deadline:
			return check()
		case <-hopeless:
			return check()
		}
	}
	return nil
}
