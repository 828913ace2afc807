package packets

import (
	"net/netip"
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

func TestBridgeThatIsGivenUpKeepsItsDirectTraffic(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.iptables(c.NodeA, "-A FORWARD -j REJECT")
		c.serve(c.NodeA, web("$a2"))
		// A network plug-in makes its bridge with the first pod, long after Docker made its own.
		labtest.Check(t, c.NodeA.AddBridge("cni0", netip.MustParsePrefix("172.20.11.1/24")))
		labtest.Stillproxy(t, c.NodeA, "reload")
		c.awaitRoute(c.NodeA, "cni0")
		c.expect(path{c.A1, "$a2:8080", "a2:8080/kept"}, path{c.A1, "$1:80", "a2:8080/kept"})
		labtest.Stillproxy(t, c.NodeA, "diff")
	})
}
