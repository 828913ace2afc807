package source

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"stillproxy/services"
)

// This file keeps out a service range that would cut the host off. Only a
// newcomer is judged: a range that is served stays when a gateway moves into it.

const serviceCIDRKey = "service_cidr"

// CutsOff says how the ranges would cut this host off, or returns "". Addresses
// within the served ranges do not count.
func (o *Options) CutsOff(ranges, served []netip.Prefix) string {
	if o.Gateways == nil || !slices.ContainsFunc(ranges, func(r netip.Prefix) bool { return !slices.Contains(served, r) }) {
		return ""
	}
	// A host whose routes cannot be read is still served.
	gateways, _ := o.Gateways()
	for _, address := range slices.SortedFunc(maps.Keys(gateways), netip.Addr.Compare) {
		for _, r := range ranges {
			if r.Contains(address) && !slices.ContainsFunc(served, func(s netip.Prefix) bool { return s.Contains(address) }) {
				return fmt.Sprintf("%s covers %s, %s, and would cut this host off", r, address, gateways[address])
			}
		}
	}
	return ""
}

// unsafeSettings returns the problem of settings whose range cannot be used.
func (l *ledger) unsafeSettings(c *content) []services.Problem {
	if why := l.options.CutsOff(c.settings.ServiceCIDRs, l.served); why != "" {
		return []services.Problem{{File: l.options.ConfigPath, Message: "service_cidr: " + why + ": use a range that this host's network does not"}}
	}
	return nil
}

// withoutUnsafeRanges is for a start that has no other settings to fall back on.
func (l *ledger) withoutUnsafeRanges(c *content) *content {
	if l.unsafeSettings(c) == nil {
		return c
	}
	safe := *c
	safe.settings = new(*c.settings)
	safe.settings.ServiceCIDRs = nil
	return &safe
}

// replaceUnsafeFlag puts the served ranges in the place of a flag that cannot
// be used. Unlike a file, it cannot be corrected while we run, so it must not
// block the other settings. It reports whether the flags have changed.
func (l *ledger) replaceUnsafeFlag() bool {
	why := l.options.CutsOff(l.defaults.settings.ServiceCIDRs, l.served)
	if why == "" {
		return false
	}
	l.flagProblems = []services.Problem{{File: "command line", Message: "--service-cluster-ip-range (service_cidr): " + why + ": correct the flag, and restart"}}
	flags := maps.Clone(l.options.Flags)
	if delete(flags, serviceCIDRKey); len(l.served) > 0 {
		flags[serviceCIDRKey] = strings.ReplaceAll(strings.Trim(fmt.Sprint(l.served), "[]"), " ", ",")
	}
	l.options.Flags, l.defaults = flags, parseSettings(l.options.ConfigPath, nil, "", flags)
	return true
}

// dropUnsafeRanges takes a recorded range out of the result, and leaves its services in.
func (p *plan) dropUnsafeRanges(r *Result) {
	l := p.ledger
	r.ServiceCIDRs = slices.DeleteFunc(slices.Clone(r.ServiceCIDRs), func(cidr netip.Prefix) bool {
		if slices.Contains(r.Settings.ServiceCIDRs, cidr) {
			return false
		}
		why := l.options.CutsOff([]netip.Prefix{cidr}, l.served)
		if why == "" {
			return false
		}
		problem := services.Problem{Message: "the recorded service range " + why + ", so it is not routed: set service_cidr, or check that this is the right cluster's export"}
		for _, s := range slices.Backward(p.slots) {
			if s.document != nil && slices.Contains(s.document.Cluster.ServiceCIDRs, cidr) {
				problem.File = s.path
			}
		}
		r.dropped = append(r.dropped, problem)
		return true
	})
	r.Problems, l.served = slices.Concat(l.flagProblems, r.Problems, r.dropped), r.ServiceCIDRs
}
