package plan

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"stillproxy/services"
)

func TestWhichEndpointsAreInUseOnThisNode(t *testing.T) {
	const (
		both     = "endpoints = ['172.20.1.2', '172.20.2.2'];"
		internal = "internal_traffic_policy = 'Local';"
		external = "external_ips = '192.0.2.1';external_traffic_policy = 'Local';"
	)
	for _, c := range []struct {
		name, keys, here, anywhere string
	}{
		{"all under the Cluster policy", both, "1.2 2.2", "1.2 2.2"},
		{"only local ones under an internal Local policy", both + internal, "1.2", "1.2 2.2"},
		{"the host reaches all at an external address", both + internal + external, "1.2 2.2", "1.2 2.2"},
		{
			"a local backup serves a Local policy", external + "endpoints = [{ address = '172.20.1.2', backup = true }, '172.20.2.2']",
			"1.2 2.2", "2.2",
		},
		{"the host reaches a remote one under an external Local policy", external + "endpoints = '172.20.2.2'", "2.2", "2.2"},
		{"no remote one under an internal Local policy", internal + "endpoints = '172.20.2.2'", "", "2.2"},
		{"none where no node has one", external, "", ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			p := planFrom(t, nodeA(), nil, "[services.web]\ncluster_ip = '172.21.0.2'\nports = 80\n"+strings.ReplaceAll(c.keys, ";", "\n"))
			s, here := p.Catalog.Find(web), &p.Host.Locality
			inUse := func(node *services.Locality) string {
				var addresses []netip.Addr
				for _, e := range InUse(s, nil, node) {
					addresses = append(addresses, e.Address)
				}
				slices.SortFunc(addresses, netip.Addr.Compare)
				return words(slices.Compact(addresses), netip.Addr.String)
			}
			if inUse(here) != c.here || inUse(nil) != c.anywhere {
				t.Errorf("here %q, anywhere %q", inUse(here), inUse(nil))
			}
		})
	}
}
