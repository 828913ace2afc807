package standalone

import (
	"fmt"
	"net/http"
	"os"
	"slices"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

const (
	withDNS  = "\n[dns]\naddress = '172.21.0.10'\nupstream = '10.62.66.1'\n"
	twoNodes = "endpoints = [{ address = '172.20.10.66', node = 'node-a' }, { address = '172.20.10.130', node = 'node-b' }]\n"
	shop     = `
[services.web]
cluster_ip = "172.21.1.1"
ports = [{ port = 80, target_port = 8080, node_port = 30080 }, { port = "53/udp", target_port = 8053 }]
external_traffic_policy = "Local"
health_check_node_port = 30081
health_check = { type = "tcp", interval = "100ms" }
` + twoNodes + `
[services.members]
cluster_ip = "None"
` + twoNodes
)

var web = lab.TCP("172.21.1.1:80")

func maintenance(list string) string { return lab.Ranges + "maintenance = [" + list + "]" + withDNS }

func holdAt(t *testing.T, h *lab.Host, f lab.Flow, backend string) *lab.Conn {
	t.Helper()
	for range 100 {
		conn := labtest.Hold(t, h, f)
		if conn.Ask().Backend == backend {
			return conn
		}
		conn.Close()
	}
	t.Fatalf("%s never reached %s", f, backend)
	return nil
}

func TestMaintenanceStopsNewConnectionsAndKeepsOpenOnes(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		node, query := l.NodeA, lab.UDP("172.21.1.1:53")
		labtest.Check(t, node.WriteSource("shop.toml", shop), node.WriteSettings(maintenance("")))
		daemon := labtest.Start(t, node)
		before, open := revision(t, node), []*lab.Conn{holdAt(t, l.A2, web, "b1"), holdAt(t, l.A2, query, "b1")}
		expect(t, node, "drained node-b", 1, "not in maintenance", "new connections from default/members", "2 open connections")

		for _, entry := range []string{"172.20.10.130", "172.20.10.128/26", "Node-B"} {
			reload(t, node, maintenance("'"+entry+"'"))
			labtest.Expect(t, l.A2, web, "a1")
			expect(t, node, "drained "+entry, 1, "2 open connections", "!maintenance", "!new connections")
		}
		expect(t, node, "status", 0, "!warning")
		expect(t, node, "status web", 0, "maintenance", "1 of 2 in use")
		expect(t, node, "explain 172.21.1.1:80", 0, "in maintenance", "!differ")
		expect(t, node, "diff", 0)
		await(t, node, "history", 0, "maintenance", "172.20.10.128/26")
		expect(t, node, "render", 0, before, "172.20.10.66", "!172.20.10.130")
		if got := lookUp(t, l.A2, "members"); got != "172.20.10.66" || revision(t, node) != before {
			t.Errorf("DNS gives %q, and the revision went from %s to %s", got, before, revision(t, node))
		}

		labtest.Check(t, daemon.Stop())
		expect(t, node, "apply", 0, before)
		labtest.Expect(t, l.A2, query, "a1")
		expect(t, node, "drained node-b", 1)
		labtest.Start(t, node)
		labtest.Stillproxy(t, node, "reload")
		// The last request sets how long conntrack keeps the UDP connection.
		labtest.Check(t, node.SetSysctls("net.netfilter.nf_conntrack_udp_timeout=1", "net.netfilter.nf_conntrack_udp_timeout_stream=1"))
		for _, conn := range open {
			if got := conn.Ask(); got.Backend != "b1" {
				t.Errorf("an open connection met %s", got)
			}
		}
		expect(t, node, "drained 172.20.10.130 --wait 100ms", 1, "open connection")
		open[0].Close()
		expect(t, node, "drained 172.20.10.130 --wait 1m", 0, "is drained on node-a")
		expect(t, node, "drained 172.20.10.300", 2, "not an address")

		// The last healthy endpoint is kept.
		l.A1.Echo.Stop()
		labtest.Await(t, l.A2, web, "b1")
		await(t, node, "status", 0, "default/web: its endpoints in maintenance still get traffic")
		expect(t, node, "drained node-b", 1, "new connections from default/web")
		labtest.Check(t, l.A1.Echo.Start())

		reload(t, node, maintenance("'node-x', '10.9.9.9'"))
		labtest.Await(t, l.A2, web, "a1 b1")
		expect(t, node, "status", 0, "node-x matches no endpoint", "10.9.9.9 matches no endpoint")
	})
}

