package below

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/inspect/doctor"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

const shop = `
[services.far]
cluster_ip = ["172.21.1.1", "fd00:21::1"]
external_ips = ["192.0.2.10"]
ports = [{ port = 80, target_port = 8080, node_port = 30080 }]
endpoints = ["172.20.10.130", "fd00:20:128::130"]

[services.near]
cluster_ip = "172.21.1.2"
ports = [{ port = 80, target_port = 8080 }]
endpoints = ["172.20.10.67"]

[services.lan]
cluster_ip = "172.21.1.3"
ports = [{ port = 80, target_port = 8080, node_port = 30081 }]
endpoints = ["10.62.66.254"]
`

var (
	far    = lab.TCP("172.21.1.1:80")
	far6   = lab.TCP("[fd00:21::1]:80")
	near   = lab.TCP("172.21.1.2:80")
	onLAN  = lab.TCP("172.21.1.3:80")
	viaLAN = lab.TCP("10.62.66.223:30081")
)

// served returns a lab whose node-a serves shop, with no daemon.
func served(t *testing.T, backend lab.Backend) *lab.Lab {
	l := labtest.New(t, lab.Options{Backend: backend})
	labtest.Check(t, l.NodeA.WriteSettings(lab.Ranges), l.NodeA.WriteSource("shop.toml", shop))
	labtest.Stillproxy(t, l.NodeA, "apply")
	return l
}

func examine(t *testing.T, h *lab.Host) (report doctor.Report) {
	t.Helper()
	labtest.Check(t, json.Unmarshal([]byte(h.Stillproxy("doctor", "--json").Stdout), &report))
	return report
}

func expectSound(t *testing.T, h *lab.Host) doctor.Report {
	t.Helper()
	report := examine(t, h)
	if !report.OK {
		t.Fatalf("%s should be sound: %+v", h.Name, report.Findings)
	}
	return report
}

func expectFinding(t *testing.T, h *lab.Host, check, cause string) doctor.Finding {
	t.Helper()
	all := examine(t, h).Findings
	i := slices.IndexFunc(all, func(f doctor.Finding) bool { return f.Check == check && strings.Contains(f.Cause, cause) })
	if i < 0 {
		t.Fatalf("want %s: %q, got %+v", check, cause, all)
	}
	t.Logf("%+v", all)
	return all[i]
}

func awaitBroken(t *testing.T, h *lab.Host, f lab.Flow) {
	t.Helper()
	labtest.Eventually(t, func() error {
		if answer := h.Ask(f.Within(300 * time.Millisecond)); answer.Outcome == lab.Answered {
			return fmt.Errorf("%s reaches %s all the same: %s", h.Name, f, answer)
		}
		return nil
	})
}

func expectOutput(t *testing.T, h *lab.Host, code int, text string, args ...string) {
	t.Helper()
	if result := h.Stillproxy(args...); result.Code != code || !strings.Contains(result.Stdout, text) {
		t.Fatalf("%v: want status %d and %q, got %d:\n%s%s", args, code, text, result.Code, result.Stdout, result.Stderr)
	}
}

// awaitTrace traces while send runs again and again, until the output has the text.
func awaitTrace(t *testing.T, h *lab.Host, target, text string, send func()) {
	t.Helper()
	labtest.Eventually(t, func() error {
		done := make(chan string, 1)
		go func() { done <- h.Stillproxy("trace", target, "--for", "1s").Stdout }()
		for len(done) == 0 {
			send()
			time.Sleep(50 * time.Millisecond)
		}
		if output := <-done; !strings.Contains(output, text) {
			return fmt.Errorf("want %q in:\n%s", text, output)
		}
		return nil
	})
}

// lanOnBridge moves node-a's LAN addresses to a bridge that has bridge netfilter.
const lanOnBridge = `
ip link add br0 address $(ip -br link show eth0 | awk '{print $3}') type bridge nf_call_iptables 1 nf_call_ip6tables 1 mcast_snooping 0
ip addr flush dev eth0 scope global
ip link set eth0 master br0
ip link set br0 up
ip addr add 10.62.66.223/24 dev br0
ip addr add fd00:62::223/64 dev br0 nodad
ip route replace default via 10.62.66.1
ip -6 route replace default via fd00:62::1 dev br0
ip -6 route replace fd00:20:128::/64 via fd00:62::224 dev br0
ip -6 route replace fd00:20:192::/64 via fd00:62::254 dev br0
`
