package floating

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func (c *cluster) awaitWarning(h *lab.Host, text string) {
	c.t.Helper()
	c.awaitStatus(h, "warning of "+text, func(s status) bool { return strings.Contains(fmt.Sprint(s.Warnings), text) })
}

func TestANodeThatIsNoPeerIsOKOnlyWhileOneAnswers(t *testing.T) {
	t.Parallel()
	c := newCluster(t, lab.Native, 2)
	for _, h := range c.nodes {
		c.settings(h, ranges+"\npeers = ['10.62.66.23']")
		labtest.Start(t, h)
	}
	c.awaitProblem(c.NodeB, "no machine on the LAN answers for 10.62.66.100")

	for _, h := range c.nodes {
		c.settings(h, ranges+"\npeers = ['10.62.66.223']")
	}
	c.awaitHolder(c.NodeA, both...)
	c.awaitStatus(c.NodeB, "ok", func(s status) bool { return s.State == "ok" && len(s.Announced) == 0 })

	// As NetworkManager does when the link goes.
	labtest.Shell(t, c.NodeA, "ip address flush dev eth0")
	c.awaitProblem(c.NodeA, "has lost 10.62.66.223")
}

func TestAnAddressThatCannotWorkIsAProblemAndStopsNoOther(t *testing.T) {
	t.Parallel()
	c := newCluster(t, lab.Native, 1)
	broadcast, offLAN := netip.MustParseAddr("10.62.66.255"), netip.MustParseAddr("192.0.2.9")
	const addresses = `addresses = ["10.62.66.0/24", "fd00:62::/64", "192.0.2.9"]`
	c.settings(c.NodeA, addresses)
	c.write(service(1, onLAN, both[0], both[1], broadcast, offLAN))
	labtest.Start(t, c.NodeA)
	c.awaitProblem(c.NodeA, "10.62.66.255 is not announced, as it is the broadcast address")
	c.awaitAnnounced(c.NodeA, both...)

	c.settings(c.NodeA, addresses+"\ninterface = 'veth-a1'")
	c.awaitProblem(c.NodeA, "192.0.2.9 is not announced, as veth-a1 is a port of")

	c.settings(c.NodeA, addresses+"\ninterface = 'eth0'")
	c.awaitHolder(c.NodeA, both[0], both[1])
	c.awaitAnswers(offLAN, c.NodeA)
}
