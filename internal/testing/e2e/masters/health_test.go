package masters

import (
	"bytes"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"sync/atomic"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

const (
	a2, b1, b2 = `"172.20.10.67"`, `"172.20.10.130"`, `"172.20.10.131"`
	tcpCheck   = `type = "tcp", ` + quickly
)

var webTCP, webUDP = lab.TCP("172.21.1.1:80"), lab.UDP("172.21.1.1:53")

// web defines a service whose first port suits only a DNS check.
func web(endpoints, check string) string {
	return fmt.Sprintf(`[services.web]
cluster_ip = "172.21.1.1"
ports = [{ port = 53, protocol = "udp", target_port = 8053 }, { port = 80, target_port = 8080 }]
endpoints = [%s]
health_check = { %s }
`, endpoints, check)
}

func reload(t *testing.T, node *lab.Host, text string) {
	t.Helper()
	labtest.Check(t, node.WriteSource("web.toml", text))
	labtest.Stillproxy(t, node, "reload")
}

func TestDeadEndpointStaysOut(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab.Lab) {
		labtest.Check(t, l.NodeA.WriteSource("web.toml", web(b1+","+b2, tcpCheck)))
		daemon := labtest.Start(t, l.NodeA)
		labtest.Expect(t, l.A1, webTCP, "b1 b2")

		began := time.Now()
		l.B2.Echo.Stop()
		// The status follows the rules, so these are in once it counts the endpoint out.
		labtest.Eventually(t, func() error {
			return same("endpoints in use", fmt.Sprint(report(t, l.NodeA, "web").Services[0].UsableCount), "1")
		})
		labtest.Expect(t, l.A1, webTCP, "b1")
		labtest.Expect(t, l.A1, webUDP, "b1")
		for _, e := range report(t, l.NodeA, "web").Services[0].Endpoints {
			if dead := e.Health == "down"; dead == e.InUse || dead && (e.LastError != "connection refused" || e.Since.Before(began)) {
				t.Errorf("status says %+v", e)
			}
		}
		expectIn(t, labtest.Stillproxy(t, l.NodeA, "status", "web"), "down", "connection refused")
		metrics := labtest.Shell(t, l.NodeA, "curl -s --noproxy '*' http://127.0.0.1:10249/metrics")
		if !regexp.MustCompile(`(?m)^stillproxy_\w*health\w*\{\w+="down"\} 1$`).MatchString(metrics) {
			t.Errorf("the metrics do not count the dead endpoint:\n%s", metrics)
		}

		// At this pace, only a verdict that was kept can hold the endpoint out.
		traffic := l.A1.StartTraffic(webTCP, 10*time.Millisecond)
		reload(t, l.NodeA, web(b1+","+b2, `type = "tcp", interval = "1h"`))
		labtest.Expect(t, l.A1, webTCP, "b1")
		labtest.Check(t, daemon.Stop())
		daemon = labtest.Start(t, l.NodeA)
		labtest.Expect(t, l.A1, webTCP, "b1")
		daemon.Kill()
		labtest.Start(t, l.NodeA)
		labtest.Expect(t, l.A1, webTCP, "b1")
		labtest.Check(t, traffic.Stop().Err(), l.B2.Echo.Start())

		reload(t, l.NodeA, web(b1+","+b2, tcpCheck))
		labtest.Await(t, l.A1, webTCP, "b1 b2")
	})
}

func TestVerdictSurvivesKill(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab.Lab) {
		labtest.Check(t, l.NodeA.WriteSource("web.toml", web(b1+","+b2, tcpCheck)))
		daemon := labtest.Start(t, l.NodeA)
		l.B2.Echo.Stop()
		labtest.Await(t, l.A1, webTCP, "b1")
		labtest.Eventually(t, func() error { // A draft that is not yet renamed into place does not count.
			if saved, err := os.ReadFile(filepath.Join(l.NodeA.StateDir(), "health.json")); !bytes.Contains(saved, []byte(`"down"`)) {
				return fmt.Errorf("the saved verdicts are %s (%v)", saved, err)
			}
			return nil
		})
		daemon.Kill()
		labtest.Check(t, l.NodeA.WriteSource("web.toml", web(b1+","+b2, `type = "tcp", interval = "1h"`)))
		labtest.Start(t, l.NodeA)
		labtest.Expect(t, l.A1, webTCP, "b1")
	})
}

