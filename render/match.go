package render

import "stillproxy/services"

const toMatched = "-g " + chainMatched + "\n"

// matchChain leads to STILL-MATCHED, which each table has its own of, if the
// client dialled a service.
func matchChain(h *Host, table Table) string {
	var r rules
	for _, serviceRange := range h.ServiceRanges {
		r.WriteString(dialledRange(serviceRange) + toMatched)
	}
	for _, at := range dnsSpots(h) {
		r.WriteString(at.dialled() + toMatched)
	}
	r.add("-j ", chainMatchAddresses)
	if table == NAT {
		r.add("-g ", chainMatchPorts)
		return r.text()
	}
	// After translation a port's number is all that is known, so a mark must agree.
	r.add(translated, "-m connmark --mark ", h.bitSet(), " -j ", chainMatchPorts)
	r.add(translated, "-m mark --mark ", h.bitSet(), " -j ", chainMatchPorts)
	for _, match := range nodePortAddresses(h) {
		r.add(match, untranslated, "-g ", chainMatchPorts)
	}
	return r.text()
}

// addMatchLeaves lists the part's frontends that no service range covers.
func (p *part) addMatchLeaves(h *Host) {
	for from, to := range map[treeKind]treeKind{addressTree: matchAddressTree, nodePortTree: matchPortTree} {
		for _, l := range p.leaves[from] {
			if !services.InRanges(h.ServiceRanges, l.address) {
				p.leaves[to] = append(p.leaves[to], leaf{l.spot, l.dialled() + toMatched})
			}
		}
	}
}
