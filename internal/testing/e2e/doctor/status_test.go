package doctor

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"stillproxy/internal/control"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// counted lists a service's endpoints as "address state total/open".
func counted(t *testing.T, h *lab.Host, service string) string {
	t.Helper()
	var report control.Report
	labtest.Check(t, json.Unmarshal([]byte(labtest.Stillproxy(t, h, "status", service, "--json")), &report))
	var lines []string
	for _, e := range report.Services[0].Endpoints {
		lines = append(lines, fmt.Sprintf("%s %s %d/%d", e.Address, e.State, *e.TotalConnections, *e.OpenConnections))
	}
	return strings.Join(lines, ", ")
}

func awaitCounts(t *testing.T, h *lab.Host, service, want string) {
	t.Helper()
	labtest.Eventually(t, func() error {
		if got := counted(t, h, service); got != want {
			return fmt.Errorf("%s has %s, want %s", service, got, want)
		}
		return nil
	})
}

func scrape(t *testing.T, h *lab.Host) string {
	client := http.Client{Transport: &http.Transport{DialContext: h.DialContext, DisableKeepAlives: true}}
	response, err := client.Get("http://127.0.0.1:10249/metrics")
	labtest.Check(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	labtest.Check(t, err)
	return string(text)
}

func expectText(t *testing.T, text string, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern).MatchString(text) {
			t.Errorf("nothing matches %q in:\n%.3000s", pattern, text)
		}
	}
}

func TestCountsFollowADeploy(t *testing.T) {
	withLab(t, func(t *testing.T, l *lab.Lab, h *lab.Host) {
		daemon := labtest.Start(t, h)
		deploy := func(endpoints string) {
			labtest.Check(t, h.WriteSource("shop.toml", strings.Replace(shop, `["172.20.10.130"]`, endpoints, 1)))
			labtest.Stillproxy(t, h, "reload")
		}
		for range 5 {
			expectAnswer(t, l.A1, web)
		}
		held := []*lab.Conn{labtest.Hold(t, l.A1, web), labtest.Hold(t, h, web), labtest.Hold(t, l.Outside, lab.TCP("10.62.66.223:30080"))}
		// Neither a direct connection nor another service's counts.
		labtest.Hold(t, l.A1, lab.TCP("172.20.10.130:8080"))
		labtest.Hold(t, l.A1, near)
		awaitCounts(t, h, "web", "172.20.10.130 ready 8/3")

		deploy(`[{ address = "172.20.10.130", state = "draining" }, "172.20.10.131"]`)
		expectAnswer(t, l.A1, web)
		held[0].Close()
		awaitCounts(t, h, "web", "172.20.10.130 draining 8/2, 172.20.10.131 ready 1/0")
		expectText(t, labtest.Stillproxy(t, h, "status", "web"), `^ENDPOINT +STATE +IN USE +TOTAL +OPEN$`, `^172.20.10.130 +draining +no +8 +2$`)

		deploy(`["172.20.10.131", { address = "172.20.10.66", backup = true }]`)
		deploy(`["172.20.10.131"]`)
		awaitCounts(t, h, "web", "172.20.10.131 ready 1/0, 172.20.10.130 removed 8/2")

		if text := scrape(t, h); regexp.MustCompile(`stillproxy_service_\w*connections`).MatchString(text) {
			t.Error("connection metrics are on by default")
		}
		labtest.Check(t, h.WriteSettings(ranges4+"connection_metrics = true"))
		labtest.Stillproxy(t, h, "reload")
		expectText(t, scrape(t, h), `^stillproxy_service_connections_total{service="default/web"} 9$`,
			`^stillproxy_service_open_connections{service="default/web"} 2$`, `^stillproxy_service_open_connections{service="default/near"} 1$`)

		held[1].Close()
		held[2].Close()
		awaitCounts(t, h, "web", "172.20.10.131 ready 1/0")

		// A new daemon has only the kernel's counters.
		labtest.Check(t, daemon.Stop())
		labtest.Start(t, h)
		awaitCounts(t, h, "near", "172.20.10.67 ready 1/1")
	})
}

