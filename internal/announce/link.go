package announce

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/mdlayher/ndp"
	"github.com/mdlayher/packet"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
	"stillproxy/route"
	"stillproxy/services"
)

const maxPacket = 1500

// link is a network interface, with what the announcer asks of one.
type link route.Link

type links struct{ route.Links }

func readLinks() (links, error) {
	all, err := route.ReadLinks()
	return links{all}, err
}

// have reports whether the address is the host's own.
func (all links) have(addr netip.Addr) bool { return all.Holder(addr) != nil }

// find returns the link to announce an address on: the named one, or else the one with the narrowest subnet that holds it.
func (all links) find(addr netip.Addr, name string) (*link, error) {
	var found *route.Link
	bits := -1
	for _, l := range all.Links {
		if l.Name == name {
			found = l
		}
		for _, subnet := range l.AllAddresses {
			if name == "" && subnet.Contains(addr) && (subnet.Bits() > bits || subnet.Bits() == bits && !found.Has(unix.IFF_RUNNING)) {
				found, bits = l, subnet.Bits()
			}
		}
	}
	l := (*link)(found)
	switch {
	case found == nil && name == "":
		return nil, errors.New("no interface is in its subnet: correct the address, or set interface under [announce]")
	case found == nil:
		return nil, fmt.Errorf("there is no interface %s: correct interface under [announce]", name)
	case len(found.HardwareAddr) != len(noMAC):
		return nil, fmt.Errorf("%s is not an Ethernet interface: set another as interface under [announce]", found.Name)
	case found.Master != nil && found.Master.Kind != "vrf": // A VRF's links still get their own frames.
		return nil, fmt.Errorf("%s is a port of %s: set that as interface under [announce]", found.Name, found.Master.Name)
	case l.isBroadcast(addr):
		return nil, fmt.Errorf("it is the broadcast address of %s: give the service another", found.Name)
	case !found.Has(unix.IFF_RUNNING):
		return nil, fmt.Errorf("the link of %s is down", found.Name)
	case addr.Is6() && !l.source(addr).IsValid():
		return nil, fmt.Errorf("%s has no IPv6 address: enable IPv6 on it", found.Name)
	}
	return l, nil
}

// isBroadcast reports whether an address is the last of one of the link's IPv4 subnets.
func (l *link) isBroadcast(addr netip.Addr) bool {
	return addr.Is4() && slices.ContainsFunc(l.AllAddresses, func(p netip.Prefix) bool { return p.Bits() < 31 && p.Contains(addr) && !p.Contains(addr.Next()) })
}

// source returns an address of the link from which to ask for another, if it has one.
func (l *link) source(to netip.Addr) (from netip.Addr) {
	for _, p := range l.AllAddresses {
		if p.Contains(to) || !from.IsValid() && p.Addr().Is4() == to.Is4() {
			from = p.Addr()
		}
	}
	return from
}

// neighbours returns the machines that the kernel knows on the link, the last heard first.
func (*lan) neighbours(l *link) (found []netip.Addr) {
	entries, _ := netlink.NeighList(l.Index, netlink.FAMILY_ALL) // Without them there are fewer witnesses, no more.
	slices.SortFunc(entries, func(a, b netlink.Neigh) int { return cmp.Compare(a.Confirmed, b.Confirmed) })
	for _, e := range entries {
		addr := netfilter.Addr(e.IP)
		// A switch port may have a link-local address, and answer while it forwards nothing.
		isMachine := addr.IsGlobalUnicast() || e.Flags&netlink.NTF_ROUTER != 0
		if isMachine && e.State&netlink.NUD_NOARP == 0 && len(e.HardwareAddr) > 0 {
			found = append(found, addr)
		}
	}
	return found
}

// socketKey changes when a socket has to be opened again.
type socketKey struct {
	index  int
	mac    string
	family services.Family
}

func (l *link) key(addr netip.Addr) socketKey {
	return socketKey{l.Index, l.HardwareAddr.String(), services.FamilyOf(addr)}
}

// socket speaks ARP or NDP on one link.
type socket struct {
	conn  *packet.Conn
	mac   net.HardwareAddr
	index int
}

// listen calls heard for each message, from a goroutine of its own, until the socket is closed.
func (l *link) listen(family services.Family, heard func(*socket, message)) (*socket, error) {
	protocol, parse := unix.ETH_P_ARP, parseARP
	if family == services.IPv6 {
		protocol, parse = unix.ETH_P_IPV6, parseNDP
	}
	program, err := filter(l.Index, family == services.IPv6)
	if err != nil {
		return nil, err
	}
	conn, err := packet.Listen(&net.Interface{Index: l.Index, HardwareAddr: l.HardwareAddr}, packet.Datagram, protocol, &packet.Config{Filter: program})
	if err != nil {
		return nil, fmt.Errorf("cannot open a packet socket on %s: %w; the daemon needs CAP_NET_RAW and AF_PACKET", l.Name, err)
	}
	s := &socket{conn, l.HardwareAddr, l.Index}
	go func() {
		data := make([]byte, maxPacket)
		for {
			n, from, err := conn.ReadFrom(data)
			if errors.Is(err, unix.ENETDOWN) {
				continue // Said once, and the socket works again when the link does.
			} else if err != nil {
				return
			}
			if m, ok := parse(data[:n], from.(*packet.Addr).HardwareAddr); ok {
				heard(s, m)
			}
		}
	}()
	return s, nil
}

// send may lose a frame, as the network may: everything is repeated.
func (s *socket) send(f frame) {
	_ = s.conn.SetWriteDeadline(time.Now().Add(tick))
	_, _ = s.conn.WriteTo(f.data, &packet.Addr{HardwareAddr: f.to})
}

// subscribe makes the network card and the switches pass on the solicitations
// for an IPv6 address, until the returned descriptor is closed.
func (l *link) subscribe(addr netip.Addr) (int, error) {
	group, _ := ndp.SolicitedNodeMulticast(addr)
	fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		err = unix.SetsockoptIPv6Mreq(fd, unix.IPPROTO_IPV6, unix.IPV6_JOIN_GROUP, &unix.IPv6Mreq{Multiaddr: group.As16(), Interface: uint32(l.Index)})
		if err == nil {
			return fd, nil
		}
		unix.Close(fd)
	}
	return 0, fmt.Errorf("cannot join %s on %s: %w", group, l.Name, err)
}
