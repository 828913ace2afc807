package route

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
	"stillproxy/services"
)

// Link is a network interface.
type Link struct {
	netlink.LinkAttrs
	Kind string // such as "bridge", "veth" or "vxlan"
	// Details has what only this kind of link has, such as a tunnel's far end.
	Details netlink.Link
	Up      bool
	// Addresses keep their host bits. Only AllAddresses has the loopback and link-local ones.
	Addresses, AllAddresses []netip.Prefix
	// Master is the bridge, bond or VRF that has the link among its Ports, or nil.
	Master *Link
	Ports  Links

	// The rest is known only for the links of a Host.

	// Overlay means that the link is a tunnel that may carry pods' traffic.
	Overlay      bool
	defaultRoute bool   // one of the main table leaves by it
	attributes   []byte // as the kernel gave them
}

// Links is a list of links, in the order of their indexes.
type Links []*Link

// skipStats is RTEXT_FILTER_SKIP_STATS. With any filter, the kernel makes room in
// a dump for the largest link, such as one with many alternative names.
const skipStats = 1 << 3

// ReadLinks lists the links of the calling thread's network namespace.
//
// Use it in place of the library's calls. Those also ask for each SR-IOV
// function, and about 222 on one card overflow the reply's 16-bit lengths.
func ReadLinks() (Links, error) { return wholeDump(readLinks) }

