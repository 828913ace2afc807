package render

import (
	"strconv"

	"stillproxy/services"
)

// natFrame returns the nat chains that belong to no service.
func (h *host) natFrame() Chains {
	ours, notOurs := "-j CONNMARK --set-xmark "+h.bitSet(), "-j CONNMARK --set-xmark "+h.bitClear()
	mark, unmark := "-j MARK --set-xmark "+h.bitSet(), "-j MARK --set-xmark "+h.bitClear()
	chains := Chains{
		chainServices:    h.servicesChain(),
		chainCluster:     h.clusterChain(ours, mark),
		chainMasq:        lines(ours, mark),
		chainKeep:        lines(ours, unmark),
		chainRelease:     lines(notOurs, unmark),
		chainRefuse:      lines(ours, unmark, "-j ACCEPT"),
		chainDrop:        lines(ours, mark, "-j ACCEPT"),
		chainPostrouting: h.postroutingChain(),
		chainMatch:       h.matchChain(NAT),
		// An overlay's outer packet inherits the mark.
		chainMatched: lines(unmark, masquerade),
	}
	if h.DNSPort != 0 {
		chains[chainDNS] = h.dnsChain()
	}
	if len(h.Floating) > 0 {
		// The host answers the ping, and the translation gives its reply the floating address.
		ping := [...]string{"-p icmp -m icmp --icmp-type 8", "-p ipv6-icmp -m icmp6 --icmpv6-type 128"}[h.family]
		chains[chainFloating] = lines("-j "+chainKeep, ping+" -j REDIRECT", midStream+"-j "+chainDrop, "-j "+chainRefuse)
	}
	return chains
}

func (h *host) postroutingChain() string {
	var r rules
	r.add(untranslated, "-j RETURN")
	r.add("-m mark --mark ", h.bitSet(), " -j ", chainMatch)
	// Our route gives the host's packets the bridge's address. Where another
	// proxy translates one, it takes that for a pod's and does not masquerade.
	for _, serviceRange := range h.ServiceRanges {
		r.add("! -o lo ", dialledRange(serviceRange), fromHost, masquerade)
	}
	for _, subnet := range h.PrivateSubnets() {
		r.add(from(subnet), "! -o ", h.PrivateNetworks[subnet], " -m connmark --mark ", h.bitSet(), " ", masquerade)
	}
	r.add("-g ", chainHairpin)
	return r.text()
}

// masquerade keeps the client's port where it can: see plan.Source.
const masquerade = "-j MASQUERADE"

func (h *host) servicesChain() string {
	var r rules
	r.WriteString(h.exemptions())
	for _, at := range h.DNSSockets() {
		r.add(destination(at), "-g ", chainDNS)
	}
	for _, serviceRange := range h.ServiceRanges {
		r.add(to(serviceRange), "-j ", chainCluster)
	}
	r.add("-j ", chainAddresses)
	for _, addr := range h.Floating {
		r.add(to(only(addr)), "-m addrtype ! --dst-type LOCAL -g ", chainFloating)
	}
	for _, serviceRange := range h.ServiceRanges {
		// An unused address stays marked as ours and is refused in the filter
		// table, unless another proxy translates it first or the host holds it.
		r.add(to(serviceRange), "-m addrtype ! --dst-type LOCAL -g ", chainKeep)
		r.add(to(serviceRange), "-j ", chainRelease)
	}
	for _, match := range h.nodePortAddresses() {
		r.add(match, "-g ", chainNodePorts)
	}
	return r.text()
}

// exemptions returns the rules for what is never captured.
func (h *host) exemptions() string {
	var r rules
	r.add("-d ", [...]string{"127.0.0.0/8", "::1/128"}[h.family], " -j RETURN")
	for _, port := range h.ProtectedPorts {
		// A match for an unused protocol could need a module that the host lacks.
		for protocol, inUse := range h.protocols {
			if inUse {
				r.add(portMatch(services.Protocol(protocol), port, port), toHost, "-j RETURN")
			}
		}
	}
	return r.String()
}

func (h *host) nodePortAddresses() (matches []string) {
	for _, nodePortRange := range h.NodePortRanges {
		matches = append(matches, to(nodePortRange)+toHost)
	}
	if matches == nil {
		return []string{toHost}
	}
	return matches
}

// clusterChain keeps the source of pods alone. The host's own packets carry the
// bridge's address, which lies in a pod range but means nothing on the LAN.
func (h *host) clusterChain(ours, mark string) string {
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

func (h *host) dnsChain() string {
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
