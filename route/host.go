// Package route is the one model of the host's network, and all that changes it
// over rtnetlink and sysctl. Inspect reads links and routes, LookUp asks the
// kernel the way to an address, Watch tells when to read again, and Set routes
// the service ranges and prepares the bridges.
package route

import (
	"cmp"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/services"
)

// Values of the bridge setting that name no device.
const (
	AutoBridge = "auto"
	NoBridge   = "none"
)

var (
	usualBridges      = []string{"cni0", "cbr0", "lbr0", "docker0"}
	runtimeBridgeName = regexp.MustCompile(`^((cni|podman)[\w.-]*|docker0)$`)
)

// ipvsLink holds every service address after kube-proxy's IPVS mode.
const ipvsLink = "kube-ipvs0"

// Host is the network of this host at one moment. Reading it needs no privilege.
type Host struct {
	Links
	// Bridge is where the pods are, or nil.
	Bridge *Link
	// Announced are our routes for routing daemons, in whatever table.
	Announced map[Announced]bool

	wanted Wanted
	// routes has only those of the main table that matter, as a BGP host may have a million.
	routes   []Route
	readTime time.Duration
	pods     []netip.Prefix           // see SetPodRanges
	sockets  map[int]*nl.SocketHandle // see WithSocket
}

// Wanted is what the settings ask of the host.
type Wanted struct {
	Bridge        string // a device, AutoBridge or NoBridge
	ServiceRanges []netip.Prefix
	// PickUp means that connections which began on another node are to go on here.
	PickUp bool
}

// Inspect reads what of the host matters to wanted.
func Inspect(wanted Wanted) (*Host, error) {
	wanted.ServiceRanges = services.SortedRanges(wanted.ServiceRanges)
	return wholeDump(func() (*Host, error) {
		began := time.Now()
		links, err := readLinks()
		if err != nil {
			return nil, err
		}
		h := &Host{Links: links, Announced: map[Announced]bool{}, wanted: wanted}
		err = h.eachRoute(unix.RT_TABLE_UNSPEC, h.addRoute)
		h.Bridge = h.findBridge()
		h.readTime = time.Since(began)
		return h, err
	})
}

func (h *Host) addRoute(r Route) {
	if r.Table != unix.RT_TABLE_MAIN {
		if r.ours && r.Range.IsSingleIP() {
			h.Announced[Announced{r.Range.Addr(), uint32(r.Table), r.metric}] = true
		}
		return
	}
	if link := r.Link; link != nil && !r.ours {
		link.defaultRoute = link.defaultRoute || r.IsDefault()
	}
	if h.matters(r) {
		h.routes = append(h.routes, r)
	}
}

// matters reports whether a route bears on our rules or routes.
func (h *Host) matters(r Route) bool {
	return r.ours || r.IsDefault() || r.leadsToGuests() || slices.ContainsFunc(h.wanted.ServiceRanges, r.Range.Overlaps)
}

// SetPodRanges completes a new Host, as the pod ranges may be a guess from its bridges.
func (h *Host) SetPodRanges(ranges []netip.Prefix) {
	h.pods = services.SortedRanges(slices.Concat(ranges, h.podSubnets()))
	for _, l := range h.Links {
		// A tun device may as well be a VPN's, or a virtual machine's.
		l.Overlay = slices.Contains(tunnelKinds, l.Kind) || strings.HasPrefix(l.Name, "flannel") ||
			l.Kind == "tuntap" && len(h.podRangesOn(l)) > 0
	}
}

// podRangesOn returns the pod ranges in which a link has an address.
func (h *Host) podRangesOn(l *Link) []netip.Prefix {
	return slices.DeleteFunc(slices.Clone(h.pods), func(r netip.Prefix) bool { return !slices.ContainsFunc(l.Addresses, r.Overlaps) })
}

// IsPod reports whether an address lies in a pod range or on a bridge of pods.
func (h *Host) IsPod(addr netip.Addr) bool { return services.InRanges(h.pods, addr) }

// PodRangeOf widens a subnet to the pod range that it lies in, if there is one.
func (h *Host) PodRangeOf(subnet netip.Prefix) netip.Prefix {
	if i := slices.IndexFunc(h.pods, func(r netip.Prefix) bool { return covers(r, subnet) }); i >= 0 {
		return h.pods[i]
	}
	return subnet
}

