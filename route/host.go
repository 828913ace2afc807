// Package route does all that goes over netlink and sysctl: it reads the host's
// links, routes the service ranges, prepares the bridge, and clears conntrack
// entries. Inspect reads, and Set makes the host what is wanted.
package route

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
	"stillproxy/services"
)

// Values of the bridge setting that name no device.
const (
	AutoBridge = "auto"
	NoBridge   = "none"
)

var usualBridges = []string{"cni0", "cbr0", "lbr0", "docker0"}

var (
	runtimeBridgeName = regexp.MustCompile(`^((cni|podman)[\w.-]*|docker0)$`)
	// dockerNetworkName is that of a network made by "docker network create" or by Compose.
	dockerNetworkName = regexp.MustCompile(`^br-[0-9a-f]{12}$`)
)

// ipvsLink holds every service address after kube-proxy's IPVS mode.
const ipvsLink = "kube-ipvs0"

// Host is the network of this host at one moment. Reading it needs no privilege.
type Host struct {
	Links []*Link
	// Bridge is where the pods are, or nil.
	Bridge *Link

	wanted Wanted
	routes []kernelRoute
}

// Link is a network interface.
type Link struct {
	Name      string
	Index     int
	Kind      string // such as "bridge", "veth" or "vxlan"
	MTU       int
	Up        bool
	Addresses []netip.Prefix // with their host bits; none is loopback or link-local

	master int
	// peer is the index of a pair's far end, in peerNamespace, which is negative for ours.
	peer, peerNamespace    int
	loopback, pointToPoint bool
	virtio                 bool    // it is a tap whose frames have virtio headers
	routed                 [2]bool // by family: another program's route to a network leaves by it
}

// Wanted is what the settings ask of the host.
type Wanted struct {
	Bridge        string // a device, AutoBridge or NoBridge
	ServiceRanges []netip.Prefix
}

