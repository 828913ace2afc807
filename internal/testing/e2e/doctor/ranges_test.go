package doctor

import (
	"net/netip"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestNodeLocalCacheIsNoFinding(t *testing.T) {
	withLab(t, func(t *testing.T, l *lab.Lab, h *lab.Host) {
		labtest.Check(t, h.AddBridge("nodelocaldns", netip.MustParsePrefix("172.21.1.1/32")))
		labtest.Shell(t, h, `for chain in PREROUTING OUTPUT; do
			iptables -t raw -A $chain -d 172.21.1.1 -p tcp --dport 80 -j NOTRACK; done`)
		labtest.Stillproxy(t, h, "apply")
		// With nothing to answer, the rules are an outage.
		expectFinding(t, h, "firewall", "raw ")

		labtest.Check(t, h.Echo.Serve(80))
		expectAnswer(t, l.A1, web)
		expectSound(t, h)

		labtest.Shell(t, h, "iptables -t raw -F")
		expectFinding(t, h, "shadowed-port", "172.21.1.1:80")
	})
}

func TestSubnetInTheServiceRangeIsOneFinding(t *testing.T) {
	withLab(t, func(t *testing.T, l *lab.Lab, h *lab.Host) {
		for _, subnet := range []string{"172.21.1.200/24", "172.21.0.1/16"} {
			labtest.Check(t, h.AddBridge("br-docker", netip.MustParsePrefix(subnet)))
			h.Stillproxy("apply") // the overlap makes it exit 1
			expectAnswer(t, l.A1, web)
			expectFinding(t, h, "range-overlap", "on br-docker")
			labtest.Shell(t, h, "ip link del br-docker")
		}
	})
}
