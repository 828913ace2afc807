package beside

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"stillproxy/internal/control"
	"stillproxy/internal/inspect/doctor"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

const web = `
[services.web]
cluster_ip = "172.21.1.1"
ports = [{ port = 80, target_port = 8080, node_port = 30080 }]
endpoints = ["172.20.10.130", "172.20.10.131"]
`

// start leaves no periodic look to come, so only a change can bring a finding or clear it.
func start(t *testing.T, backend lab.Backend, prepare string) *lab.Host {
	labtest.NeedTools(t, "ip", "nft")
	node := labtest.New(t, lab.Options{Backend: backend, OverlayMasquerade: true}).NodeA
	labtest.Check(t, node.WriteSettings(lab.Ranges+"sync_period = '1h'\n"), node.WriteSource("web.toml", web))
	labtest.Shell(t, node, prepare)
	labtest.Start(t, node)
	return node
}

// await waits until the codes of the node's problems, joined by spaces, are as wanted.
func await(t *testing.T, node *lab.Host, want string) (report control.Report) {
	t.Helper()
	labtest.Eventually(t, func() error {
		report = control.Report{}
		if err := json.Unmarshal([]byte(node.Stillproxy("status", "--json").Stdout), &report); err != nil {
			return err
		}
		var codes []string
		for _, p := range report.Problems {
			codes = append(codes, string(p.Code))
		}
		if strings.Join(codes, " ") != want {
			return fmt.Errorf("want %q, got %+v", want, report.Problems)
		}
		return nil
	})
	return report
}

func otherVariant(backend lab.Backend) string {
	if backend == lab.Legacy {
		return "iptables-nft"
	}
	return "iptables-legacy"
}

func TestACertainOutageDegradesUntilItIsFixed(t *testing.T) {
	t.Parallel()
	const peer = "172.20.10.128/26 via 172.20.10.128 dev flannel.1 onlink"
	// With no repair, the problem's own fix is run.
	for name, c := range map[string]struct{ harm, code, says, repair string }{
		"overlay deleted": {"ip link del flannel.1", "endpoint-route", "flannel.1 has been deleted", "ip route add 172.20.10.128/26 via 10.62.66.224"},
		"route deleted":   {"ip route del " + peer, "endpoint-route", "flannel.1", "ip route add " + peer},
		"uplink down":     {"ip link set eth0 down", "next-hop", "flannel.1", "ip link set eth0 up"},
		"bridge down":     {"ip link set docker0 down", "endpoint-route", "docker0 is down", ""},
		"forwarding off":  {"echo 0 > /proc/sys/net/ipv4/conf/flannel.1/forwarding", "path", "flannel.1/forwarding", ""},
		"NOTRACK":         {"iptables -t raw -A PREROUTING -d 172.21.0.0/16 -j NOTRACK", "firewall", "raw PREROUTING", ""},
		"other variant":   {"OTHER -P FORWARD DROP", "other-backend", "its policy is to drop", "OTHER -P FORWARD ACCEPT"},
		"replies to outsiders": {
			"iptables -t mangle -A FORWARD -o eth0 -p tcp --sport 8080 -j DROP", "firewall", "the replies to traffic from outside", "",
		},
		"nftables": {
			"nft 'add table inet wall; add chain inet wall forward { type filter hook forward priority 0; policy drop; }'",
			"nftables", "inet wall", "nft delete table inet wall",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
				node, spell := start(t, backend, ""), strings.NewReplacer("OTHER", otherVariant(backend)).Replace
				labtest.Shell(t, node, spell(c.harm))
				report := await(t, node, c.code)
				problem := report.Problems[0]
				if report.State != control.Degraded || !strings.Contains(problem.Message, c.says) {
					t.Errorf("want degraded and %q, got %s and %q", c.says, report.State, problem.Message)
				}
				labtest.Stillproxy(t, node, "reload")

				var examined doctor.Report
				labtest.Check(t, json.Unmarshal([]byte(node.Stillproxy("doctor", "--json").Stdout), &examined))
				repeats := func(f doctor.Finding) bool { return f.Check == "problem" }
				if examined.OK || slices.ContainsFunc(examined.Findings, repeats) {
					t.Errorf("doctor should find it by itself, and once: %+v", examined.Findings)
				}

				labtest.Shell(t, node, cmp.Or(spell(c.repair), problem.Fix))
				await(t, node, "")
			})
		})
	}
}

// A real outage shows that the daemon has looked. It must be the only problem, then and after its repair.
func TestWhatMayBeMeantOrUnusedDegradesNothing(t *testing.T) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		node := start(t, backend, `
			ip link add br-0123456789ab type bridge; ip address add 172.30.0.1/24 dev br-0123456789ab
			iptables -t mangle -N SHIELD; iptables -t mangle -A SHIELD -j DROP
			iptables -t mangle -A FORWARD -d 172.20.10.131 -j SHIELD
			iptables -t mangle -A FORWARD -s 172.20.10.66 -d 172.20.10.128/26 -j DROP
			iptables -t raw -A PREROUTING -i eth0 -p tcp --dport 30080 -j DROP`)
		labtest.Shell(t, node, "nft 'add table ip wall; add chain ip wall out { type filter hook output priority 0; }; add rule ip wall out ip daddr 172.21.0.0/16 drop'"+
			"; nft 'add rule ip wall out ip daddr 172.20.10.128/26 drop'")
		await(t, node, "nftables")
		labtest.Shell(t, node, "nft delete table ip wall")
		await(t, node, "")
	})
}

func TestOurOwnChangesReadNoRules(t *testing.T) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		node := start(t, backend, "")
		labtest.Shell(t, node, "ip link set flannel.1 down")
		await(t, node, "endpoint-route")
		calls := node.Path("calls")
		labtest.Check(t, node.ReplaceTool("iptables-save", fmt.Sprintf(`echo >> %s; exec %s "$@"`, calls, node.RealTool("iptables-save"))))
		// Each state takes a look of its own, and none of them follows a change by another program.
		for _, step := range [][2]string{{strings.ReplaceAll(web, "10.13", "10.7"), ""}, {web, "endpoint-route"}} {
			labtest.Check(t, node.WriteSource("web.toml", step[0]))
			await(t, node, step[1])
		}
		if text, _ := os.ReadFile(calls); len(text) > 0 {
			t.Errorf("iptables-save ran %d times", len(text))
		}
	})
}
