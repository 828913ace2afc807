package tomlfile

import "testing"

func TestZonesAndAddedRangesReadBack(t *testing.T) {
	document := mustParse(t, `[cluster]
service_cidr = ["10.0.0.0/24", "10.0.1.0/24"]
added_service_cidr = "10.0.1.0/24"
nodes = [{ name = "a", address = ["10.2.0.1", "fd00::1"], zone = "east" }, { name = "b", zone = "west" }]
[services.web]
cluster_ip = "10.0.0.1"
ports = [{ port = 80, not_at = "192.0.2.1" }]
endpoints = [{ address = "10.1.0.1", for_zones = "east" }, { address = "10.1.0.2", for_zones = "west" }]`)
	checkRoundTrip(t, document)
}
