package route

import (
	"errors"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
)

// Port is a link as its bridge sees it.
type Port struct {
	*Link
	Hairpin, Isolated bool
	// Forwards is false for a port that is down, or that the spanning tree or a person has blocked.
	Forwards bool
}

// ReadPorts returns a bridge's ports.
func (l *Link) ReadPorts() (ports []Port, _ error) {
	const forwardingState = 3
	replies, err := linkRequest(unix.RTM_GETLINK, unix.NLM_F_DUMP, unix.AF_BRIDGE, 0)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil, err
	}
	for _, reply := range replies {
		link := l.Ports.Link(int(nl.DeserializeIfInfomsg(reply).Index))
		info := netfilter.Get(reply[unix.SizeofIfInfomsg:], unix.IFLA_PROTINFO)
		is := func(kind uint16, value byte) bool { return slices.Equal(netfilter.Get(info, kind), []byte{value}) }
		if link != nil && info != nil {
			ports = append(ports, Port{link, is(nl.IFLA_BRPORT_MODE, 1), is(nl.IFLA_BRPORT_ISOLATED, 1), is(nl.IFLA_BRPORT_STATE, forwardingState)})
		}
	}
	return ports, nil
}

// UplinkPort returns the port by which a bridge leads to its LAN, or nil.
func (l *Link) UplinkPort() *Link {
	if len(l.Ports) == 1 && l.IsUplink() {
		return l.Ports[0]
	}
	return l.Ports.Find((*Link).isCard)
}

// IsStray reports whether the link leads to a container, and has neither a bridge nor an address.
func (l *Link) IsStray() bool {
	return l.IsPair() && hostEndName.MatchString(l.Name) && l.Has(unix.IFF_RUNNING) && l.Master == nil && len(l.Addresses) == 0
}

// LacksAddress reports whether the link is up with no address, though its kind has one when it is in use.
func (l *Link) LacksAddress() bool {
	inUse := l.isCard() || l.Overlay || l.IsBridge() && len(l.Ports) > 0
	return inUse && l.Up && l.Master == nil && len(l.Addresses) == 0
}
