package balancer

import (
	"encoding/json"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"stillproxy/internal/control"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// farm is a Front with four servers, whose outside host sends each service's traffic to one node.
type farm struct {
	*lab.Front
	t *testing.T
}

var farmRanges = []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24"), netip.MustParsePrefix("fd00:192::/64")}

func newFarm(t *testing.T, backend lab.Backend) farm {
	f := farm{labtest.NewFront(t, backend), t}
	for i, name := range []string{"s3", "s4"} {
		_, err := f.AddServer(name, byte(52+i))
		labtest.Check(t, err)
	}
	f.routeTo(f.NodeA)
	return f
}

func (f farm) routeTo(node *lab.Host) {
	labtest.Shell(f.t, f.Outside, fmt.Sprintf("ip route replace %s via %s; ip route replace %s via %s",
		farmRanges[0], node.IP, farmRanges[1], node.IP6))
}

// serve gives a node the service "web", with further keys, and servers such as "50" or "50 weight = 2".
func (f farm) serve(node *lab.Host, keys string, servers ...string) {
	var endpoints []string
	for _, server := range servers {
		n, more, _ := strings.Cut(server, " ")
		for _, subnet := range []string{"10.70.0.", "fd00:70::"} {
			endpoints = append(endpoints, strings.TrimSuffix(fmt.Sprintf("{ address = %q, %s", subnet+n, more), ", ")+" }")
		}
	}
	labtest.Check(f.t, node.WriteSource("web.toml", fmt.Sprintf(`[services.web]
external_ips = ["192.0.2.1", "fd00:192::1"]
ports = [
  { name = "a", port = 80, target_port = 8080 },
  { name = "b", port = 53, target_port = 8053, protocol = "UDP" },
  { name = "c", port = "9000-9001" },
]
endpoints = [%s]
%s`, strings.Join(endpoints, ", "), keys)))
	if len(node.Daemons()) == 0 {
		labtest.Start(f.t, node)
	} else {
		labtest.Stillproxy(f.t, node, "reload")
	}
}

// ask returns who answers each of n clients, or with clients set to 1, one client n times.
func (f farm) ask(flow lab.Flow, clients, n int) (servers []string) {
	f.t.Helper()
	for i := range n {
		answer := f.Outside.Ask(flow.FromClient(i % clients))
		labtest.Check(f.t, answer.Err)
		servers = append(servers, answer.Backend)
	}
	return servers
}

var farmFlows = []lab.Flow{lab.TCP("192.0.2.1:80"), lab.TCP("[fd00:192::1]:80")}

// expectShares checks how many clients s1, s2 and so on have. The plan's and render's tests do so more closely.
func expectShares(t *testing.T, servers []string, weights ...int) {
	t.Helper()
	total := 0
	for _, weight := range weights {
		total += weight
	}
	for i, weight := range weights {
		got := strings.Count(strings.Join(servers, " "), fmt.Sprint("s", i+1))
		if want := float64(len(servers)*weight) / float64(total); math.Abs(float64(got)-want) > want/5 {
			t.Errorf("s%d has %d clients, want about %.0f", i+1, got, want)
		}
	}
}

// expectFewMoved checks the clients of all servers but one that has gone.
func expectFewMoved(t *testing.T, before, after []string, gone string) {
	t.Helper()
	others, moved := 0, 0
	for i := range before {
		if before[i] != gone {
			others++
			if after[i] != before[i] {
				moved++
			}
		}
	}
	if moved > others/10 || slices.Contains(after, gone) {
		t.Errorf("without %s, %d of %d other clients moved: %v", gone, moved, others, after)
	}
}

func expectServers(t *testing.T, what any, got, want []string) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("%v:\n got %v\nwant %v", what, got, want)
	}
}

