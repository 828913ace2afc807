package render

import "stillproxy/services"

// addGuards adds the filter chains that refuse and drop.
func (h *host) addGuards(chains Chains, strays bool) {
	// Only a connection's very first packet: later ones belong to a connection that was let by.
	guard := lines("-m connmark --mark " + h.bitSet() +
		" -m conntrack --ctstate NEW -m conntrack ! --ctstate DNAT ! --ctstatus CONFIRMED -j " + chainMatch)
	chains[chainGuardInput], chains[chainGuardForward], chains[chainGuardOutput] = guard, guard, guard
	if strays {
		chains[chainGuardForward] += toStrays
	}
	for _, pods := range h.PodRanges {
		// Such a packet would leave untranslated, and its answer reset the connection.
		chains[chainGuardForward] += lines(from(pods) + "-p tcp -m conntrack --ctstate INVALID -j DROP")
	}
	if h.family == services.IPv6 && h.MustNotRedirect() {
		// IPv6 has no sysctl for this.
		chains[chainGuardOutput] += lines("-p ipv6-icmp -m icmp6 --icmpv6-type 137 -j DROP")
	}
	chains[chainMatched] += h.exemptions() + lines("-g "+chainDeny)
	chains[chainDeny] = lines(
		"-m mark --mark "+h.bitSet()+" -j DROP",
		"-p tcp -j REJECT --reject-with tcp-reset",
		"-j REJECT --reject-with "+[...]string{"icmp", "icmp6"}[h.family]+"-port-unreachable")

	if len(h.SeparateLANs) == 0 {
		return
	}
	chains[chainGuardForward] += lines("-j " + chainLAN)
	chains[chainLAN] = lines(
		"-m conntrack --ctstate RELATED,DNAT -j RETURN",
		// The connection's first packet was let by.
		"-m conntrack --ctstatus CONFIRMED -j RETURN",
		// An endpoint whose address is the service's own is not translated, and STILL-SEP-* marks it.
		"-m mark --mark "+h.bitSet()+" -j RETURN",
	) + eachLink(h.GatewayLinks, "-i LINK -j RETURN") + eachLink(h.SeparateLANs, "-i LINK -g "+chainLANTo)
	chains[chainLANTo] = eachLink(h.SeparateLANs, "! -i LINK -o LINK -j DROP")
}