func TestCountsOfEveryKindOfPort(t *testing.T) {
	withLab(t, func(t *testing.T, l *lab.Lab, h *lab.Host) {
		var ports []string
		for i := range 20 {
			ports = append(ports, fmt.Sprintf("{ port = %d, target_port = 8080 }", 100+i))
		}
		labtest.Check(t, h.WriteSettings(lab.Ranges), h.Echo.Serve(7001), h.WriteSource("kinds.toml", `
			[services.dual]
			cluster_ip = ["172.21.2.1", "fd00:21::1"]
			ports = ["8053/udp", "9000-9001"]
			session_affinity = "ClientIP"
			endpoints = ["172.20.10.130", "`+l.B1.IP6.String()+`"]
			[services.local]
			cluster_ip = "172.21.2.2"
			ports = [{ port = 80, node_port = 30081 }]
			external_traffic_policy = "Local"
			endpoints = ["172.20.10.67:8080", { address = "172.20.10.67:9000", state = "down" }]
			[services.own]
			cluster_ip = "172.21.2.3"
			ports = 7001
			external_ips = "10.62.66.223"
			endpoints = "10.62.66.223"
			[services.wide]
			cluster_ip = "172.21.2.4"
			ports = [`+strings.Join(ports, ", ")+`]
			endpoints = "172.20.10.131"`))
		labtest.Start(t, h)
		// However slow the machine, the UDP flow is still open when it is counted.
		labtest.Check(t, h.SetSysctls("net.netfilter.nf_conntrack_udp_timeout=600", "net.netfilter.nf_conntrack_udp_timeout_stream=600"))
		for from, flows := range map[*lab.Host][]lab.Flow{
			l.A1: {
				lab.UDP("172.21.2.1:8053"), lab.TCP("172.21.2.1:9000"), lab.TCP("172.21.2.1:9001"), lab.TCP("[fd00:21::1]:9001"),
				lab.TCP("172.21.2.2:80"), lab.TCP("172.21.2.3:7001"), lab.TCP("172.21.2.4:100"), lab.TCP("172.21.2.4:119"),
			},
			l.Outside: {lab.TCP("10.62.66.223:30081"), lab.TCP("10.62.66.223:7001")},
		} {
			for _, flow := range flows {
				if answer := labtest.Hold(t, from, flow).Ask(); answer.Err != nil {
					t.Fatalf("%s: %v", flow, answer.Err)
				}
			}
		}
		awaitCounts(t, h, "dual", "172.20.10.130 ready 3/3, "+l.B1.IP6.String()+" ready 1/1")
		awaitCounts(t, h, "local", "172.20.10.67:8080 ready 2/2, 172.20.10.67:9000 down 0/0")
		awaitCounts(t, h, "own", "10.62.66.223 ready 2/2")
		awaitCounts(t, h, "wide", "172.20.10.131 ready 2/2")

		labtest.Check(t, h.ReplaceTool("iptables", `case "$*" in *-S*) echo locked >&2; exit 4;; esac; exec "$REAL" "$@"`))
		if h.Backend == lab.Native {
			awaitCounts(t, h, "own", "10.62.66.223 ready 2/2") // It counts with no program.
			return
		}
		result := h.Stillproxy("status", "own", "--json")
		expectText(t, fmt.Sprint(result.Stdout, result.Stderr, result.Code), `"total_connections": null`, `"open_connections": 2`, `cannot count.*locked\n1$`)
	})
}

func TestStatusIsShortAndPutsTroubleFirst(t *testing.T) {
	withLab(t, func(t *testing.T, l *lab.Lab, h *lab.Host) {
		var many strings.Builder
		for i := range 100 {
			fmt.Fprintf(&many, "[services.\"app/s%d\"]\ncluster_ip = \"172.21.3.%d\"\nports = 80\nendpoints = \"172.20.10.67\"\n", i, i+1)
		}
		labtest.Check(t, h.WriteSource("many.toml", many.String()+`
			[services."zoo/empty"]
			cluster_ip = "172.21.4.1"
			ports = 80
			[services."zoo/sick"]
			cluster_ip = "172.21.4.2"
			ports = 8080
			endpoints = ["172.20.10.66", "172.20.10.67"]
			health_check = { type = "tcp", interval = "200ms", timeout = "5s" }`))
		// Completion gives up after a few seconds, which a busy machine can use up.
		completes := func(typed, want string) {
			labtest.Eventually(t, func() error {
				if got := h.Command(labtest.Binary(t), "__complete", "status", "--config", h.Config(), typed).Result().Stdout; got != want {
					return fmt.Errorf("%s completes to %q", typed, got)
				}
				return nil
			})
		}
		completes("zoo/", "zoo/empty\nzoo/sick\n:4\n")

		l.A2.Echo.Stop()
		labtest.Start(t, h)
		labtest.Eventually(t, func() error {
			if text := labtest.Stillproxy(t, h, "status", "zoo/sick"); !regexp.MustCompile(`172.20.10.67 +ready +no +0 +0 +down +\S+ ago +.*refused`).MatchString(text) {
				return fmt.Errorf("the dead endpoint is not shown:\n%s", text)
			}
			return nil
		})
		text := labtest.Stillproxy(t, h, "status")
		expectText(t, text, `^state +ok$`, `^routes +172.21.0.0/16 dev docker0$`, `many.toml +toml +102 +\S+ ago$`,
			`^SERVICE .*\nzoo/empty .* none\nzoo/sick .* 1 of 2 in use, 1 failing\n`, `^and 84 more services`)
		if all := labtest.Stillproxy(t, h, "status", "--all"); strings.Count(all, "\n") != strings.Count(text, "\n")+83 {
			t.Errorf("with --all:\n%s", all)
		}
		completes("ne", "near\n:4\n")
		for typed, want := range map[string]string{"sick": "mean zoo/sick\\?", "zoo/empti": "zoo/empty", "Neer": "default/near", "database": "--all"} {
			result := h.Stillproxy("status", typed)
			expectText(t, fmt.Sprint(result.Code, " ", result.Stderr), `^1 stillproxy: no service .* is active.*`+want)
		}
	})
}