func TestSourceChoosesAlikeOnEveryNodeAndPort(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		const keys, clients, few = `balance = "source"`, 800, 60
		f := newFarm(t, backend)
		f.serve(f.NodeA, keys, "50", "51 weight = 2", "52", "53 weight = 3")
		f.serve(f.NodeB, keys, "53 weight = 3", "52", "50", "51 weight = 2")
		var first [][]string
		for i, flow := range farmFlows {
			first = append(first, f.ask(flow, clients, clients))
			expectShares(t, first[i], 1, 2, 1, 3)
		}
		f.routeTo(f.NodeB)
		for i, flow := range append(slices.Clone(farmFlows), lab.UDP("192.0.2.1:53"), lab.TCP("[fd00:192::1]:9001")) {
			expectServers(t, flow, f.ask(flow, few, few), first[i%2][:few])
		}
		f.serve(f.NodeB, keys, "50", "51 weight = 2", "52 backup = true", "53 weight = 3")
		for i, flow := range farmFlows {
			expectFewMoved(t, first[i][:2*few], f.ask(flow, 2*few, 2*few), "s3")
		}
		labtest.Stillproxy(t, f.NodeB, "diff")

		// The counts of a server's rules add up, also over the change.
		labtest.Eventually(t, func() error {
			var status struct {
				Services []struct {
					Endpoints []struct {
						Connections int `json:"total_connections"`
					}
				}
			}
			labtest.Check(t, json.Unmarshal([]byte(labtest.Stillproxy(t, f.NodeB, "status", "web", "--json")), &status))
			total := 0
			for _, e := range status.Services[0].Endpoints {
				total += e.Connections
			}
			if total != 8*few {
				return fmt.Errorf("%d connections are counted, want %d", total, 8*few)
			}
			return nil
		})
	})
}

func TestSourceLeavesADeadServerOnly(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		const clients = 100
		f, flow := newFarm(t, backend), farmFlows[0]
		f.serve(f.NodeA, `balance = "source"`, "50", "51", "52")
		before := f.ask(flow, clients, clients)
		f.S1.Echo.Stop()
		// One client alone, who always meets the same server, must get another.
		unlucky := flow.FromClient(slices.Index(before, "s1"))
		labtest.Eventually(t, func() error { return f.Outside.Ask(unlucky).Err })
		expectFewMoved(t, before, f.ask(flow, clients, clients), "s1")
	})
}

func TestAffinityComesBeforeTheBalance(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		const sticky, clients = "session_affinity = \"ClientIP\"\n", 30
		f, flow := newFarm(t, backend), farmFlows[0]
		f.serve(f.NodeA, sticky+`balance = "source"`, "50", "51")
		first := f.ask(flow, clients, clients)
		f.serve(f.NodeA, sticky+`balance = "source"`, "50", "51", "52", "53")
		expectServers(t, "with more servers", f.ask(flow, clients, clients), first)

		f.serve(f.NodeA, sticky+`balance = "round_robin"`, "50", "51", "52", "53")
		first = f.ask(farmFlows[1], 4, 4)
		expectServers(t, "new clients", slices.Sorted(slices.Values(first)), []string{"s1", "s2", "s3", "s4"})
		expectServers(t, "known clients", f.ask(farmFlows[1], 3, 6), slices.Repeat(first[:3], 2))
	})
}

func TestRoundRobinTakesTurnsByWeight(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		const keys = `balance = "round_robin"`
		f := newFarm(t, backend)
		f.serve(f.NodeA, keys, "50", "51", "52")
		for _, flow := range farmFlows {
			got := f.ask(flow, 1, 12)
			expectServers(t, flow, got, slices.Repeat(got[:3], 4))
			expectServers(t, flow, slices.Sorted(slices.Values(got[:3])), []string{"s1", "s2", "s3"})
		}

		f.serve(f.NodeA, keys, "50 weight = 2", "51 weight = 3", "52 weight = 2")
		round := f.ask(farmFlows[0], 1, 7)
		expectServers(t, "a round", slices.Sorted(slices.Values(round)), []string{"s1", "s1", "s2", "s2", "s2", "s3", "s3"})
		if len(slices.Compact(slices.Clone(round))) < 6 {
			t.Errorf("%v comes in bursts", round)
		}
		got := f.ask(farmFlows[0], 1, 3)
		// Legacy iptables makes every rule anew at each write, its counters too.
		if backend != lab.Legacy {
			labtest.Check(t, f.NodeA.WriteSource("other.toml", "[services.other]\nexternal_ips = [\"192.0.2.2\"]\nports = [80]\n"))
			labtest.Stillproxy(t, f.NodeA, "reload")
		}
		expectServers(t, "the next round", append(got, f.ask(farmFlows[0], 1, 4)...), round)
		labtest.Stillproxy(t, f.NodeA, "diff")
	})
}

