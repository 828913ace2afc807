package packets

import (
	"math"
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

func TestEndpointsShareEvenlyOrByWeight(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.serve(c.NodeA, plain(1, "$a2, $b1, $b2")+plain(2, "$a2, $b1{weight = 6}, $b2{weight = 3}"))
		for target, shares := range map[string]map[string]float64{
			"$1:8080": {"a2": 1. / 3, "b1": 1. / 3, "b2": 1. / 3},
			"$2:8080": {"a2": 0.1, "b1": 0.6, "b2": 0.3},
		} {
			for _, f := range c.to(target) {
				const flows = 1200
				sample := c.A1.Sample(f, flows)
				for backend, share := range shares {
					sixSigma := 6 * math.Sqrt(flows*share*(1-share))
					if got := float64(sample.Count(backend)); math.Abs(got-flows*share) > sixSigma {
						t.Errorf("%s: %s got %.0f flows, want %.0f ± %.0f", f, backend, got, flows*share, sixSigma)
					}
				}
			}
		}
	})
}

func TestReadyBeforeBackupBeforeDraining(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.serve(c.NodeA,
			plain(1, `$a2, $b1{backup = true}, $b2{state = "draining"}`)+
				plain(2, `$a2{state = "down"}, $b1{backup = true}, $b2{state = "draining"}`)+
				plain(3, `$a2{state = "down"}, $b1{backup = true, state = "down"}, $b2{state = "draining"}`)+
				plain(4, `$a2{state = "down"}`))
		c.expect(
			path{c.A1, "$1:8080", "a2"},
			path{c.A1, "$2:8080", "b1"},
			path{c.A1, "$3:8080", "b2"},
			path{c.A1, "$4:8080", "refused"},
		)
	})
}

func TestAffinityKeepsAClientOnItsEndpoint(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		const sticky = `session_affinity = "ClientIP"`
		c.serve(c.NodeA, web("$b1")+sticky)
		c.expect(path{c.A1, "$1:80", "b1"})

		c.change(c.NodeA, web("$a2, $b1{weight = 1}, $b2{weight = 100}")+sticky)
		c.expect(path{c.A1, "$1:80", "b1"}, path{c.A1, "$node-a:30080", "b1"})

		c.change(c.NodeA, web("$a2, $b2")+sticky)
		for _, f := range c.to("$1:80") {
			first := c.A1.Ask(f)
			if first.Backend != "a2" && first.Backend != "b2" {
				t.Fatalf("%s after its endpoint was removed: got %s", f, first)
			}
			labtest.Expect(t, c.A1, f, first.Backend)
		}
	})
}

func TestPortRangesAndEndpointPorts(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.serve(c.NodeA, `
			[services.range]
			cluster_ip = [$1]
			ports = ["9000-9001/udp", "8080-8443"]
			endpoints = [$b1]

			[services.named]
			cluster_ip = [$2]
			ports = [{ name = "http", port = 80, target_port = 8080 }, { name = "https", port = 443, target_port = 8443 }]
			endpoints = [$a2, $b1{ports.http = 9000}]

			[services.one-port]
			cluster_ip = [$3]
			ports = [80]
			endpoints = ["172.20.10.131:9443", "[fd00:20:128::131]:9443"]`)
		c.expect(
			path{c.A1, "$1:9000/udp", "b1:9000/kept"},
			path{c.A1, "$1:9001/udp", "b1:9001/kept"},
			path{c.A1, "$1:8080", "b1:8080/kept"},
			path{c.A1, "$1:8443", "b1:8443/kept"},
			path{c.A1, "$1:8053", "refused"},
			path{c.A1, "$1:9000", "refused"},
			path{c.A1, "$2:80", "a2:8080/kept b1:9000/kept"},
			path{c.A1, "$2:443", "a2:8443/kept"},
			path{c.A1, "$3:80", "b2:9443/kept"},
		)
	})
}

