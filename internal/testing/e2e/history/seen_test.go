package history

import (
	"fmt"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

const quickCheck = `health_check = { type = "tcp", interval = "100ms", fall = 1, rise = 1 }`

func TestServicesThatCannotAnswerAreNamed(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.write("web.toml", service("web", 1, 8080, b1))
		n.write("others.toml", service("idle", 2, 8080, "")+service("near", 3, 8080, b1, `internal_traffic_policy = "Local"`)+
			service("checked", 4, 8080, b2, quickCheck)+`
[services.half]
cluster_ip = ["172.21.1.5", "fd00:21::5"]
ports = [8080]
endpoints = [`+b1+`]`)
		n.start()
		status := n.says("status", 0, "default/idle", "no local endpoint", "no usable endpoint, for fd00:21::5 port 8080/tcp", "default/near 172.21.1.3 80/tcp 0 of 1 in use")
		if lead, _, _ := strings.Cut(status, "\n\n"); holds(lead, "CANNOT ANSWER", "default/idle", "!default/web", "!default/checked") != nil {
			t.Errorf("status does not lead with what cannot answer:\n%s", status)
		}
		n.says("reload", 0, "!cannot answer")

		// The watch has applied the change before the reload is asked for.
		n.write("web.toml", service("web", 1, 8080, ""))
		n.reaches(1, "refused")
		n.says("reload", 0, "service default/web: it now cannot answer (no usable endpoint)", "!default/idle")
		n.says("reload", 0, "!cannot answer")
		n.says("status web", 0, "cannot answer no usable endpoint")

		n.lab.Host("b2").Echo.Stop()
		n.soon("status", "default/checked", "s ago all endpoints are failing")
		labtest.Check(t, holds(n.metrics(),
			`stillproxy_service_unavailable{reason="no_endpoints",service="default/web"} 1`,
			`stillproxy_service_unavailable{reason="no_local_endpoint",service="default/near"} 1`,
			`stillproxy_service_unavailable{reason="all_failing",service="default/checked"} 1`,
			`stillproxy_endpoint_failing{endpoint="172.20.10.131",service="default/checked"} 1`))

		labtest.Check(t, n.lab.Host("b2").Echo.Start())
		n.write("web.toml", service("web", 1, 8080, b1))
		labtest.Eventually(t, func() error { return holds(n.metrics(), "!default/web", "!default/checked", "default/idle") })

		var many strings.Builder
		for i := range 300 {
			fmt.Fprintf(&many, "[services.s%d]\ncluster_ip = \"172.21.%d.%d\"\nports = [80]\nendpoints = []\n", i, 2+i/200, 1+i%200)
		}
		n.write("many.toml", many.String())
		n.says("reload", 0)
		n.write("web.toml", service("web", 1, 8080, ""))
		n.says("reload", 0)
		text := n.metrics()
		labtest.Check(t, holds(text, `stillproxy_series_omitted{metric="service_unavailable"} 104`, `service="default/web"`))
		if count := strings.Count(text, "stillproxy_service_unavailable{"); count != 200 {
			t.Errorf("%d series, want 200", count)
		}
	})
}

func TestRefusedConnectionsAreCounted(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.write("a.toml", service("web", 1, 8080, b1)+service("walled", 3, 8080, b1, `allow_from = ["10.0.0.0/8"]`)+
			"[services.idle]\ncluster_ip = [\"172.21.1.2\", \"fd00:21::2\"]\nports = [80, \"80/udp\"]\nendpoints = []\n")
		n.start()
		labtest.Check(t, n.LiftICMPLimits(), holds(n.metrics(), `stillproxy_refused_total{family="IPv4"} 0`))
		for _, f := range []lab.Flow{flow(1), flow(2), lab.UDP("172.21.1.2:80"), flow(9), flow(3).Within(100e6), lab.TCP("[fd00:21::2]:80")} {
			n.lab.A1.Ask(f)
		}
		// A change keeps the count.
		n.write("b.toml", service("more", 4, 8080, b1))
		n.says("reload", 0)
		labtest.Check(t, holds(n.metrics(), `stillproxy_refused_total{family="IPv4"} 3 `, `stillproxy_refused_total{family="IPv6"} 1 `))
	})
}

func TestStatusFollowsTopologyHints(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.write("web.toml", service("web", 1, 8080, `{ address = `+b1+`, for_nodes = ["node-a"] }, { address = `+b2+`, for_nodes = ["node-b"] }`))
		n.start()
		labtest.Expect(t, n.lab.A1, flow(1), "b1")
		n.says("status web", 0, "1 of 2 in use", "172.20.10.130 ready yes", "172.20.10.131 ready no")
	})
}
