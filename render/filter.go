package render

import "stillproxy/services"

// filterFrame returns the filter chains, but for the trees of open ports.
func filterFrame(family services.Family, h *Host, used protocolSet) Chains {
	ours := "-m connmark --mark " + h.bitSet() + " "
	// Only a connection's very first packet: later ones belong to a connection that was let by.
	guard := ours + "-m conntrack --ctstate NEW -m conntrack ! --ctstate DNAT ! --ctstatus CONFIRMED -j " + chainMatch
	// Not every translated connection, which would open Docker's published ports too.
	accept := translated + "-j " + chainMatch
	// Flows that kube-proxy translated before we took over carry no mark of ours.
	inherited := "-m conntrack --ctstate RELATED,ESTABLISHED -m conntrack --ctstate DNAT -j ACCEPT"
	// A connection that is never answered stays NEW, and may carry an earlier bit. Over
	// loopback a first packet is confirmed too.
	oneWay := "! -i lo -p udp -m conntrack --ctstate DNAT --ctstatus CONFIRMED -j ACCEPT"

	var guardForward, guardOutput, forward rules
	guardForward.add(guard)
	for _, pods := range h.PodRanges {
		// Such a packet would leave untranslated, and its answer reset the connection.
		guardForward.add(from(pods), "-p tcp -m conntrack --ctstate INVALID -j DROP")
	}

	guardOutput.add(guard)
	unreachable := "icmp-port-unreachable"
	if family == services.IPv6 {
		unreachable = "icmp6-port-unreachable"
		if len(h.ServiceRanges)+len(h.Floating) > 0 {
			// IPv6 has no sysctl for this, and a redirected pod loses the service.
			guardOutput.add("-p ipv6-icmp -m icmp6 --icmpv6-type 137 -j DROP")
		}
	}

	forward.add(inherited)
	forward.add(accept)
	forward.add(oneWay)
	for _, bridge := range append([]string{h.OpenBridge}, h.FormerBridges...) {
		if bridge != "" {
			forward.add("-i ", bridge, " -o ", bridge, " -j ACCEPT")
		}
	}

	chains := Chains{
		chainGuardInput:   lines(guard),
		chainGuardForward: guardForward.text(),
		chainGuardOutput:  guardOutput.text(),
		chainMatch:        matchChain(h, Filter),
		chainMatched:      lines(translated+"-j ACCEPT") + exemptions(family, h, used) + lines("-g "+chainDeny),
		chainDeny: lines(
			"-m mark --mark "+h.bitSet()+" -j DROP",
			"-p tcp -j REJECT --reject-with tcp-reset",
			"-j REJECT --reject-with "+unreachable),
		chainInput:   lines(inherited, accept, oneWay, "-j "+chainOpenPorts, "-j "+chainOpenOwn),
		chainForward: forward.text(),
	}
	addBetween(chains, h)
	return chains
}
