package dataplane

import (
	"context"
	"maps"
	"slices"

	"stillproxy/internal/dataplane/iptables"
	"stillproxy/internal/dataplane/nftables"
	"stillproxy/internal/plan"
	"stillproxy/render"
	"stillproxy/services"
)

// InKernel names the services that have rules, in either proxy mode. Rules that
// cannot be read may be any service's, so they count as one that no file defines.
func InKernel(ctx context.Context) []services.Name {
	owners := map[services.Name]bool{}
	for _, family := range services.Families() {
		dump, err := iptables.Look(ctx, family, false)
		have, _ := dump.Listings(render.RuleSet{{}, {}})
		if nftables.Exists(family, nftables.TableName) {
			empty := plan.New(family, services.NewCatalog(nil, services.Cluster{}), nil, plan.Host{})
			have, _, err = nftables.Listings(empty)
		}
		if err != nil {
			return []services.Name{{Name: "unknown"}}
		}
		for _, listing := range have {
			for _, line := range listing.Lines {
				owners[line.Owner] = true
			}
		}
	}
	delete(owners, services.Name{})
	return slices.Collect(maps.Keys(owners))
}