// Inspect reads what of the host matters to wanted.
func Inspect(wanted Wanted) (host *Host, err error) {
	wanted.ServiceRanges = services.SortedRanges(wanted.ServiceRanges)
	// A dump is interrupted when a pod comes or goes meanwhile.
	for range 10 {
		host = &Host{wanted: wanted}
		if err = host.readLinks(); err == nil {
			err = host.readRoutes()
		}
		if !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	if err != nil {
		return nil, fmt.Errorf("reading the host's links and routes: %w", err)
	}
	host.Bridge = host.findBridge()
	return host, nil
}

func (h *Host) readLinks() error {
	links, err := Links()
	if err != nil {
		return err
	}
	for _, l := range links {
		a := l.Attrs()
		tap, isTap := l.(*netlink.Tuntap)
		h.Links = append(h.Links, &Link{
			Name: a.Name, Index: a.Index, Kind: l.Type(), MTU: a.MTU, Up: a.Flags&net.FlagUp != 0,
			master: a.MasterIndex, peer: a.ParentIndex, peerNamespace: int(int32(a.NetNsID)),
			loopback: a.Flags&net.FlagLoopback != 0, pointToPoint: a.Flags&net.FlagPointToPoint != 0,
			virtio: isTap && tap.Flags&netlink.TUNTAP_VNET_HDR != 0,
		})
	}
	slices.SortFunc(h.Links, func(a, b *Link) int { return a.Index - b.Index })
	addresses, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	for _, a := range addresses {
		if link, prefix := h.Link(a.LinkIndex), netfilter.Prefix(a.IPNet); link != nil && prefix.Addr().IsGlobalUnicast() {
			link.Addresses = append(link.Addresses, prefix)
		}
	}
	return err
}

func (h *Host) findBridge() *Link {
	names := usualBridges
	if h.bridgeIsNamed() {
		names = []string{h.wanted.Bridge}
	}
	for _, name := range names {
		for _, link := range h.Links {
			if link.Name == name && len(link.Addresses) > 0 {
				return link
			}
		}
	}
	if others := h.runtimeBridges(); len(others) > 0 && !h.bridgeIsNamed() {
		return others[0]
	}
	return nil
}

func (h *Host) bridgeIsNamed() bool {
	return h.wanted.Bridge != AutoBridge && h.wanted.Bridge != NoBridge
}

// runtimeBridges lists the further bridges that Docker, Podman and CNI plug-ins
// make for their containers. A bridge of any other name is someone else's, unless
// the settings name it: having it filtered could stop its traffic.
func (h *Host) runtimeBridges() (bridges []*Link) {
	for _, link := range h.Links {
		if link != h.Bridge && h.isRuntimeBridge(link) {
			bridges = append(bridges, link)
		}
	}
	return bridges
}

func (h *Host) isRuntimeBridge(link *Link) bool {
	known := link.IsDockerNetwork() || runtimeBridgeName.MatchString(link.Name) && !h.bridgeIsNamed()
	return known && link.Kind == "bridge" && len(link.Addresses) > 0 && !h.leadsToLAN(link) &&
		!slices.ContainsFunc(h.Links, func(port *Link) bool { return port.master == link.Index && !port.isGuest() })
}

// IsDockerNetwork reports whether the link is the bridge of a Docker network other than the default one.
func (l *Link) IsDockerNetwork() bool { return dockerNetworkName.MatchString(l.Name) }

// PodBridges lists Bridge and the further bridges whose containers count as pods.
func (h *Host) PodBridges() []*Link {
	if h.Bridge == nil {
		return h.runtimeBridges()
	}
	return append([]*Link{h.Bridge}, h.runtimeBridges()...)
}

// DockerBridges names those that Docker isolates from each other.
func (h *Host) DockerBridges() (names []string) {
	for _, link := range h.Links {
		if link.IsDockerNetwork() || link.Name == "docker0" {
			names = append(names, link.Name)
		}
	}
	slices.Sort(names)
	return names
}

// PrivateNetworks returns, with its bridge's name, each subnet of containers that
// other machines have no route to: those outside the cluster's pod ranges or,
// where none is known, those of Docker networks.
func (h *Host) PrivateNetworks(family services.Family, podRanges []netip.Prefix) map[netip.Prefix]string {
	private := map[netip.Prefix]string{}
	for _, link := range h.Links {
		if !h.isRuntimeBridge(link) || len(podRanges) == 0 && !link.IsDockerNetwork() {
			continue
		}
		for _, subnet := range family.Ranges(link.Addresses) {
			if !slices.ContainsFunc(podRanges, subnet.Overlaps) {
				private[subnet.Masked()] = link.Name
			}
		}
	}
	return private
}

// podSubnets returns the bridges' subnets, and each container that hangs on a
// link of its own with the gateway's address on this end, as with CNI's ptp.
func (h *Host) podSubnets() []netip.Prefix {
	var subnets []netip.Prefix
	for _, bridge := range h.PodBridges() {
		subnets = append(subnets, bridge.Addresses...)
	}
	for _, r := range h.routes {
		if addr := r.to.Addr(); r.leadsToGuests() && r.link.Kind == "veth" && r.to.IsSingleIP() && addr.IsGlobalUnicast() &&
			slices.ContainsFunc(r.link.Addresses, netip.Prefix.IsSingleIP) && !h.holds(addr) && !h.hasDefaultRoute(r.link) {
			subnets = append(subnets, r.to)
		}
	}
	return services.SortedRanges(subnets)
}

// Link returns the link with the index, or nil.
func (h *Host) Link(index int) *Link {
	if i, found := slices.BinarySearchFunc(h.Links, index, func(l *Link, index int) int { return l.Index - index }); found {
		return h.Links[i]
	}
	return nil
}

// Locality returns what decides whether an endpoint is on this host.
func (h *Host) Locality(nodeName string) services.Locality {
	l := services.Locality{NodeName: nodeName}
	for _, link := range h.Links {
		for _, address := range link.Addresses {
			if link.Name != ipvsLink {
				l.Addresses = append(l.Addresses, address.Addr())
			}
		}
	}
	l.BridgeSubnets = h.podSubnets()
	return l
}

// Attached returns the parts of the pod ranges that a link of this host leads
// straight to, as with network plug-ins that route to each pod.
func (h *Host) Attached(podRanges []netip.Prefix) []netip.Prefix {
	var attached []netip.Prefix
	for _, r := range h.routes {
		if r.leadsToGuests() && !r.ours && slices.ContainsFunc(podRanges, r.to.Overlaps) {
			attached = append(attached, r.to)
		}
	}
	return attached
}

// CheckRanges returns an error that names the first of the host's own subnets
// in a service range. See Overlaps.
func (h *Host) CheckRanges() error {
	for _, o := range h.Overlaps() {
		if !o.Routed {
			return errors.New(o.String())
		}
	}
	return nil
}

func (l *Link) has(family services.Family) bool {
	return l != nil && l.Up && len(family.Ranges(l.Addresses)) > 0
}

// isGuest reports whether a container or virtual machine is at the far end.
func (l *Link) isGuest() bool { return l.isPair() || l.Kind == "tuntap" }

func addressFamily(family services.Family) int {
	return [...]int{unix.AF_INET, unix.AF_INET6}[family]
}
