package route

import (
	"regexp"
	"slices"

	"golang.org/x/sys/unix"

	"stillproxy/services"
)

// ForwardingSysctl names the switch for forwarding a family.
func ForwardingSysctl(family services.Family) string {
	return [...]string{"net/ipv4/ip_forward", "net/ipv6/conf/all/forwarding"}[family]
}

// ForwardingMark names the sysctl that holds Protocol where we turned forwarding
// on. It is the loopback's own switch, to which any number but zero means "on".
// A mark there belongs to this network namespace, outlasts us, can be read by
// anyone, and ends with the boot or when someone turns forwarding off.
func ForwardingMark(family services.Family) string { return LinkForwarding(family, "lo") }

// LinkForwarding names one link's own switch. In IPv4 it decides for what comes in by that link.
func LinkForwarding(family services.Family, link string) string {
	return [...]string{"net/ipv4/conf/", "net/ipv6/conf/"}[family] + link + "/forwarding"
}

// plainName is a link's name that both rule syntaxes take as it is.
var plainName = regexp.MustCompile(`^\w[\w.@-]*$`)

// SeparateLANs names the links between which the host must not route, as it
// forwards only for the sake of services. It is empty with fewer than two.
func (h *Host) SeparateLANs(family services.Family) []string {
	lans := h.Where(func(l *Link) bool { return l.IsUplink() && plainName.MatchString(l.Name) })
	if len(lans) < 2 || !h.forwardsOnlyForUs(family) {
		return nil
	}
	return lans.Names()
}

// forwardsOnlyForUs reports whether we made the host forward, or Set is about to.
func (h *Host) forwardsOnlyForUs(family services.Family) bool {
	if IsOn(ForwardingSysctl(family)) {
		mark, _ := Sysctl(ForwardingMark(family))
		return mark == Protocol
	}
	// In IPv4 a host can be a router by its links' own switches.
	routing := h.Where(func(l *Link) bool { return l.IsUplink() && IsOn(LinkForwarding(family, l.Name)) })
	return family == services.IPv6 || len(routing) < 2
}

func (h *Host) forward(family services.Family, out *Outcome) {
	if IsOn(ForwardingSysctl(family)) {
		return
	}
	if family == services.IPv6 {
		h.keepAdvertisedRoutes(out)
	}
	onlyForUs := h.forwardsOnlyForUs(family)
	// The mark comes second, as the general switch overwrites every link's.
	if out.sysctl(ForwardingSysctl(family), 1) && onlyForUs {
		out.sysctl(ForwardingMark(family), Protocol)
	}
}

// StopRouting is for when our rules go. Where only they keep two LANs apart, it
// turns forwarding off again, or warns if containers or tunnels may need it.
func (h *Host) StopRouting() (out Outcome) {
	for _, family := range services.Families() {
		inUse := h.Where(func(l *Link) bool { return l.serves(family) && !l.Has(unix.IFF_LOOPBACK) })
		others := slices.DeleteFunc(slices.Clone(inUse), (*Link).IsUplink)
		switch mark, _ := Sysctl(ForwardingMark(family)); {
		case mark != Protocol || len(inUse)-len(others) < 2:
		case len(others) == 0:
			out.sysctl(ForwardingSysctl(family), 0)
		default:
			out.warn(forwarding, "%s forwarding stays on, as %s may need it, so this host now routes between its networks: "+
				"block that in the firewall, or run \"sysctl -w %s=0\"", family, others[0].Name, ForwardingSysctl(family))
		}
	}
	return out
}

// keepAdvertisedRoutes lets links that accept router advertisements go on doing
// so. A router ignores them, and drops the default route that they gave.
func (h *Host) keepAdvertisedRoutes(out *Outcome) {
	for _, link := range h.Links {
		if link.Has(unix.IFF_LOOPBACK) || link.Master != nil || link == h.Bridge && !link.defaultRoute {
			continue
		}
		name := "net/ipv6/conf/" + link.Name + "/accept_ra"
		if accept, _ := Sysctl(name); accept == 1 {
			out.sysctl(name, 2)
		}
	}
}