// wholeDump repeats a dump that was interrupted, as when a pod comes or goes meanwhile.
func wholeDump[T any](dump func() (T, error)) (result T, err error) {
	for range 10 {
		result, err = dump()
		if !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	if err != nil {
		err = fmt.Errorf("reading the host's links and routes: %w", err)
	}
	return result, err
}

func readLinks() (all Links, _ error) {
	filter := nl.NewRtAttr(unix.IFLA_EXT_MASK, nl.Uint32Attr(skipStats))
	replies, dumpErr := linkRequest(unix.RTM_GETLINK, unix.NLM_F_DUMP, unix.AF_UNSPEC, 0, filter)
	for _, reply := range replies {
		details, err := netlink.LinkDeserialize(nil, reply)
		if err != nil {
			return nil, err
		}
		link := &Link{LinkAttrs: *details.Attrs(), Kind: details.Type(), Details: details, attributes: reply[unix.SizeofIfInfomsg:]}
		link.Up = link.Has(unix.IFF_UP)
		all = append(all, link)
	}
	slices.SortFunc(all, func(a, b *Link) int { return a.Index - b.Index })
	for _, link := range all {
		link.Master = all.Link(link.MasterIndex)
		if link.Master != nil {
			link.Master.Ports = append(link.Master.Ports, link)
		}
	}
	addresses, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	for _, a := range addresses {
		link, prefix := all.Link(a.LinkIndex), netfilter.Prefix(a.IPNet)
		if link == nil {
			continue
		}
		link.AllAddresses = append(link.AllAddresses, prefix)
		if prefix.Addr().IsGlobalUnicast() {
			link.Addresses = append(link.Addresses, prefix)
		}
	}
	return all, errors.Join(dumpErr, err)
}

func linkRequest(kind, flags, family, index int, attributes ...nl.NetlinkRequestData) ([][]byte, error) {
	header := nl.NewIfInfomsg(family)
	header.Index = int32(index)
	request := nl.NewNetlinkRequest(kind, flags)
	request.Data = append([]nl.NetlinkRequestData{header}, attributes...)
	return request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
}

// Link returns the link with the index, or nil.
func (all Links) Link(index int) *Link {
	i, found := slices.BinarySearchFunc(all, index, func(l *Link, index int) int { return l.Index - index })
	if !found {
		return nil
	}
	return all[i]
}

// Find returns the first link that passes the test, or nil.
func (all Links) Find(test func(*Link) bool) *Link {
	if i := slices.IndexFunc(all, test); i >= 0 {
		return all[i]
	}
	return nil
}

// Where returns the links that pass the test.
func (all Links) Where(test func(*Link) bool) Links {
	return slices.DeleteFunc(slices.Clone(all), func(l *Link) bool { return !test(l) })
}

// Named returns the link of that name. For one that the host lacks, it returns an empty link.
func (all Links) Named(name string) *Link {
	if link := all.Find(func(l *Link) bool { return l.Name == name }); link != nil {
		return link
	}
	return &Link{}
}

// Names returns the links' names, sorted.
func (all Links) Names() (names []string) {
	for _, link := range all {
		names = append(names, link.Name)
	}
	slices.Sort(names)
	return names
}

// Holder returns the link that has an address as its own, or nil.
func (all Links) Holder(addr netip.Addr) *Link {
	return all.Find(func(l *Link) bool {
		return slices.ContainsFunc(l.AllAddresses, func(p netip.Prefix) bool { return p.Addr() == addr })
	})
}

// Has reports whether the link has one of the flags, such as unix.IFF_RUNNING.
func (l *Link) Has(flags uint32) bool { return l.RawFlags&flags != 0 }

// Speaks reports whether the link has an address in the family.
func (l *Link) Speaks(family services.Family) bool { return len(family.Ranges(l.Addresses)) > 0 }

func (l *Link) serves(family services.Family) bool { return l != nil && l.Up && l.Speaks(family) }

// IsBridge reports whether there is a link, and it is a Linux bridge.
func (l *Link) IsBridge() bool { return l != nil && l.Kind == "bridge" }

var (
	tunnelKinds = []string{"vxlan", "geneve", "wireguard", "ipip", "gre", "gretap"}
	// lanKinds are network cards, and what is stacked on them.
	lanKinds = []string{"device", "bond", "team", "vlan", "macvlan", "ipvlan", "ipoib", "dsa"}
	// cardName is a network card's. In an LXC guest, a veth stands in for the card and has its name.
	cardName = regexp.MustCompile(`^((eth|em|host|lan|wan)\d|en[opsx])`)
	// hostEndName is what container runtimes call their end of a veth pair.
	hostEndName = regexp.MustCompile(`^(veth|ve-|vb-)`)
	// dockerNetworkName is that of a network made by "docker network create" or by Compose.
	dockerNetworkName = regexp.MustCompile(`^br-[0-9a-f]{12}$`)
)

// isCard reports whether the link is a network card, or stands in for one.
func (l *Link) isCard() bool {
	return slices.Contains(lanKinds, l.Kind) && !l.Has(unix.IFF_LOOPBACK|unix.IFF_POINTOPOINT) ||
		l.IsPair() && cardName.MatchString(l.Name)
}

// IsPair reports whether the link is one end of a cable between namespaces.
func (l *Link) IsPair() bool { return l.Kind == "veth" || l.Kind == "netkit" }

// isGuest reports whether a container or virtual machine may be at the far end.
func (l *Link) isGuest() bool { return l.IsPair() || l.Kind == "tuntap" }

// isDockerNetwork reports whether the link is the bridge of a Docker network other than the default one.
func (l *Link) isDockerNetwork() bool { return dockerNetworkName.MatchString(l.Name) }

// IsUplink tells a link to other machines from one to containers or into a tunnel.
// A card counts even while it is down, so that it is covered when it comes up.
func (l *Link) IsUplink() bool {
	switch {
	case l.Master != nil:
		return false // Its bridge or bond has its traffic.
	case l.isCard():
		return true
	case l.IsBridge():
		return l.defaultRoute || slices.ContainsFunc(l.Ports, (*Link).isCard)
	case l.IsPair():
		inSubnet := len(l.Addresses) > 0 && !l.Addresses[0].IsSingleIP()
		return l.defaultRoute || inSubnet && !hostEndName.MatchString(l.Name)
	}
	return l.Kind == "openvswitch" && l.defaultRoute
}

// IsGuestBridge reports whether there is a link, and it is a bridge for containers
// and virtual machines alone. It may be empty.
func (l *Link) IsGuestBridge() bool {
	return l.IsBridge() && !l.IsUplink() && len(l.Ports.Where((*Link).isGuest)) == len(l.Ports)
}
