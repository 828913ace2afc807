package packets

import (
	"debug/elf"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/fixtures"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

const ncService = "172.21.145.28:5000"

func (c cluster) expectNCService() {
	c.t.Helper()
	c.expect(
		path{c.NodeA, ncService, "b1"},
		path{c.NodeB, ncService, "b1"},
		path{c.Master, ncService, "b1"},
		path{c.A1, ncService, "b1:9000/kept"},
		path{c.B2, ncService, "b1:9000/kept"},
		path{c.B1, ncService, "b1:9000/rewritten"},
	)
}

func (c cluster) useFlannelExample(node *lab.Host) {
	c.t.Helper()
	labtest.Check(c.t, node.CopyConfig(labtest.Root("examples", "flannel")), c.WriteFlannelEnv(node))
}

func TestAddressThatTimesOutUnderPlainDNATWorks(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		const rule = " OUTPUT -d 172.21.145.28 -p tcp --dport 5000 -j DNAT --to 172.20.10.130:9000"
		for _, node := range c.Nodes() {
			c.shell(node, "iptables -t nat -A"+rule)
		}
		c.expect(
			path{c.NodeB, ncService, "b1"},
			path{c.NodeA, "172.20.10.130:9000", "b1"},
			path{c.NodeA, ncService, "timeout"},
			path{c.Master, ncService, "timeout"},
		)
		// This client comes back from the same port, and so meets its handshake of before.
		again := lab.TCP(ncService).FromPort(871)
		if got := c.Master.Ask(again.Within(300 * time.Millisecond)); got.Outcome != lab.Timeout {
			t.Errorf("under plain DNAT: got %s", got)
		}
		for _, node := range c.Nodes() {
			c.shell(node, "iptables -t nat -D"+rule)
			c.useFlannelExample(node)
			labtest.Start(t, node)
		}
		c.expectNCService()
		if got := c.Master.Ask(again); got.Backend != "b1" {
			t.Errorf("from the same port: got %s", got)
		}
	})
}

func TestKubernetes11ExportIsServed(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		for _, node := range c.Nodes() {
			// With no settings, the service range comes from the export and the pod range from flannel.
			labtest.Check(t, node.WriteSettings(""), c.WriteFlannelEnv(node))
			labtest.Stillproxy(t, node, "apply", fixtures.Path("etcd2/kubernetes-1.1.json"))
		}
		c.expectNCService()
		c.expectText("the route", c.shell(c.NodeA, "ip route show 172.21.0.0/16"), "dev docker0")
		for _, client := range []*lab.Host{c.NodeA, c.Master, c.B1} {
			c.expect(path{client, "172.21.0.1:443", "master"}, path{client, "172.21.7.7:80", "refused"})
		}
	})
}

func TestStaticBinaryServesTheExampleFromAnywhere(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		content, err := os.ReadFile(labtest.StaticBinary(t))
		labtest.Check(t, err)
		copied := filepath.Join(t.TempDir(), "stillproxy")
		labtest.Check(t, lab.WriteProgram(copied, content))
		program, err := elf.Open(copied)
		labtest.Check(t, err)
		defer program.Close()
		if libraries, err := program.ImportedLibraries(); err != nil || len(libraries) > 0 {
			t.Errorf("the binary needs %v (%v)", libraries, err)
		}
		for _, node := range c.Nodes() {
			c.useFlannelExample(node)
			node.UseBinary(copied)
			node.Setenv("PATH", node.Path("bin")) // Nothing but iptables.
			labtest.Start(t, node)
		}
		c.expectNCService()
	})
}

func TestEditMovesTrafficAndTypoDoesNot(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		daemon := c.serve(c.NodeA, web("$b1"))
		var streams []*lab.Traffic
		for _, f := range c.to("$1:80") {
			streams = append(streams, c.A1.StartTraffic(f, 5*time.Millisecond), c.NodeA.StartTraffic(f, 5*time.Millisecond))
		}
		c.expect(path{c.A1, "$1:80", "b1"})

		c.write(c.NodeA, web("$a2, $b2"))
		c.await(path{c.A1, "$1:80", "a2 b2"})

		c.write(c.NodeA, strings.Replace(web("$b1"), "endpoints", "endponts", 1))
		_, err := daemon.WaitState("degraded")
		labtest.Check(t, err)
		c.expect(path{c.A1, "$1:80", "a2 b2"})

		labtest.Check(t, daemon.Stop())
		c.expect(path{c.A1, "$1:80", "a2 b2"})
		for _, stream := range streams {
			labtest.Check(t, stream.Stop().Err())
		}
	})
}
