package packets

import (
	"strings"
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

func TestNodePortAddressesInKubeProxysWords(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.serve(c.NodeA, "[services.web]\ncluster_ip = [$1]\nports = [{ port = 8080, node_port = 30080 }]\nendpoints = [$b1]")
		for _, row := range []struct{ value, uplink, bridge, bridge6 string }{
			{"primary,localhost", "b1", "refused", "refused"},
			{"primary,172.20.10.64/26", "b1", "b1", "refused"},
			{"localhost", "refused", "refused", "refused"},
			{"all,10.62.66.0/24", "b1", "b1", "b1"},
		} {
			c.set(c.NodeA, "nodeport_addresses = '"+row.value+"'")
			labtest.Stillproxy(t, c.NodeA, "reload")
			c.expect(
				path{c.Outside, "$node-a:30080", row.uplink},
				path{c.A1, "172.20.10.65:30080", row.bridge},
				path{c.A1, "[fd00:20:64::65]:30080", row.bridge6},
				path{c.NodeA, "127.0.0.1:30080", "refused"},
			)
			labtest.Stillproxy(t, c.NodeA, "diff")
			status := labtest.Stillproxy(t, c.NodeA, "status")
			if strings.Contains(status, "localhost is not served") != strings.Contains(row.value, "localhost") {
				t.Errorf("with %q, status says:\n%s", row.value, status)
			}
		}
	})
}
