package merge

import (
	"net/netip"
	"reflect"
	"slices"

	"stillproxy/internal/conditions"
	"stillproxy/services"
)

// rules is the part of the settings that changes a service or decides whether
// it is valid. A pointer stands for it.
type rules struct {
	ranges    []netip.Prefix
	protected []uint16
	overrides []services.Override
	index     services.Overrides // of those
}

// rulesFor returns the earlier rules if the settings and the cluster come to the
// same. Ranges that the cluster has added count even beside service_cidr.
func (d *Decision) rulesFor(cluster services.Cluster, earlier *rules) *rules {
	r := &rules{ranges: d.Settings.ServiceCIDRs, protected: d.Settings.ProtectedPorts}
	if len(r.ranges) == 0 {
		r.ranges = cluster.ServiceCIDRs
	}
	for _, cidr := range cluster.AddedCIDRs {
		if !slices.ContainsFunc(r.ranges, func(p netip.Prefix) bool { return p.Bits() <= cidr.Bits() && p.Contains(cidr.Addr()) }) {
			r.ranges = append(slices.Clip(r.ranges), cidr)
		}
	}
	if !d.from.options.NoOverrides {
		r.overrides = d.Settings.Overrides
	}
	if earlier != nil && slices.Equal(r.ranges, earlier.ranges) && slices.Equal(r.protected, earlier.protected) &&
		reflect.DeepEqual(r.overrides, earlier.overrides) {
		return earlier
	}
	r.index = services.IndexOverrides(r.overrides)
	return r
}

// trim takes from an exported service the node ports and the one cluster IP of
// two that this host cannot serve, so that they cost only themselves.
func (r *rules) trim(s *services.Service) (*services.Service, []conditions.Condition) {
	warnings, _ := s.ValidateIn(r.ranges, r.protected)
	if len(warnings) == 0 {
		return s, nil
	}
	rest := *s
	rest.ClusterIPs = slices.DeleteFunc(slices.Clone(s.ClusterIPs), func(ip netip.Addr) bool {
		return len(services.FamilyOf(ip).Ranges(r.ranges)) > 0 && !services.InRanges(r.ranges, ip)
	})
	if len(rest.ClusterIPs) == 0 {
		return s, nil
	}
	rest.Ports = slices.Clone(s.Ports)
	for i, p := range rest.Ports {
		if slices.Contains(r.protected, p.NodePort) {
			rest.Ports[i].NodePort = 0
		}
	}
	if slices.Contains(r.protected, s.HealthCheckNodePort) {
		rest.HealthCheckNodePort = 0
	}
	for i := range warnings {
		warnings[i].Message += "; until then only that is skipped"
	}
	return &rest, warnings
}

// apply lays the overrides over a service that is valid by itself, and checks the outcome.
func (r *rules) apply(base *services.Service) (s *services.Service, problems, warnings []conditions.Condition) {
	s = base.WithOverrides(r.index)
	if s != base {
		problems, warnings = s.Validate()
		if len(warnings) > 0 {
			_, known := base.Validate()
			warnings = slices.DeleteFunc(warnings, func(w conditions.Condition) bool { return slices.Contains(known, w) })
		}
	}
	moreProblems, moreWarnings := s.ValidateIn(r.ranges, r.protected)
	return s, append(problems, moreProblems...), append(warnings, moreWarnings...)
}

// misfit makes a problem of an export that is mostly invalid. A warning for each
// service would let a mistyped service_cidr, or a newer publisher, pass every check.
func (r *rules) misfit(path string, o *offer) []conditions.Condition {
	proxied, outside := 0, 0
	for _, s := range o.document.Services {
		if len(s.ClusterIPs) > 0 {
			proxied++
		}
		if problems, _ := s.ValidateIn(r.ranges, nil); len(problems) > 0 {
			outside++
		}
	}
	if valid, invalid := len(o.definitions), len(o.invalid); outside < 2 || 2*outside <= proxied {
		if invalid < fewestEmptied || valid > 0 && invalid <= max(valid, freeLosses) {
			return nil
		}
		return []conditions.Condition{services.Invalid.In(path,
			"%d of its %d services are invalid: see the warnings, and check that no newer stillproxy wrote it", invalid, valid+invalid)}
	}
	return []conditions.Condition{services.Invalid.In(path,
		"%d of its %d services lie outside the service range %v: correct service_cidr, or check that this is the right cluster's export",
		outside, proxied, r.ranges)}
}
