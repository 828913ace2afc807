package history

import (
	"strings"

	"stillproxy/internal/config"
	"stillproxy/internal/source"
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

// Compare gives a line for each value that differs between two results.
func Compare(before, after *source.Result) (lines []string) {
	found := CompareSettings(before.Settings, after.Settings)
	for _, c := range after.Catalog.ChangesSince(before.Catalog) {
		found = append(found, c.Differences()...)
	}
	for _, d := range found {
		lines = append(lines, d.Line())
	}
	return lines
}