func TestDrainedCountsConnectionsToAnEndpointThatHasLeftTheFiles(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		node := l.NodeA
		labtest.Check(t, node.WriteSource("shop.toml", shop))
		labtest.Start(t, node)
		open := holdAt(t, l.A2, web, "b1")
		reload(t, node, maintenance("'node-b'"))
		labtest.Check(t, node.WriteSource("shop.toml", webAt("'172.20.10.66'")))
		labtest.Stillproxy(t, node, "reload")
		expect(t, node, "drained node-b", 1, "1 open connection")
		open.Close()
		expect(t, node, "drained node-b --wait 1m", 0)
	})
}

func TestANodeInMaintenanceFailsItsHealthCheckNodePort(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		node, nodePort := l.NodeA, lab.TCP("10.62.66.223:30080")
		client := http.Client{Transport: &http.Transport{DialContext: l.Outside.DialContext, DisableKeepAlives: true}}
		answers := func(want int) {
			t.Helper()
			response, err := client.Get("http://10.62.66.223:30081/")
			labtest.Check(t, err)
			if response.Body.Close(); response.StatusCode != want {
				t.Errorf("the health check node port gives %d, want %d", response.StatusCode, want)
			}
		}
		labtest.Check(t, node.WriteSource("shop.toml", shop), node.WriteSettings(maintenance("'node-a'")))
		labtest.Start(t, node)
		answers(http.StatusServiceUnavailable)
		if got := l.Outside.Ask(nodePort.Within(200 * time.Millisecond)); got.Outcome != lab.Timeout {
			t.Errorf("the node port gives %s", got)
		}
		expect(t, node, "drained node-a", 0)

		reload(t, node, maintenance("'node-a', 'node-b'"))
		answers(http.StatusOK)
		labtest.Expect(t, l.Outside, nodePort, "a1")
		expect(t, node, "drained node-a", 1, "new connections from")
	})
}

func TestANodeInMaintenanceHandsItsFloatingAddressOver(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		settings := func(list string) string {
			return "maintenance = [" + list + `]
[announce]
addresses = ["10.62.66.100"]
peers = ["10.62.66.223", "10.62.66.224"]
key_file = "announce.key"
[services.web]
external_ips = ["10.62.66.100"]
ports = [{ port = 80, target_port = 8080 }]
endpoints = ["10.62.66.254"]`
		}
		nodes, floating := []*lab.Host{l.NodeA, l.NodeB}, lab.TCP("10.62.66.100:80")
		for _, node := range nodes {
			labtest.Check(t, os.WriteFile(node.Path("announce.key"), []byte("a secret for the lab\n"), 0o600), node.WriteSettings(settings("")))
			labtest.Start(t, node)
		}
		// The endpoint sees the address of the node that carried the connection.
		carrier := func() int {
			seen := l.Outside.Ask(floating.Within(time.Second)).Seen
			return slices.IndexFunc(nodes, func(node *lab.Host) bool { return node.IP == seen })
		}
		awaitCarrier := func(wanted func(int) bool) (i int) {
			t.Helper()
			labtest.Eventually(t, func() error {
				if i = carrier(); !wanted(i) {
					return fmt.Errorf("node %d carries the address", i)
				}
				return nil
			})
			return i
		}
		holder := awaitCarrier(func(i int) bool { return i >= 0 })
		for _, byName := range []bool{true, false} {
			entry := map[bool]string{true: nodes[holder].Name, false: nodes[holder].IP.String()}[byName]
			await(t, nodes[1-holder], "status", 0, "10.62.66.100      "+nodes[holder].Name)
			for _, node := range nodes {
				reload(t, node, settings("'"+entry+"'"))
			}
			expect(t, nodes[holder], "drained --wait 1m "+entry, 0, "!warning")
			holder = awaitCarrier(func(i int) bool { return i == 1-holder })
			await(t, nodes[holder], "status", 0, "!warning")
		}
	})
}
