package dataplane

import (
	"context"
	"maps"
	"net/netip"
	"slices"

	"stillproxy/internal/conditions"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

// Serving is what the kernel holds after a sync, for each family that has rules.
// It never changes, and any goroutine may use it.
type Serving []Rules

// Rules is the plan of one family, and the back end that wrote it.
type Rules struct {
	*plan.Plan
	backend.Reporter
	// Damaged means that another program has changed them since, and they cannot be written again.
	Damaged bool
}

// Serving returns what the syncs so far have written.
func (s *Syncer) Serving() (serving Serving) {
	for _, f := range s.families {
		if f.inKernel != nil && !f.fresh {
			serving = append(serving, Rules{f.inKernel, f.backend, f.damaged})
		}
	}
	return serving
}

// Plans returns the plan of each family, or nil.
func (s Serving) Plans() (plans [2]*plan.Plan) {
	for _, rules := range s {
		plans[rules.Family] = rules.Plan
	}
	return plans
}

// Counters returns the connections that were sent to the targets of the listed services.
func (s Serving) Counters(ctx context.Context, list []*services.Service) (backend.Counts, error) {
	total := backend.Counts{}
	for _, rules := range s {
		counts, err := rules.Counters(ctx, list)
		if err != nil {
			return nil, err
		}
		for name, targets := range counts {
			for target, n := range targets {
				total.Add(name, target, n)
			}
		}
	}
	return total, nil
}

// FullAffinity warns of each service that has more clients than the kernel remembers.
func (s Serving) FullAffinity() (problems []conditions.Condition) {
	for _, rules := range s {
		for _, p := range rules.FullAffinity(rules.Plan) {
			if !slices.Contains(problems, p) {
				problems = append(problems, p)
			}
		}
	}
	return problems
}

// Served returns wanted, but with the cluster IPs that the kernel has rules for
// where a write has failed.
func (s *Syncer) Served(wanted *services.Catalog) *services.Catalog {
	written := [2]*services.Catalog{wanted, wanted}
	for family, f := range s.families {
		if f.failed {
			written[family] = nil
		}
		if f.failed && f.inKernel != nil {
			written[family] = f.inKernel.Catalog
		}
	}
	if written[0] == wanted && written[1] == wanted {
		return wanted
	}
	byName := map[services.Name]*services.Service{}
	for _, service := range wanted.Services() {
		if !service.Proxied() {
			byName[service.Name] = service
		}
	}
	for _, family := range services.Families() {
		for _, service := range written[family].Services() {
			if ip, served := service.ClusterIP(family); served {
				if other := byName[service.Name]; other != nil && len(other.ClusterIPs) > 0 {
					other.ClusterIPs = append(other.ClusterIPs, ip)
				} else {
					only := *service
					only.ClusterIPs, byName[service.Name] = []netip.Addr{ip}, &only
				}
			} else if service.ProxiedIn(family) {
				byName[service.Name] = new(*service)
			}
		}
	}
	return services.NewCatalog(slices.Collect(maps.Values(byName)), wanted.Cluster())
}
