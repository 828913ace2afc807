package history

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"stillproxy/internal/config"
	"stillproxy/services"
)

// settingKeys holds the settings whose key is not their field's name in snake case.
var settingKeys = map[string]string{
	"Origin":            "",
	"Overrides":         "", // they show in the services that they change
	"DefaultSources":    "",
	"ServiceCIDRs":      "service_cidr",
	"ClusterCIDRs":      "cluster_cidr",
	"NodePortAddresses": "nodeport_addresses",
	"NodePortPrimary":   `nodeport_addresses is "primary"`,
	"Upstreams":         "upstream",
}

// CompareSettings gives the old and new value of each setting that differs.
func CompareSettings(before, after *config.Settings) []services.Difference {
	if before == nil || before == after {
		return nil
	}
	found := services.Compare("", before, after, settingKeys)
	for i, d := range found {
		found[i].Key = strings.Replace(d.Key, "dns.addresses", "dns.address", 1)
	}
	return found
}

// CompareAnswers tells of the host names that had addresses, and now have others.
func CompareAnswers(before, after map[string][]netip.Addr) (found []services.Difference) {
	for _, name := range slices.Sorted(maps.Keys(after)) {
		if was := before[name]; len(was) > 0 && !slices.Equal(was, after[name]) {
			found = append(found, services.Compare(name, was, after[name], nil)...)
		}
	}
	return found
}
