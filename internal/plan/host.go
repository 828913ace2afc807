package plan

import (
	"maps"
	"net/netip"
	"reflect"
	"slices"

	"stillproxy/services"
)

// DNSPort is where clients ask built-in DNS.
const DNSPort = 53

// Host is all that a plan depends on beside the services. Its lists may mix
// both families.
type Host struct {
	services.Locality

	ServiceRanges  []netip.Prefix
	PodRanges      []netip.Prefix
	NodePortRanges []netip.Prefix // a family with none answers at every address
	// Attached is where pods hang on this host by a link of their own.
	Attached       []netip.Prefix
	ProtectedPorts []uint16

	MasqueradeAll bool
	MarkBit       uint8
	// NoHash means that the kernel cannot hash an address, so BalanceSource picks at random,
	// and only the first address of a pool is used.
	NoHash bool

	// OpenBridge names a bridge whose port-to-port traffic meets the firewall only
	// for the sake of services, and so must be let through.
	OpenBridge string
	// FormerBridges were that bridge once, and their traffic still meets the firewall.
	FormerBridges []string
	// DockerBridges are isolated from each other, but not for service connections.
	DockerBridges []string
	// PrivateNetworks are the pod ranges that only this host knows, each with its
	// bridge. A service connection that leaves the bridge is masqueraded.
	PrivateNetworks map[netip.Prefix]string
	// SeparateLANs names the links between which only service connections and
	// translated ones are forwarded.
	SeparateLANs []string
	// GatewayLinks are those of them on which the node is the servers' gateway. What comes in there is routed.
	GatewayLinks []string

	// Port 53 of DNSAddresses goes to the local DNSPort, unless that is zero.
	DNSAddresses []netip.Addr
	DNSPort      uint16

	// Floating addresses answer ping, and refuse all else that no service has
	// there, unless they are the host's own.
	Floating []netip.Addr
	// Elsewhere are the floating source addresses that this host does not hold.
	Elsewhere []netip.Addr
	// Subnets are those of the host's links. It is empty unless a service has source_address.
	Subnets []netip.Prefix
}

// in returns the part of the host that concerns one family, in a fixed order.
func (h Host) in(family services.Family) *Host {
	for _, ranges := range []*[]netip.Prefix{&h.BridgeSubnets, &h.ServiceRanges, &h.PodRanges, &h.NodePortRanges, &h.Attached, &h.Subnets} {
		*ranges = services.SortedRanges(family.Ranges(*ranges))
	}
	h.Addresses, h.DNSAddresses = addressesIn(family, h.Addresses), addressesIn(family, h.DNSAddresses)
	h.Floating, h.Elsewhere = addressesIn(family, h.Floating), addressesIn(family, h.Elsewhere)
	slices.SortFunc(h.Floating, netip.Addr.Compare)
	slices.SortFunc(h.Elsewhere, netip.Addr.Compare)
	h.PrivateNetworks = maps.Clone(h.PrivateNetworks)
	maps.DeleteFunc(h.PrivateNetworks, func(subnet netip.Prefix, _ string) bool { return !family.Has(subnet.Addr()) })
	h.ProtectedPorts = slices.Compact(slices.Sorted(slices.Values(h.ProtectedPorts)))
	if h.DNSPort == 0 || len(h.DNSAddresses) == 0 {
		h.DNSAddresses, h.DNSPort = nil, 0
	}
	return &h
}

func addressesIn(family services.Family, all []netip.Addr) []netip.Addr {
	var own []netip.Addr
	for _, addr := range all {
		if family.Has(addr) {
			own = append(own, addr)
		}
	}
	slices.SortFunc(own, netip.Addr.Compare)
	return slices.Compact(own)
}

// sameBeyondPods ignores what changes whenever a pod starts.
func (h *Host) sameBeyondPods(other *Host) bool {
	a, b := *h, *other
	a.Attached, b.Attached = nil, nil
	return reflect.DeepEqual(a, b)
}

// Mark is the bit in the connection mark that says a connection is ours.
func (h *Host) Mark() uint32 { return 1 << h.MarkBit }

// PrivateSubnets lists the keys of PrivateNetworks, in a fixed order.
func (h *Host) PrivateSubnets() []netip.Prefix {
	return slices.SortedFunc(maps.Keys(h.PrivateNetworks), netip.Prefix.Compare)
}

// DNSSockets returns where built-in DNS answers.
func (h *Host) DNSSockets() (sockets []Socket) {
	for _, addr := range h.DNSAddresses {
		sockets = append(sockets, Socket{addr, services.UDP, DNSPort, DNSPort}, Socket{addr, services.TCP, DNSPort, DNSPort})
	}
	return sockets
}

// MustNotRedirect reports whether an IPv6 redirect would break a service, by taking
// a pod's requests or a server's replies past the host.
func (h *Host) MustNotRedirect() bool { return len(h.ServiceRanges)+len(h.Floating)+len(h.Subnets) > 0 }

// Owns reports whether the address is one of the host's.
func (h *Host) Owns(addr netip.Addr) bool { return slices.Contains(h.Addresses, addr) }

// AnswersNodePortsAt reports whether a client finds node ports at the address.
func (h *Host) AnswersNodePortsAt(addr netip.Addr) bool {
	return h.Owns(addr) && !addr.IsLoopback() && InNodePortRanges(addr, h.NodePortRanges)
}

// InNodePortRanges reports whether nodeport_addresses allows an address. A family
// with no range has all of its addresses allowed.
func InNodePortRanges(addr netip.Addr, ranges []netip.Prefix) bool {
	ranges = services.FamilyOf(addr).Ranges(ranges)
	return len(ranges) == 0 || services.InRanges(ranges, addr)
}

// protects reports whether the socket covers a port of the host that no service may take.
func (h *Host) protects(at Socket) bool {
	return slices.ContainsFunc(h.ProtectedPorts, at.covers) && h.Owns(at.Address)
}

// mayHost reports whether the endpoint's own connections can start on this node.
func (h *Host) mayHost(e *services.Endpoint) bool {
	return h.IsLocal(e) || services.InRanges(h.BridgeSubnets, e.Address) || services.InRanges(h.Attached, e.Address)
}