func TestAddedEndpointWaitsForAGoodProbe(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab.Lab) {
		const lenient = tcpCheck + ", port = 7000, fall = 60000"
		labtest.Check(t, l.B1.Echo.Serve(7000), l.NodeA.WriteSource("web.toml", web(a2+","+b1, lenient)))
		labtest.Start(t, l.NodeA)
		awaitVerdicts(t, l.NodeA, "web", "up unknown")
		labtest.Expect(t, l.A1, webTCP, "a2 b1")

		reload(t, l.NodeA, web(a2+","+b1+","+b2, lenient))
		labtest.Check(t, same("health", verdicts(t, l.NodeA, "web"), "up waiting unknown"))
		labtest.Expect(t, l.A1, webTCP, "a2 b1")
		labtest.Check(t, l.B2.Echo.Serve(7000))
		labtest.Await(t, l.A1, webTCP, "a2 b1 b2")
	})
}

func TestAllStayInUseWhenAllFail(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab.Lab) {
		labtest.Check(t, l.NodeA.WriteSource("web.toml", web(b1+","+b2, tcpCheck+", port = 7000")))
		labtest.Start(t, l.NodeA)
		awaitVerdicts(t, l.NodeA, "web", "down down")
		labtest.Await(t, l.A1, webTCP, "b1 b2")
		labtest.Eventually(t, func() error {
			if r := report(t, l.NodeA); r.State != "ok" || len(r.Warnings) != 1 || r.Warnings[0].Service != "default/web" {
				return fmt.Errorf("state %s, warnings %v", r.State, r.Warnings)
			}
			return nil
		})
	})
}

func TestEveryTypeOfCheck(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab.Lab) {
		var sick atomic.Bool
		var stopDNS func()
		for _, pod := range []*lab.Host{l.B1, l.B2} {
			handler := func(w http.ResponseWriter, r *http.Request) {
				if r.URL.Path != "/ready" || pod == l.B2 && sick.Load() {
					w.WriteHeader(http.StatusServiceUnavailable)
				}
			}
			serveHTTP(t, pod, 7080, false, handler)
			serveHTTP(t, pod, 7443, true, handler)
			stopDNS = serveDNS(t, pod, 7053)
		}
		var text string
		four, six := b1+","+b2, fmt.Sprintf("'%s','%s'", l.B1.IP6, l.B2.IP6)
		cases := []struct{ name, ip, endpoints, check string }{
			{"http", "172.21.0.1", four, `type = "http", port = 7080, path = "/ready"`},
			{"https", "fd00:21::1", six, `type = "https", port = 7443, path = "/ready"`},
			{"dns", "172.21.0.2", four, `type = "dns"`},
		}
		for _, c := range cases {
			text += fmt.Sprintf("[services.%s]\ncluster_ip = %q\nports = [8080, '7053/udp']\nendpoints = [%s]\nhealth_check = { %s, %s }\n",
				c.name, c.ip, c.endpoints, c.check, quickly)
		}
		labtest.Check(t, l.NodeA.WriteSource("web.toml", text))
		labtest.Start(t, l.NodeA)
		for _, c := range cases {
			awaitVerdicts(t, l.NodeA, c.name, "up up")
		}
		sick.Store(true)
		stopDNS()
		for _, c := range cases {
			labtest.Await(t, l.A1, lab.TCP(net.JoinHostPort(c.ip, "8080")), "b1")
		}
	})
}

func TestServicesShareAProbe(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab.Lab) {
		var probes atomic.Int32
		serveHTTP(t, l.B1, 7080, false, func(http.ResponseWriter, *http.Request) { probes.Add(1) })
		var text string
		for i := range 10 {
			text += fmt.Sprintf("[services.s%d]\ncluster_ip = '172.21.1.1%[1]d'\nports = [7080]\nendpoints = [%s]\n", i, b1)
		}
		settings := lab.Ranges + `overrides."*/*".health_check = { type = "http", interval = "1h", timeout = "1m" }`
		labtest.Check(t, l.NodeA.WriteSettings(settings), l.NodeA.WriteSource("web.toml", text))
		labtest.Start(t, l.NodeA)
		for i := range 10 {
			awaitVerdicts(t, l.NodeA, fmt.Sprint("s", i), "up")
		}
		if n := probes.Load(); n != 1 {
			t.Errorf("%d probes, want 1", n)
		}
	})
}
