package floating

import (
	"net/netip"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestDoctorReportsAnExternalIPThatNobodyAnswersFor(t *testing.T) {
	t.Parallel()
	c := newCluster(t, lab.NFT, 2)
	// A router brings the third here, so the LAN has no say in it.
	c.write(service(1, onLAN, both[0], both[1], netip.MustParseAddr("192.0.2.9")))
	labtest.Check(t, c.NodeB.WriteSettings(lab.Ranges))
	labtest.Start(t, c.NodeB)
	contains(t, c.NodeB.Stillproxy("doctor").Stdout, "answers for the external IP 10.62.66.100, fd00:62::100, so", "[announce]")

	labtest.Start(t, c.NodeA)
	c.awaitHolder(c.NodeA, both...)
	for _, h := range c.nodes {
		labtest.Eventually(t, func() error { return h.Stillproxy("doctor").Err })
	}
}
