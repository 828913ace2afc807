package render

import (
	"testing"

	"stillproxy/services"
)

// Listing a chain that is not there fails, and with it the whole count.
func TestPicksExistInAFamilyWithNoExternalAddress(t *testing.T) {
	catalog := catalogOf(t, `
		[services.edge]
		cluster_ip = ["172.21.1.1", "fd00:21::1"]
		load_balancer_ips = "192.0.2.1"
		external_traffic_policy = "Local"
		ports = 80`)
	for _, family := range services.Families() {
		rules := Render(family, catalog, nil, nodeA(), nil).Rules
		for _, pick := range Picks(catalog.Services()[0]) {
			if rules[NAT][pick.Chain] == "" {
				t.Errorf("%s has no %s", family, pick.Chain)
			}
		}
	}
}
