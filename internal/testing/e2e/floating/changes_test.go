package floating

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestPeersAndThePortChangeWithoutAMove(t *testing.T) {
	t.Parallel()
	c := newCluster(t, lab.Native, 3)
	all := c.nodes
	set := func(announce string) {
		for _, h := range c.nodes {
			c.settings(h, ranges+announce)
			labtest.Check(t, daemon(h).Signal(syscall.SIGHUP))
		}
	}
	c.nodes = all[:1]
	c.settings(c.NodeA, ranges)
	c.startInTurn()
	tr := c.allTraffic()

	c.nodes = all
	c.settings(c.NodeA, ranges)
	c.start(all[1:]...)
	for _, announce := range []string{"\nport = 7000", "\npeers = ['fd00:62::223', 'fd00:62::224', 'fd00:62::254']"} {
		set(announce)
		tr.more(150) // longer than a fail-over
		c.awaitOK()
	}
	tr.end(0)
	for _, h := range c.nodes {
		if moves(h) != len(both) {
			t.Errorf("%s saw more than the first moves:\n%s", h.Name, daemon(h).Log())
		}
	}

	set("\npeers = ['fd00:62::254']")
	c.awaitHolder(c.Master, both...)
}

func TestALinkThatIsMadeAgainIsAnsweredOn(t *testing.T) {
	t.Parallel()
	for name, remake := range map[string]string{
		"down and up": "ip link set eth0 down",
		"another":     "ip link del eth0; ip link add eth0 type veth peer name veth-node-a netns OUTSIDE",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := newCluster(t, lab.Native, 1)
			c.startInTurn()
			outside, err := c.Outside.PID()
			labtest.Check(t, err)
			remake = strings.Replace(remake, "OUTSIDE", fmt.Sprint(outside), 1)
			// The daemon never sees the link missing.
			labtest.Check(t, daemon(c.NodeA).Signal(syscall.SIGSTOP))
			labtest.Shell(t, c.NodeA, remake+"; ip link set eth0 up; ip address replace 10.62.66.223/24 dev eth0; ip address replace fd00:62::223/64 dev eth0 nodad")
			c.port(c.NodeA, "up master "+lab.Uplink)
			labtest.Shell(t, c.web, "ip neighbour flush all")
			labtest.Await(t, c.NodeA, lab.TCP("10.62.66.50:8080"), "web")
			labtest.Check(t, daemon(c.NodeA).Signal(syscall.SIGCONT))
			c.awaitHolder(c.NodeA, both...)
			contains(t, labtest.Shell(t, c.NodeA, "ip maddress show dev eth0; echo redirects $(cat /proc/sys/net/ipv4/conf/eth0/send_redirects)"), "ff02::1:ff00:100", "redirects 0")
		})
	}
}

func TestAMissingKeyAndATypoInTheSettingsLeaveOneHolder(t *testing.T) {
	t.Parallel()
	c := newCluster(t, lab.Legacy, 2)
	labtest.Check(t, os.Remove(c.NodeA.Path("announce.key")))
	labtest.Start(t, c.NodeA)
	c.awaitHolder(c.NodeA, both...)
	c.awaitProblem(c.NodeA, "cannot use key_file")
	tr := c.allTraffic()
	c.key(c.NodeA, "\ufeff\r\nsecret\r\n\r")
	c.start(c.NodeB)

	c.settings(c.NodeA, ranges+"\npeers = ['10.62.66.223', '10.62.66.2244']")
	c.awaitProblem(c.NodeA, "10.62.66.2244")
	labtest.Check(t, daemon(c.NodeA).Stop())
	labtest.Start(t, c.NodeA)
	c.awaitHolder(c.NodeA, both...)
	tr.end(0)
}
