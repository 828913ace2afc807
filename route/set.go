package route

import (
	"slices"

	"stillproxy/internal/conditions"
	"stillproxy/services"
)

// The conditions of the host's network. Most are named after doctor's checks.
var (
	// RangeOverlap is a subnet of the host in a service range.
	RangeOverlap = conditions.Define("range-overlap", conditions.Stale)
	// ServiceRoute is a service range that has no route of ours.
	ServiceRoute = conditions.Define("service-route", conditions.Note)

	routeOverlap    = conditions.Define("route-overlap", conditions.Note)
	bridgeNetfilter = conditions.Define("bridge-netfilter", conditions.Note)
	hairpin         = conditions.Define("hairpin", conditions.Note)
	forwarding      = conditions.Define("forwarding", conditions.Note)
	sysctlFailed    = conditions.Define("sysctl", conditions.Note)
)

// Outcome says what Set did.
type Outcome struct {
	Routes         []Route // all that are wanted
	Added, Removed []Route
	// Switched lists the sysctls and bridge options that were changed.
	Switched []string
	// Conditions are about what could not be done, and leaves most traffic working.
	Conditions []conditions.Condition
}

// Set routes the families' service ranges, prepares the host to forward them,
// and removes routes of ours that are not wanted. On a host inspected again, a
// second call does nothing. The families' rules must be in first: they keep the
// route and the bridge options from breaking any traffic.
func (h *Host) Set(families []services.Family) (Outcome, error) {
	var out Outcome
	out.Routes, out.Conditions = h.Routes()
	for _, family := range families {
		h.forward(family, &out)
	}
	if len(families) > 0 {
		for _, bridge := range h.PodBridges() {
			h.prepareBridge(bridge, families, &out)
		}
		tuneConntrack(&out)
		if h.wanted.PickUp {
			preparePickUp(&out)
		}
	}
	for _, r := range out.Routes {
		if r.Range.Addr().Is4() && slices.Contains(families, services.IPv4) {
			// Redirects would use up the rate limit that refusals need. They are
			// sent while either of the two is on.
			out.sysctl("net/ipv4/conf/all/send_redirects", 0)
			out.sysctl("net/ipv4/conf/"+r.Device+"/send_redirects", 0)
		}
	}
	err := h.setRoutes(out.Routes, families, &out)
	return out, err
}

func (o *Outcome) warn(code conditions.Code, format string, args ...any) {
	o.Conditions = append(o.Conditions, code.New(format, args...))
}
