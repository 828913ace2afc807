package dns

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
)

// fault is what is wrong with an upstream server, in the words of its warning.
type fault string

const (
	noFault fault = ""
	silent  fault = "does not answer"
	erring  fault = "answers only with errors"
	looping fault = "hands queries back to this one"
)

// Warnings says what is wrong with the upstream servers. A text stays the same
// for as long as its cause lasts. s may be nil.
func (s *Server) Warnings() []string {
	if s == nil || !s.upstreams.needed.Load() {
		return nil
	}
	faults := s.upstreams.faults(s.zone.Load())
	if len(faults) == 0 {
		return []string{"names outside the cluster do not resolve, as there is no DNS server to ask but this one: set upstream in [dns]"}
	}
	effect := "names outside the cluster do not resolve"
	if slices.Contains(slices.Collect(maps.Values(faults)), noFault) {
		effect = "the others are used instead"
	}
	var warnings []string
	for _, server := range slices.SortedFunc(maps.Keys(faults), netip.AddrPort.Compare) {
		if fault := faults[server]; fault != noFault {
			warnings = append(warnings, fmt.Sprintf("an upstream DNS server, %s, %s; %s: fix it, or set upstream in [dns] to another", server, fault, effect))
		}
	}
	return warnings
}
