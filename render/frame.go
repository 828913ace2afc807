package render

import (
	"net/netip"
	"strconv"

	"stillproxy/services"
)

const dnsPort = 53

// protocolSet says which protocols are in use.
type protocolSet [services.SCTP + 1]bool

// natFrame returns the nat chains that belong to no service.
func natFrame(family services.Family, h *Host, used protocolSet) Chains {
	ours, notOurs := "-j CONNMARK --set-xmark "+h.bitSet(), "-j CONNMARK --set-xmark "+h.bitClear()
	mark, unmark := "-j MARK --set-xmark "+h.bitSet(), "-j MARK --set-xmark "+h.bitClear()
	chains := Chains{
		chainServices:    servicesChain(family, h, used),
		chainCluster:     clusterChain(h, ours, mark),
		chainMasq:        lines(ours, mark),
		chainKeep:        lines(ours, unmark),
		chainRelease:     lines(notOurs, unmark),
		chainRefuse:      lines(ours, unmark, "-j ACCEPT"),
		chainDrop:        lines(ours, mark, "-j ACCEPT"),
		chainPostrouting: postroutingChain(h, unmark),
	}
	if h.DNSPort != 0 {
		chains[chainDNS] = dnsChain(h)
	}
	return chains
}

func postroutingChain(h *Host, unmark string) string {
	unmarked := "-m mark ! --mark " + h.bitSet() + " "
	var r rules
	// Our route gives the host's packets the bridge's address. Where another
	// proxy translates one, it takes that for a pod's and does not masquerade.
	for _, serviceRange := range h.ServiceRanges {
		dialled := serviceRange.String()
		if serviceRange.IsSingleIP() {
			dialled = serviceRange.Addr().String()
		}
		r.add("! -o lo ", unmarked, "-m conntrack --ctstate DNAT --ctorigdst ", dialled, " ", fromHost, masquerade(h))
	}
	r.add("-m connmark ! --mark ", h.bitSet(), " -j RETURN")
	r.add(unmarked, "-g ", chainHairpin)
	// An overlay's outer packet inherits the mark.
	r.add(unmark)
	r.add(masquerade(h))
	return r.text()
}

func masquerade(h *Host) string {
	if h.RandomFully {
		return "-j MASQUERADE --random-fully"
	}
	return "-j MASQUERADE"
}

func servicesChain(family services.Family, h *Host, used protocolSet) string {
	var r rules
	// The filter table would refuse a flow on which someone else set our bit.
	r.add("-m connmark --mark ", h.bitSet(), " -j CONNMARK --set-xmark ", h.bitClear())
	r.add(to(loopback(family)), "-j RETURN")
	for _, port := range h.ProtectedPorts {
		// A match for an unused protocol could need a module that the host lacks.
		for protocol, inUse := range used {
			if inUse {
				r.add(portMatch(services.Protocol(protocol), port, port), toHost, "-j RETURN")
			}
		}
	}
	for _, addr := range h.DNSAddresses {
		for _, protocol := range [...]services.Protocol{services.UDP, services.TCP} {
			r.add(spot{addr, protocol, dnsPort, dnsPort}.match(), "-g ", chainDNS)
		}
	}
	for _, serviceRange := range h.ServiceRanges {
		r.add(to(serviceRange), "-j ", chainCluster)
	}
	r.add("-j ", chainAddresses)
	// An unused address stays marked as ours and is refused in the filter
	// table, unless another proxy translates it first.
	for _, serviceRange := range h.ServiceRanges {
		r.add(to(serviceRange), "-g ", chainKeep)
	}
	for _, nodePortRange := range h.NodePortRanges {
		r.add(to(nodePortRange), toHost, "-g ", chainNodePorts)
	}
	if len(h.NodePortRanges) == 0 {
		r.add(toHost, "-g ", chainNodePorts)
	}
	return r.text()
}

func loopback(family services.Family) netip.Prefix {
	if family == services.IPv6 {
		return only(netip.IPv6Loopback())
	}
	return netip.MustParsePrefix("127.0.0.0/8")
}

// clusterChain keeps the source of pods alone. The host's own packets carry the
// bridge's address, which lies in a pod range but means nothing on the LAN.
func clusterChain(h *Host, ours, mark string) string {
	var r rules
	r.add(ours)
	if !h.MasqueradeAll {
		for _, pods := range h.PodRanges {
			r.add(from(pods), "-m addrtype ! --src-type LOCAL -j RETURN")
		}
	}
	r.add(mark)
	return r.text()
}

func dnsChain(h *Host) string {
	redirect := "-j REDIRECT --to-ports " + strconv.Itoa(int(h.DNSPort))
	var r rules
	r.add("-j ", chainKeep)
	for _, protocol := range [...]services.Protocol{services.UDP, services.TCP} {
		for _, pods := range h.PodRanges {
			r.add(from(pods), protocolMatch(protocol), redirect)
		}
		r.add(protocolMatch(protocol), fromHost, redirect)
	}
	r.add("-j ", chainRefuse)
	return r.text()
}
