package render

const toMatched = "-g " + chainMatched + "\n"

// matchChain leads to STILL-MATCHED, which each table has its own of, if the
// client dialled a service.
func matchChain(h *Host, table Table) string {
	var r rules
	for _, serviceRange := range h.ServiceRanges {
		r.WriteString(dialledRange(serviceRange) + toMatched)
	}
	for _, at := range h.dnsSockets() {
		r.WriteString(dialled(at) + toMatched)
	}
	r.add("-j ", chainMatchAddresses)
	if table == NAT {
		r.add("-g ", chainMatchPorts)
		return r.text()
	}
	for _, addr := range h.Floating {
		r.WriteString(dialledRange(only(addr)) + toMatched)
	}
	// After translation a port's number is all that is known, so a mark must agree.
	r.add(translated, "-m connmark --mark ", h.bitSet(), " -j ", chainMatchPorts)
	r.add(translated, "-m mark --mark ", h.bitSet(), " -j ", chainMatchPorts)
	for _, match := range nodePortAddresses(h) {
		r.add(match, untranslated, "-g ", chainMatchPorts)
	}
	return r.text()
}