func (h *Host) findBridge() *Link {
	names, others := usualBridges, h.runtimeBridges()
	if h.bridgeIsNamed() {
		names, others = []string{h.wanted.Bridge}, nil
	}
	for _, name := range names {
		if link := h.Named(name); len(link.Addresses) > 0 {
			return link
		}
	}
	return cmp.Or(others...)
}

func (h *Host) bridgeIsNamed() bool {
	return h.wanted.Bridge != AutoBridge && h.wanted.Bridge != NoBridge
}

// runtimeBridges lists the bridges that Docker, Podman and CNI plug-ins make for
// their containers. A bridge of any other name is someone else's, unless the
// settings name it: having it filtered could stop its traffic.
func (h *Host) runtimeBridges() Links { return h.Where(h.isRuntimeBridge) }

func (h *Host) isRuntimeBridge(link *Link) bool {
	return link.IsGuestBridge() && len(link.Addresses) > 0 &&
		(link.isDockerNetwork() || runtimeBridgeName.MatchString(link.Name) && !h.bridgeIsNamed())
}

// PodBridges lists the Linux bridges whose containers count as pods: Bridge, and those of runtimes.
func (h *Host) PodBridges() Links {
	return h.Where(func(l *Link) bool { return l == h.Bridge && l.IsBridge() || h.isRuntimeBridge(l) })
}

// BridgeInUse reports whether anything is plugged into the pods' bridge.
func (h *Host) BridgeInUse() bool { return h.Bridge.IsBridge() && len(h.Bridge.Ports) > 0 }

// DockerBridges names those that Docker isolates from each other.
func (h *Host) DockerBridges() []string {
	return h.Where(func(l *Link) bool { return l.isDockerNetwork() || l.Name == "docker0" }).Names()
}

// PrivateNetworks returns, with its bridge's name, each subnet of containers that
// other machines have no route to: those outside the cluster's pod ranges or,
// where none is known, those of Docker networks.
func (h *Host) PrivateNetworks(family services.Family, podRanges []netip.Prefix) map[netip.Prefix]string {
	private := map[netip.Prefix]string{}
	for _, link := range h.runtimeBridges() {
		for _, subnet := range family.Ranges(link.Addresses) {
			if !slices.ContainsFunc(podRanges, subnet.Overlaps) && (len(podRanges) > 0 || link.isDockerNetwork()) {
				private[subnet.Masked()] = link.Name
			}
		}
	}
	return private
}

// podSubnets returns the bridges' subnets, and each container that hangs on a
// link of its own with the gateway's address on this end, as with CNI's ptp.
func (h *Host) podSubnets() (subnets []netip.Prefix) {
	for _, link := range h.Links {
		if link == h.Bridge || h.isRuntimeBridge(link) {
			subnets = append(subnets, link.Addresses...)
		}
	}
	for _, r := range h.routes {
		addr := r.Range.Addr()
		if r.leadsToGuests() && r.Link.Kind == "veth" && !r.Link.defaultRoute && r.Range.IsSingleIP() && addr.IsGlobalUnicast() &&
			slices.ContainsFunc(r.Link.Addresses, netip.Prefix.IsSingleIP) && h.Holder(addr) == nil {
			subnets = append(subnets, r.Range)
		}
	}
	return services.SortedRanges(subnets)
}

// Locality returns what decides whether an endpoint is on this host.
func (h *Host) Locality(nodeName string) services.Locality {
	l := services.Locality{NodeName: nodeName, BridgeSubnets: h.podSubnets()}
	for _, link := range h.Links {
		for _, address := range link.Addresses {
			if link.Name != ipvsLink {
				l.Addresses = append(l.Addresses, address.Addr())
			}
		}
	}
	return l
}

// Attached returns the parts of the pod ranges that a link of this host leads
// straight to, as with network plug-ins that route to each pod.
func (h *Host) Attached(podRanges []netip.Prefix) (attached []netip.Prefix) {
	for _, r := range h.routes {
		if r.leadsToGuests() && !r.ours && slices.ContainsFunc(podRanges, r.Range.Overlaps) {
			attached = append(attached, r.Range)
		}
	}
	return attached
}
