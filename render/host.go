package render

import (
	"net/netip"
	"slices"
	"strconv"

	"stillproxy/services"
)

// Host is all that the rules depend on beside the services. Its lists may mix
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
	RandomFully   bool // iptables knows --random-fully

	// OpenBridge names a bridge whose port-to-port traffic meets iptables only
	// for the sake of services, and so must be let through.
	OpenBridge string
	// FormerBridges were that bridge once, and their traffic still meets iptables.
	FormerBridges []string

	// Port 53 of DNSAddresses goes to the local DNSPort, unless that is zero.
	DNSAddresses []netip.Addr
	DNSPort      uint16
}

// in returns the part of the host that concerns one family, in a fixed order.
func (h Host) in(family services.Family) *Host {
	for _, ranges := range []*[]netip.Prefix{&h.BridgeSubnets, &h.ServiceRanges, &h.PodRanges, &h.NodePortRanges, &h.Attached} {
		*ranges = services.SortedRanges(family.Ranges(*ranges))
	}
	h.Addresses, h.DNSAddresses = addressesIn(family, h.Addresses), addressesIn(family, h.DNSAddresses)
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

func (h *Host) mask() string { return "0x" + strconv.FormatUint(1<<h.MarkBit, 16) }

// bitSet and bitClear are the value and mask of our bit.
func (h *Host) bitSet() string   { return h.mask() + "/" + h.mask() }
func (h *Host) bitClear() string { return "0x0/" + h.mask() }

func (h *Host) owns(addr netip.Addr) bool { return slices.Contains(h.Addresses, addr) }

func (h *Host) protects(at netip.AddrPort) bool {
	return slices.Contains(h.ProtectedPorts, at.Port()) && h.owns(at.Addr())
}

func (h *Host) answersNodePortsAt(addr netip.Addr) bool {
	return h.owns(addr) && !addr.IsLoopback() && (len(h.NodePortRanges) == 0 || services.InRanges(h.NodePortRanges, addr))
}

// mayHost reports whether the endpoint's own flows can start on this node.
func (h *Host) mayHost(e *services.Endpoint) bool {
	return h.IsLocal(e) || services.InRanges(h.BridgeSubnets, e.Address) || services.InRanges(h.Attached, e.Address)
}
