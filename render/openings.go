package render

import (
	"strings"

	"stillproxy/internal/plan"
)

// This file lets service traffic through the host's firewall, in both proxy modes.

const toMatched = "-g " + chainMatched + "\n"

// acceptChains returns the filter chains that accept, but for the trees of openings.
func (h *host) acceptChains() Chains {
	accepts := lines(
		// Connections that kube-proxy translated before we took over carry no mark of ours.
		"-m conntrack --ctstate RELATED,ESTABLISHED -m conntrack --ctstate DNAT -j ACCEPT",
		// Not every translated connection, which would open Docker's published ports too.
		translated+"-j "+chainMatch,
		// A connection that is never answered stays NEW, and may carry an earlier bit. Over
		// loopback a first packet is confirmed too.
		"! -i lo -p udp -m conntrack --ctstate DNAT --ctstatus CONFIRMED -j ACCEPT")
	return Chains{
		chainInput:   accepts + lines("-j "+chainOpenPorts, "-j "+chainOpenOwn),
		chainForward: accepts + eachLink(append([]string{h.OpenBridge}, h.FormerBridges...), "-i LINK -o LINK -j ACCEPT"),
		chainMatch:   h.matchChain(Filter),
		chainMatched: lines(translated + "-j ACCEPT"),
		// Up to release 27, Docker drops what passes between its bridges. Later ones
		// drop all that enters them. We accept ahead of Docker only what it would drop,
		// so a service connection skips no rule of others that it could have reached.
		chainDocker:   eachLink(h.DockerBridges, "-i LINK -g "+chainDockerTo),
		chainDockerTo: eachLink(h.DockerBridges, "! -i LINK -o LINK -g "+chainForward),
	}
}

// eachLink repeats a rule with each name in place of LINK.
func eachLink(links []string, rule string) (text string) {
	for _, link := range links {
		if link != "" {
			text += lines(strings.ReplaceAll(rule, "LINK", link))
		}
	}
	return text
}

// addOpenings adds a leaf for each opening of a service.
func (p *part) addOpenings(s *plan.Service) (added bool) {
	for _, o := range s.Openings() {
		rule := dialled(o.Socket) + toMatched
		if o.Kind >= plan.HealthPort {
			rule = destination(o.Socket) + comment(s.Name.String()) + "-j ACCEPT\n"
		}
		p.addLeaf(matchAddressTree+treeKind(o.Kind), o.Socket, rule)
		added = true
	}
	return added
}

// matchChain leads to STILL-MATCHED, which each table has its own of, if the
// client dialled a service.
func (h *host) matchChain(table Table) string {
	var r rules
	if table == NAT {
		r.add("-j ", chainSources)
	}
	for _, serviceRange := range h.ServiceRanges {
		r.WriteString(dialledRange(serviceRange) + toMatched)
	}
	for _, at := range h.DNSSockets() {
		r.WriteString(dialled(at) + toMatched)
	}
	r.add("-j ", chainMatchAddresses)
	if table == NAT {
		// Only now is it known that the client dialled no service's address.
		r.add("-j ", chainSourcePorts)
		r.add("-g ", chainMatchPorts)
		return r.text()
	}
	for _, addr := range h.Floating {
		r.WriteString(dialledRange(only(addr)) + toMatched)
	}
	// After translation a port's number is all that is known, so a mark must agree.
	r.add(translated, "-m connmark --mark ", h.bitSet(), " -j ", chainMatchPorts)
	r.add(translated, "-m mark --mark ", h.bitSet(), " -j ", chainMatchPorts)
	for _, match := range h.nodePortAddresses() {
		r.add(match, untranslated, "-g ", chainMatchPorts)
	}
	return r.text()
}
