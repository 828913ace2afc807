package merge

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"stillproxy/internal/conditions"
	"stillproxy/internal/source/files"
	"stillproxy/services"
)

// Gateways returns the addresses that no new service range may cover, with words
// for each. It is asked only when there is a new range. With nil, any is taken.
type Gateways func() (map[netip.Addr]string, error)

// CutsOff says how the ranges would cut this host off, or returns "". Addresses
// within the served ranges do not count, so a range stays when a gateway moves into it.
func (g Gateways) CutsOff(ranges, served []netip.Prefix) string {
	if g == nil || !slices.ContainsFunc(ranges, func(r netip.Prefix) bool { return !slices.Contains(served, r) }) {
		return ""
	}
	// A host whose routes cannot be read is still served.
	gateways, _ := g()
	for _, address := range slices.SortedFunc(maps.Keys(gateways), netip.Addr.Compare) {
		for _, r := range ranges {
			if r.Contains(address) && !services.InRanges(served, address) {
				return fmt.Sprintf("%s covers %s, %s, and would cut this host off", r, address, gateways[address])
			}
		}
	}
	return ""
}

// refuse returns the problem of settings whose range cannot be used.
func (g Gateways) refuse(path string, c *files.Content, served []netip.Prefix) []conditions.Condition {
	if why := g.CutsOff(c.Settings.ServiceCIDRs, served); why != "" {
		return []conditions.Condition{services.Invalid.In(path, "service_cidr: %s: use a range that this host's network does not", why)}
	}
	return nil
}

// FirstSettings is for a start with none remembered: what can be read of an
// invalid file is closer to the operator's wish than the defaults.
func (o Options) FirstSettings(r *files.Reading, served []netip.Prefix) *files.Content {
	if r == nil || r.Content == nil {
		return o.Defaults
	} else if o.Gateways.refuse("", r.Content, served) == nil {
		return r.Content
	}
	safe := *r.Content
	safe.Settings = new(*safe.Settings)
	safe.Settings.ServiceCIDRs = nil
	return &safe
}

// chooseRanges leaves out a recorded range that would cut the host off, though not
// its services. A range that no file has any more stays with the services that wait in it.
func (d *Decision) chooseRanges() {
	for _, cidr := range d.rules.ranges {
		why := ""
		if !slices.Contains(d.Settings.ServiceCIDRs, cidr) {
			why = d.from.options.Gateways.CutsOff([]netip.Prefix{cidr}, d.from.ServiceCIDRs)
		}
		if why == "" {
			d.ServiceCIDRs = append(d.ServiceCIDRs, cidr)
			continue
		}
		path := ""
		for _, f := range slices.Backward(d.Files) {
			if f.document != nil && slices.Contains(slices.Concat(f.document.Cluster.ServiceCIDRs, f.document.Cluster.AddedCIDRs), cidr) {
				path = f.Path
			}
		}
		d.Conditions = append(d.Conditions, RangeNotRouted.In(path,
			"the recorded service range %s, so it is not routed: set service_cidr, or check that this is the right cluster's export", why))
	}
	for i := len(d.removals) - 1; i >= 0 && d.removals[i].state != removed; i-- {
		for _, ip := range d.removals[i].ClusterIPs {
			at := slices.IndexFunc(d.from.ServiceCIDRs, func(r netip.Prefix) bool { return r.Contains(ip) })
			if at >= 0 && !services.InRanges(d.ServiceCIDRs, ip) {
				d.ServiceCIDRs = append(d.ServiceCIDRs, d.from.ServiceCIDRs[at])
			}
		}
	}
}
