package takeover

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// In the shop, shop/front has an endpoint on node-a, and health check node port 32000.
const (
	healthz     = "10.62.66.223:10256"
	metrics     = "127.0.0.1:10249"
	frontHealth = "10.62.66.223:32000"
)

func TestPortsAreTakenWhenKubeProxyFreesThem(t *testing.T) {
	t.Parallel()
	l := shopLab(t, lab.NFT)
	var held []io.Closer
	for _, address := range []string{":10256", metrics, ":32000"} {
		listener, err := l.NodeA.Listen("tcp", address)
		labtest.Check(t, err)
		held = append(held, listener)
	}
	labtest.Start(t, l.NodeA)
	labtest.Expect(t, l.A1, lab.TCP("172.21.145.28:5000"), "b1:9000/kept")
	labtest.Eventually(t, func() error {
		return contains(labtest.Stillproxy(t, l.NodeA, "status"), ":10256 is in use", metrics+" is in use", ":32000 is in use")
	})

	for _, listener := range held {
		labtest.Check(t, listener.Close())
	}
	labtest.Eventually(t, func() error {
		if status := labtest.Stillproxy(t, l.NodeA, "status"); strings.Contains(status, "is in use") {
			return errors.New(status)
		}
		return nil
	})
	labtest.Check(t,
		answers(l.Outside, healthz+"/healthz", 200),
		answers(l.NodeA, metrics+"/proxyMode", 200, "iptables"),
		answers(l.Outside, frontHealth, 200, `"name": "front"`))
}

func TestHTTPFollowsTheDaemon(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := shopLab(t, backend)
		node := l.NodeA
		labtest.Check(t, node.WriteSource("extra.toml", extra("172.20.10.130")))
		labtest.Start(t, node, "--iptables-sync-period=1s")
		status, err := node.Status()
		labtest.Check(t, err,
			answers(l.Outside, healthz+"/healthz", 200),
			answers(l.Outside, healthz+"/livez", 200),
			answers(l.Outside, healthz+"/node", 200, `"node": "node-a"`, `"state": "ok"`, status.Revision, `"last_sync"`, `"version"`),
			answers(node, metrics+"/metrics", 200, `stillproxy_revision_info{revision="`+status.Revision,
				fmt.Sprintf("\nstillproxy_services %d\n", status.ServiceCount), "stillproxy_source_age_seconds{",
				"kubeproxy_sync_proxy_rules_duration_seconds_count"))
		labtest.Expect(t, l.Outside, lab.TCP("10.62.66.223:10249"), "refused")

		// One typo, copied to every node, must not pull them all out of a load balancer.
		labtest.Check(t, node.WriteSource("extra.toml", "[services.extra"))
		labtest.Eventually(t, func() error { return answers(l.Outside, healthz+"/node", 200, `"degraded"`) })
		labtest.Check(t, answers(l.Outside, healthz+"/healthz", 200), answers(l.Outside, frontHealth, 200))
		labtest.Eventually(t, func() error { // The metrics follow a moment after /node.
			return answers(node, metrics+"/metrics", 200, "\nstillproxy_file_rejections_total 1\n", `extra.toml"} 1`)
		})

		_, unblock, err := node.BlockWrites()
		labtest.Check(t, err, node.WriteSource("extra.toml", extra("172.20.10.131")))
		labtest.Eventually(t, func() error { return answers(l.Outside, healthz+"/healthz", 503) })
		labtest.Check(t,
			answers(l.Outside, healthz+"/livez", 503),
			answers(l.Outside, frontHealth, 503, `"serviceProxyHealthy": false`))
		if answers(node, metrics+"/metrics", 200, "iptables_restore_failures_total 0\n") == nil {
			t.Error("the failure was not counted")
		}
		labtest.Check(t, unblock())
		labtest.Eventually(t, func() error { return answers(l.Outside, healthz+"/healthz", 200) })

		mode, damage := "iptables", "iptables --wait -t nat -F PREROUTING"
		if backend == lab.Native {
			mode, damage = "nftables", "nft flush chain ip stillproxy prerouting"
		}
		labtest.Check(t, answers(node, metrics+"/proxyMode", 200, mode))
		labtest.Shell(t, node, damage)
		labtest.Eventually(t, func() error {
			return answers(node, metrics+"/metrics", 200, `stillproxy_repairs_total{what="rules"} 1`)
		})
		labtest.Shell(t, node, "ip route delete 172.21.0.0/16")
		labtest.Eventually(t, func() error {
			return answers(node, metrics+"/metrics", 200, `stillproxy_repairs_total{what="route"} 1`)
		})
	})
}

const front = `[services.front]
cluster_ip = ["172.21.9.1", "fd00:21::901"]
ports = [{ port = 80, target_port = 8080, node_port = 30090 }]
external_traffic_policy = "Local"
health_check_node_port = 32000
health_check = { type = "tcp", interval = "200ms", timeout = "5s", fall = 1, rise = 1 }
endpoints = ["172.20.10.66", "172.20.10.67", "172.20.10.130", "fd00:20:64::66"]
`

func TestHealthCheckNodePortBehindARejectingFirewall(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend, OverlayMasquerade: true})
		node := l.NodeA
		// CentOS's stock rules, with the overlay let in.
		labtest.Shell(t, node, `for tool in iptables ip6tables; do
				$tool -A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
				$tool -A INPUT -p ipv6-icmp -j ACCEPT
				$tool -A INPUT -i lo -j ACCEPT
				$tool -A INPUT -p udp -j ACCEPT
				$tool -A INPUT -j REJECT
			done`)
		labtest.Check(t, node.WriteSource("front.toml", front))
		labtest.Start(t, node)
		expect := func(status int, piece string) {
			t.Helper()
			labtest.Eventually(t, func() error { return answers(l.Outside, frontHealth+"/healthz", status, piece) })
		}
		expect(200, "X-Load-Balancing-Endpoint-Weight: 2")
		labtest.Check(t, answers(l.Outside, "["+node.IP6.String()+"]:32000", 200, `"localEndpoints": 1`))
		labtest.Expect(t, l.Outside, lab.TCP(healthz), "refused") // nothing else is opened

		l.A1.Echo.Stop()
		expect(200, `"localEndpoints": 1`)
		l.A2.Echo.Stop()
		expect(503, `"localEndpoints": 0`)
		labtest.Check(t, l.A2.Echo.Start())
		expect(200, `"localEndpoints": 1`)

		labtest.Check(t, node.RemoveSource("front.toml"))
		labtest.Await(t, node, lab.TCP(frontHealth), "refused")
	})
}
