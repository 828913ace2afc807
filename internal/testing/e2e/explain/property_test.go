package explain

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"stillproxy/internal/inspect/explain"
	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first random set-up")
	seedCount = flag.Uint64("seeds", 6, "how many random set-ups to try")
)

const servicesPerSeed, flowsPerSeed = 6, 16

func TestExplainPredictsRealPackets(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		labtest.Check(t,
			c.NodeA.Echo.Serve(8080), c.NodeA.LiftICMPLimits(),
			c.Outside.AddRoute(lab.ServiceRange, c.NodeA.IP), c.Outside.AddRoute(lab.ServiceRange6, c.NodeA.IP6),
			c.Outside.AddRoute(netip.MustParsePrefix("2001:db8::/64"), c.NodeA.IP6))
		outcomes := map[tracer.Outcome]int{}
		for seed := *firstSeed; seed < *firstSeed+*seedCount; seed++ {
			g := generator{c, rand.New(rand.NewPCG(seed, 0)), int(seed%32) * servicesPerSeed}
			setUp := g.setUp()
			var checks sync.WaitGroup
			var again [flowsPerSeed]func()
			for i := range again {
				client, flow := g.flow()
				answer := c.explain(c.NodeA, client, flow, g.IntN(2) == 0)
				for _, path := range answer.Paths {
					outcomes[path.Outcome]++
				}
				alone := func() {
					if err := c.meets(client, flow, answer, 6); err != nil {
						t.Errorf("seed %d, %s to %s: %v\n%+v\n%s", seed, client.Name, flow, err, answer, setUp)
					}
				}
				checks.Go(func() {
					if c.meets(client, flow, answer, 1) != nil {
						again[i] = alone
					}
				})
			}
			checks.Wait()
			// Samples taken all at once can starve each other into time-outs.
			for _, check := range again {
				if check != nil {
					check()
				}
			}
		}
		if t.Log(outcomes); len(outcomes) < 3 {
			t.Errorf("the set-ups are too alike: %v", outcomes)
		}
	})
}

// meets compares outcomes, endpoints, the sources that they see, and shares.
func (c cluster) meets(client *lab.Host, flow lab.Flow, answer explain.Flow, tries int) (err error) {
	if len(answer.Unjudged) > 0 {
		return errors.New("every rule here can be judged")
	}
	want, flows := map[string]float64{}, 2
	for _, path := range answer.Paths {
		key := string(path.Outcome)
		switch to := cmp.Or(path.Endpoint, flow.To); path.Outcome {
		case tracer.Delivered:
			key = fmt.Sprint(c.nameOf(to.Addr()), " ", to.Port(), " ", path.Source)
		case tracer.Dropped, tracer.Unanswered, tracer.Untranslated:
			key = string(lab.Timeout)
		}
		want[key] += path.Share
	}
	if len(want) > 1 {
		flows = 100
	}
	// Waiting less than a second keeps out a second SYN, which would draw again.
	// On a busy machine that makes time-outs of answers, so there are several tries.
	for range tries {
		if _, silence := want[string(lab.Timeout)]; silence {
			flow = flow.Within(700 * time.Millisecond)
		}
		if err = sampleFits(client.Sample(flow, flows), want); err == nil {
			break
		}
	}
	return err
}

func sampleFits(sample lab.Sample, want map[string]float64) error {
	got := map[string]float64{}
	for _, a := range sample {
		key := string(a.Outcome)
		if a.Outcome == lab.Answered {
			key = fmt.Sprint(a.Backend, " ", a.Port, " ", a.Seen)
		}
		got[key] += 1 / float64(len(sample))
	}
	fits := true
	for key := range got {
		fits = fits && want[key] > 0
	}
	for key, share := range want {
		fits = fits && math.Abs(got[key]-share) <= 0.01+3.5*math.Sqrt(math.Abs(share*(1-share))/float64(len(sample)))
	}
	if !fits {
		return fmt.Errorf("packets met %v, explain said %v", got, want)
	}
	return nil
}

// generator makes one set-up. Each has addresses of its own, from first on, so
// that no conntrack entry of an earlier one decides a flow.
type generator struct {
	cluster
	*rand.Rand
	first int
}

func oneOf[T any](g generator, choices ...T) T { return choices[g.IntN(len(choices))] }

func (g generator) setUp() string {
	var services, rules strings.Builder
	for n := g.first + 1; n <= g.first+servicesPerSeed; n++ {
		g.service(&services, n)
	}
	settings := oneOf(g, "", "", "masquerade_all = true", "masquerade_bit = 3", `bridge = "none"`)
	labtest.Check(g.t, g.NodeA.WriteSettings(lab.Ranges+settings))
	g.shell(`for tool in iptables ip6tables; do
		for table in raw mangle nat filter; do $tool -t $table -F; $tool -t $table -X; done
		$tool -P FORWARD ACCEPT
	done
	iptables -t nat -A POSTROUTING -s 172.20.0.0/16 ! -d 172.20.0.0/16 -j MASQUERADE`)
	g.apply(services.String())
	for _, ipv6 := range []bool{false, true} {
		for n := range 4 {
			tool := map[bool]string{false: "iptables", true: "ip6tables"}[ipv6]
			for line := range strings.Lines(g.foreignRules(ipv6, n)) {
				fmt.Fprintln(&rules, tool, strings.TrimSpace(line))
			}
		}
	}
	g.shell(rules.String())
	return settings + "\n" + services.String() + rules.String()
}

