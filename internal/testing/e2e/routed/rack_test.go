package routed

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

var flows = []lab.Flow{lab.TCP(vip + ":80"), lab.TCP("[" + vip6 + "]:80")}

// rack is examples/bgp: three nodes and two servers behind a router that runs BIRD, and a client beyond it.
type rack struct {
	router, client *lab.Host
	nodes          []*lab.Host
}

func example(name string) string { return labtest.Root("examples", "bgp", name) }

func read(t testing.TB, name string) string {
	text, err := os.ReadFile(example(name))
	labtest.Check(t, err)
	return string(text)
}

func runBIRD(t testing.TB, h *lab.Host, file string) {
	labtest.Check(t, h.Command("bird", "-f", "-c", example(file), "-s", h.Path("bird.ctl")).Start())
}

// newRack leaves the nodes' routing daemons to the caller. keys are added to the example's service.
func newRack(t testing.TB, backend lab.Backend, keys string) *rack {
	labtest.NeedTools(t, "bird")
	l := labtest.New(t, lab.Options{Backend: backend})
	r := &rack{router: l.Outside, client: labtest.NewHost(t, backend), nodes: []*lab.Host{l.NodeA, l.NodeB, l.Master}}
	for _, n := range []byte{50, 51} {
		_, err := l.AddHost(fmt.Sprint("server", n), n)
		labtest.Check(t, err)
	}
	prefix := netip.MustParsePrefix
	labtest.Check(t,
		r.router.AddBridge("wan", prefix("10.99.0.1/24"), prefix("fd00:99::1/64")),
		r.router.Plug(r.client, "wan", 1500, prefix("10.99.0.2/24"), prefix("fd00:99::2/64")),
		r.router.SetSysctls("net.ipv4.ip_forward=1", "net.ipv6.conf.all.forwarding=1",
			"net.ipv4.fib_multipath_hash_policy=1", "net.ipv6.fib_multipath_hash_policy=1"),
		r.router.Run("ip", "route", "del", lab.ExternalRange.String()),
	)
	labtest.Shell(t, r.client, "ip route replace default via 10.99.0.1; ip route replace default via fd00:99::1")
	runBIRD(t, r.router, "router-bird.conf")
	for _, node := range r.nodes {
		labtest.Check(t, node.WriteSettings(read(t, "stillproxy.toml")), node.WriteSource("web.toml", read(t, "services.d/web.toml")+keys))
		labtest.Start(t, node)
	}
	return r
}

// awaitCarriers waits until new connections all work, and pass through exactly these nodes.
func (r *rack) awaitCarriers(t testing.TB, flows []lab.Flow, nodes ...*lab.Host) {
	t.Helper()
	for _, flow := range flows {
		labtest.Eventually(t, func() error {
			seen := map[netip.Addr]bool{}
			for _, answer := range r.client.Sample(flow.Within(2*time.Second), 60) {
				if answer.Err != nil {
					return answer.Err
				}
				seen[answer.Seen] = true
			}
			if len(seen) != len(nodes) || slices.ContainsFunc(nodes, func(n *lab.Host) bool { return !seen[n.IP] && !seen[n.IP6] }) {
				return fmt.Errorf("%s passes through %v, want %d nodes", flow, seen, len(nodes))
			}
			return nil
		})
	}
}

func (r *rack) maintain(t testing.TB, node *lab.Host) {
	labtest.Check(t, node.WriteSettings(fmt.Sprintf("maintenance = [%q]\n", node.Name)+read(t, "stillproxy.toml")))
	labtest.Stillproxy(t, node, "reload")
}

// preferOthers gives a node a service that it cannot serve, which the router must learn from the metric.
func (r *rack) preferOthers(t *testing.T, flows []lab.Flow) {
	t.Helper()
	local := strings.NewReplacer("web", "local", "port = 80,", "port = 81,").Replace(web) + `external_traffic_policy = "Local"`
	labtest.Check(t, r.nodes[1].WriteSource("local.toml", local))
	r.awaitCarriers(t, flows, r.nodes[0], r.nodes[2])
	labtest.Check(t, r.nodes[1].RemoveSource("local.toml"))
	r.awaitCarriers(t, flows, r.nodes...)
}

func TestThreeNodesShareAnAddressAndOneIsDrained(t *testing.T) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		r := newRack(t, backend, "")
		for _, node := range r.nodes {
			runBIRD(t, node, "bird.conf")
		}
		r.awaitCarriers(t, flows, r.nodes...)
		r.preferOthers(t, flows)

		// These leave entries on the node, which no packet will ever close.
		for range 30 {
			labtest.Check(t, labtest.Hold(t, r.client, flows[0]).Ask().Err)
		}
		streams := []*lab.Traffic{r.client.StartTraffic(flows[0], 20*time.Millisecond), r.client.StartTraffic(flows[1], 20*time.Millisecond)}
		leaving := r.nodes[0]
		r.maintain(t, leaving)
		labtest.Eventually(t, func() error {
			routes := labtest.Shell(t, r.router, "ip route show "+vip+"; ip -6 route show "+vip6)
			if strings.Count(routes, "nexthop") != 4 {
				return fmt.Errorf("the router has:\n%s", routes)
			}
			return nil
		})
		changed := time.Now()
		labtest.Stillproxy(t, leaving, "drained", leaving.Name, "--wait", "1m")
		labtest.Shell(t, leaving, "ip link set eth0 down")
		r.awaitCarriers(t, flows, r.nodes[1:]...)
		for _, stream := range streams {
			// The one connection that is open at the very moment of the change may be moved, and so end.
			tally := stream.Stop()
			if f := tally.Failures; tally.Answered == 0 || len(f) > 1 || len(f) == 1 && f[0].Began.After(changed) {
				t.Errorf("%d were answered, and these failed: %v", tally.Answered, f)
			}
		}
	})
}

// BenchmarkPathChange counts the open connections that end when one of three nodes is withdrawn.
func BenchmarkPathChange(b *testing.B) {
	for _, balance := range []string{"random", "source"} {
		b.Run(balance, func(b *testing.B) {
			r := newRack(b, lab.NFT, fmt.Sprintf("balance = %q\n", balance))
			for _, node := range r.nodes {
				runBIRD(b, node, "bird.conf")
			}
			r.awaitCarriers(b, flows, r.nodes...)
			open := map[*lab.Conn]string{}
			for range 300 {
				conn := labtest.Hold(b, r.client, flows[0].Within(2*time.Second))
				open[conn] = conn.Ask().Seen.String()
			}
			r.maintain(b, r.nodes[0])
			r.awaitCarriers(b, flows, r.nodes[1:]...)
			counts, outcomes := map[string]float64{}, make(chan string)
			for conn, node := range open {
				go func() { outcomes <- node + "-" + string(conn.Ask().Outcome) }()
			}
			for range open {
				counts[<-outcomes]++
			}
			for name, count := range counts {
				b.ReportMetric(count, name)
			}
		})
	}
}