func TestWhichEndpointsAreLocal(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		const local = "internal_traffic_policy = \"Local\"\n"
		labtest.Check(t, c.NodeA.Echo.Serve(8080))
		c.serve(c.NodeA,
			plain(1, `$b1{node = "NODE-A.example.com"}, $b2{node = "node-b"}`)+local+
				plain(2, `$a2, $b1`)+local+
				plain(3, `$node-a, $node-b`)+local+
				plain(4, `$a2{node = "node-b"}, $b1{node = "node-ab"}`)+local)
		c.expect(
			path{c.A1, "$1:8080", "b1"},
			path{c.A1, "$2:8080", "a2"},
			path{c.A1, "$3:8080", "node-a"},
			path{c.NodeA, "$3:8080", "node-a"},
			path{c.A1, "$4:8080", "timeout"},
		)
		c.set(c.NodeA, `node_name = "Node-B.example.org"`)
		labtest.Stillproxy(t, c.NodeA, "reload")
		c.expect(path{c.A1, "$1:8080", "b2"}, path{c.A1, "$4:8080", "a2"})
	})
}

func TestLocalPolicyDropsWhereEndpointsAreElsewhere(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.routeFromOutside()
		services := web("$b1") + "external_traffic_policy = \"Local\"\n" + plain(2, "$b1") + `internal_traffic_policy = "Local"`
		c.serve(c.NodeA, services)
		c.serve(c.NodeB, services)
		c.expect(
			path{c.Outside, "$node-a:30080", "timeout"},
			path{c.Outside, "$node-a:30080/udp", "timeout"},
			path{c.Outside, "$x1:80", "timeout"},
			path{c.Outside, "$node-b:30080", "b1:8080/kept"},
			path{c.Outside, "$node-b:30080/udp", "b1:8080/kept"},
			// Traffic from inside the cluster is not external, whatever address it asks.
			path{c.A1, "$1:80", "b1:8080/kept"},
			path{c.A1, "$x1:80", "b1:8080/kept"},
			path{c.A1, "$node-a:30080", "b1:8080/kept"},
			path{c.NodeA, "$node-a:30080", "b1"},

			path{c.A1, "$2:8080", "timeout"},
			path{c.NodeA, "$2:8080", "timeout"},
			path{c.B2, "$2:8080", "b1:8080/kept"},
			path{c.NodeB, "$2:8080", "b1"},
		)
	})
}

func TestNodePortsAnswerOnTheChosenAddresses(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.serve(c.NodeA, web("$b1"))
		onBridge := func(want string) []path {
			return []path{{c.A1, "172.20.10.65:30080", want}, {c.A1, "[fd00:20:64::65]:30080", want}}
		}
		c.expect(append(onBridge("b1"),
			path{c.Outside, "$node-a:30080", "b1"},
			path{c.NodeA, "127.0.0.1:30080", "refused"},
			path{c.NodeA, "[::1]:30080", "refused"},
			path{c.A1, "$node-b:30080", "refused"}, // Passing through, to a node that has no such port.
		)...)

		c.set(c.NodeA, `nodeport_addresses = ["10.62.66.0/24", "fd00:62::/64"]`)
		labtest.Stillproxy(t, c.NodeA, "reload")
		c.expect(append(onBridge("refused"),
			path{c.Outside, "$node-a:30080", "b1"},
			path{c.A1, "$node-b:30080", "refused"},
		)...)
	})
}

func TestProtectedPortOfTheHostIsNeverCaptured(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.routeFromOutside()
		labtest.Check(t, c.NodeA.Echo.Serve(22, 23), c.B1.Echo.Serve(22, 23))
		const ssh = "[services.ssh]\ncluster_ip = [$1]\nexternal_ips = [$node-a, $x1]\nports = [\"20-25\"]\n"
		c.serve(c.NodeA, ssh+"endpoints = [$b1]")
		c.expect(
			path{c.Outside, "$node-a:22", "node-a"},
			path{c.Outside, "$node-a:23", "b1"},
			path{c.Outside, "$x1:22", "b1"},
			path{c.A1, "$1:22", "b1"},
		)
		c.change(c.NodeA, ssh+"endpoints = []")
		c.expect(path{c.Outside, "$node-a:22", "node-a"}, path{c.Outside, "$node-a:23", "refused"})

		c.change(c.NodeA, ssh+"endpoints = [$b1]\nallow_from = \"198.51.100.0/24\"")
		c.expect(path{c.Outside, "$node-a:22", "node-a"}, path{c.Outside, "$node-a:23", "timeout"})
	})
}