func (g generator) service(b *strings.Builder, n int) {
	fmt.Fprintf(b, `[services.s%[1]d]
cluster_ip = ["172.21.1.%[1]d", "fd00:21::%[1]d"]
load_balancer_ips = ["192.0.2.%[1]d", "2001:db8::%[1]d"]
ports = [
  { name = "t", port = 80, target_port = 8080, node_port = %[2]d },
  { name = "u", port = 80, target_port = 8080, node_port = %[2]d, protocol = "udp" },
]
endpoints = [`, n, 30000+n)
	for _, h := range []*lab.Host{g.A1, g.A2, g.B1, g.Master, g.NodeA} {
		if keys := oneOf(g, "weight = 1", "weight = 1", "weight = 3", "backup = true", `state = "draining"`); g.IntN(5) < 2 {
			fmt.Fprintf(b, `{ address = "%s", %s }, { address = "%s", %[2]s }, `, h.IP, keys, h.IP6)
		}
	}
	b.WriteString("]\n")
	for _, key := range []string{
		`external_traffic_policy = "Local"`, `internal_traffic_policy = "Local"`,
		`allow_from = ["172.20.10.66/32", "10.62.66.0/24", "fd00:20::/32"]`,
		`load_balancer_source_ranges = ["10.62.66.0/24", "fd00:20:64::67/128"]`,
	} {
		if g.IntN(4) == 0 {
			fmt.Fprintln(b, key)
		}
	}
}

// foreignRules returns a few lines that stop or turn only a flow's first packet.
func (g generator) foreignRules(ipv6 bool, n int) string {
	address := func(hosts ...*lab.Host) string { return addressOf(oneOf(g, hosts...), ipv6).String() }
	hook := oneOf(g, "INPUT", "FORWARD", "FORWARD", "OUTPUT")
	link := map[string]string{"INPUT": "-i", "FORWARD": oneOf(g, "-i", "-o"), "OUTPUT": "-o"}[hook]
	match := oneOf(g, "",
		oneOf(g, "", "! ")+"-s "+address(g.A1, g.A2, g.Outside),
		oneOf(g, "", "! ")+"-d "+address(g.A1, g.A2, g.B1, g.Master, g.NodeA),
		"-m addrtype "+oneOf(g, "", "! ")+oneOf(g, "--src-type", "--dst-type")+" LOCAL",
		"-m mark --mark "+oneOf(g, "1/1", "0/1", "0x4000/0x4000"),
		"-m connmark --mark "+oneOf(g, "1/1", "0/1"),
		"-m statistic --mode random --probability 0.5",
	) + " -p tcp -m multiport --dports 80,8080,30000:31000 -m conntrack --ctstate NEW"
	where := oneOf(g, "", link+" "+oneOf(g, "docker0", "eth+", "flannel.1", "lo"), "-m conntrack --ctstate DNAT")
	stop := oneOf(g, "DROP", "REJECT --reject-with tcp-reset", "ACCEPT", "RETURN")
	if hook == "FORWARD" && !ipv6 && g.IntN(4) == 0 {
		stop = "REJECT --reject-with icmp-host-prohibited"
	}
	entry, chain := oneOf(g, "PREROUTING", "OUTPUT"), fmt.Sprint("THEIRS", n)
	service := g.serviceAddress(ipv6)
	return oneOf(g,
		fmt.Sprintf("-I %s %s %s -j %s", hook, where, match, stop),
		fmt.Sprintf("-N %s\n-A %[1]s -m limit -j LOG\n-A %[1]s %s -j %s\n-I %s %s -p tcp --syn %s %[1]s", chain, match, stop, hook, where, oneOf(g, "-j", "-g")),
		fmt.Sprintf("-t mangle -A %s %s -j MARK --set-xmark 1/1\n-t mangle -A %[1]s -j CONNMARK --save-mark --mask 1", entry, match),
		fmt.Sprintf("-t mangle -A POSTROUTING %s -j DROP", match),
		fmt.Sprintf("-t raw -A %s -d %s -p tcp -j DROP", entry, service),
		fmt.Sprintf("-t nat -I %s -d %s -p tcp -j DNAT --to-destination %s", entry, service, netip.AddrPortFrom(addressOf(g.A2, ipv6), 9000)),
		fmt.Sprintf("-t nat -I POSTROUTING %s -j MASQUERADE", match),
	)
}

func (g generator) serviceAddress(ipv6 bool) netip.Addr {
	format := map[bool]string{false: "172.21.1.%d", true: "fd00:21::%d"}[ipv6]
	return netip.MustParseAddr(fmt.Sprintf(format, g.first+1+g.IntN(servicesPerSeed)))
}

func (g generator) flow() (*lab.Host, lab.Flow) {
	ipv6, n := g.IntN(3) == 0, g.first+1+g.IntN(servicesPerSeed)
	balancer := netip.MustParseAddr(fmt.Sprintf(map[bool]string{false: "192.0.2.%d", true: "2001:db8::%d"}[ipv6], n))
	client := oneOf(g, g.NodeA, g.A1, g.A2, g.Outside)
	flow := lab.Flow{Network: "tcp", To: oneOf(g,
		netip.AddrPortFrom(g.serviceAddress(ipv6), oneOf[uint16](g, 80, 80, 80, 80, 81)),
		netip.AddrPortFrom(g.serviceAddress(ipv6), 80),
		netip.AddrPortFrom(balancer, 80),
		netip.AddrPortFrom(addressOf(g.NodeA, ipv6), uint16(30000+n)),
	)}
	// Where the host stops its own datagram, the sender gets an error in place of the outcome.
	if client != g.NodeA && g.IntN(4) == 0 {
		flow.Network = "udp"
	}
	return client, flow
}
