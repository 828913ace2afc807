package route

import (
	"regexp"
	"slices"
)

var (
	// lanKinds are network cards, and what is stacked on them.
	lanKinds = []string{"device", "bond", "team", "vlan", "macvlan", "ipvlan", "ipoib", "dsa"}
	// cardName is a network card's. In an LXC guest, a veth stands in for the card and has its name.
	cardName = regexp.MustCompile(`^((eth|em|host|lan|wan)\d|en[opsx])`)
	// hostEndName is what container runtimes call their end of a veth pair.
	hostEndName = regexp.MustCompile(`^(veth|ve-|vb-)`)
)

// isCard reports whether the link is a network card, or stands in for one.
func (l *Link) isCard() bool {
	return slices.Contains(lanKinds, l.Kind) && !l.loopback && !l.pointToPoint || l.isPair() && cardName.MatchString(l.Name)
}

// isPair reports whether the link is one end of a cable between namespaces.
func (l *Link) isPair() bool { return l.Kind == "veth" || l.Kind == "netkit" }

// leadsToLAN tells a link to other machines from one to containers or into a tunnel.
// A card counts even while it is down, so that it is covered when it comes up.
func (h *Host) leadsToLAN(l *Link) bool {
	switch {
	case l.master != 0:
		return false // Its bridge or bond has its traffic.
	case l.isCard():
		return true
	case l.Kind == "bridge":
		return h.hasDefaultRoute(l) || slices.ContainsFunc(h.Links, func(port *Link) bool { return port.master == l.Index && port.isCard() })
	case l.isPair():
		inSubnet := len(l.Addresses) > 0 && !l.Addresses[0].IsSingleIP()
		return h.hasDefaultRoute(l) || inSubnet && !hostEndName.MatchString(l.Name)
	}
	return l.Kind == "openvswitch" && h.hasDefaultRoute(l)
}