func TestThousandsOfEndpointsAreBalanced(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		f := newFarm(t, backend)
		// One server answers for them all.
		labtest.Shell(t, f.S1, "ip route add local 10.80.0.0/16 dev lo")
		labtest.Shell(t, f.NodeA, "ip route add 10.80.0.0/16 via 10.70.0.50")
		var endpoints []string
		for i := range 5500 {
			endpoints = append(endpoints, fmt.Sprintf(`"10.80.%d.%d"`, i/250, 1+i%250))
		}
		// 71 endpoints make the longest rules.
		sizes := []int{5000, 5000, 71, 5000, 280}
		write := func() {
			text := ""
			for i, balance := range []string{"source", "round_robin", "source", "random", "source"} {
				text += fmt.Sprintf("[services.s%d]\nexternal_ips = [\"192.0.2.%d\"]\nports = [8080]\nbalance = %q\nendpoints = [%s]\n",
					i, i+1, balance, strings.Join(endpoints[:sizes[i]], ", "))
			}
			text += fmt.Sprintf("[services.sticky]\nexternal_ips = \"192.0.2.9\"\nports = 8080\nsession_affinity = \"ClientIP\"\nendpoints = [%s]",
				strings.Join(endpoints[:300], ", "))
			labtest.Check(t, f.NodeA.WriteSource("large.toml", text))
		}
		write()
		labtest.Start(t, f.NodeA)
		// Conntrack tells where connections went, and would forget one ten seconds after its reset.
		labtest.Shell(t, f.NodeA, "echo 600 > /proc/sys/net/netfilter/nf_conntrack_tcp_timeout_close")
		reached := func(to string) []string {
			return strings.Fields(labtest.Shell(t, f.NodeA, "conntrack -L -d "+to+` 2>/dev/null | grep -o '10\.80\.[0-9.]*' | sort`))
		}
		f.ask(lab.TCP("192.0.2.9:8080"), 1, 5)
		if got := reached("192.0.2.9"); len(got) != 5 || got[0] != got[4] {
			t.Errorf("a client with affinity met %v", got)
		}
		met := make([][]string, len(sizes))
		for i, least := range []int{45, 50, 28, 45, 38} {
			to := fmt.Sprint("192.0.2.", i+1)
			f.ask(lab.TCP(to+":8080"), 50, 50)
			met[i] = reached(to)
			if n := len(slices.Compact(slices.Clone(met[i]))); n < least {
				t.Errorf("50 clients of %s met %d endpoints", to, n)
			}
		}
		labtest.Stillproxy(t, f.NodeA, "diff")
		client := lab.TCP("192.0.2.1:8080").FromClient(1).Source.Addr().String()
		told := f.NodeA.Stillproxy("explain", "192.0.2.1:8080", "--from", client).Stdout
		if got := reached("192.0.2.1 -s " + client); len(got) != 1 || !strings.Contains(told, "sent to "+got[0]+":8080, which balance") {
			t.Errorf("%s met %v, and explain says\n%.1000s", client, got, told)
		}

		// With a tenth of the endpoints new, nearly every rule is written again. No count is lost.
		sizes = []int{5500, 5500, 72, 5500, 330}
		write()
		labtest.Stillproxy(t, f.NodeA, "reload")
		for i, want := range met {
			var report control.Report
			labtest.Check(t, json.Unmarshal([]byte(labtest.Stillproxy(t, f.NodeA, "status", fmt.Sprint("s", i), "--json")), &report))
			var got []string
			for _, e := range report.Services[0].Endpoints {
				got = append(got, slices.Repeat([]string{e.IP.String()}, int(*e.TotalConnections))...)
			}
			expectServers(t, fmt.Sprint("the counts of s", i), slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want)))
		}
	})
}

func TestAKernelThatCannotHashStillServes(t *testing.T) {
	labtest.EachVariant(t, func(t *testing.T, backend lab.Backend) {
		f := newFarm(t, backend)
		// iptables looks for a match that does not exist, and fails as it does without the module.
		labtest.Check(t, f.NodeA.ReplaceTool("iptables-restore", `sed 's/-m bpf/-m bpfx/' | "$REAL" "$@"`))
		f.serve(f.NodeA, `balance = "source"`, "50", "51")
		labtest.Expect(t, f.Outside, farmFlows[0], "s1 s2")
		expectServers(t, "IPv6", f.ask(farmFlows[1], 20, 20), f.ask(farmFlows[1], 20, 20))
		_, err := f.NodeA.Daemon().WaitState("degraded")
		labtest.Check(t, err)
		if status := f.NodeA.Stillproxy("status").Stdout; !strings.Contains(status, "xt_bpf") {
			t.Errorf("status does not name the module:\n%s", status)
		}
	})
}
