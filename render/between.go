package render

import "strings"

// addBetween adds the chains for what passes from one link to another.
func addBetween(chains Chains, h *Host) {
	// Up to release 27, Docker drops what passes between its bridges. Later ones
	// drop all that enters them. We accept ahead of Docker only what it would drop,
	// so a service connection skips no rule of others that it could have reached.
	chains[chainDocker] = eachLink(h.DockerBridges, "-i LINK -g "+chainDockerTo)
	chains[chainDockerTo] = eachLink(h.DockerBridges, "! -i LINK -o LINK -g "+chainForward)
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
	) + eachLink(h.SeparateLANs, "-i LINK -g "+chainLANTo)
	chains[chainLANTo] = eachLink(h.SeparateLANs, "! -i LINK -o LINK -j DROP")
}

// eachLink repeats a rule with each name in place of LINK.
func eachLink(links []string, rule string) string {
	var r rules
	for _, link := range links {
		r.add(strings.ReplaceAll(rule, "LINK", link))
	}
	return r.text()
}
