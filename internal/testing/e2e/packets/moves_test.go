package packets

import (
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// An NFS client connects again from the same port.
func TestUnansweredHandshakeLeavesItsEndpoint(t *testing.T) {
	const check = `health_check = { type = "tcp", interval = "200ms", timeout = "2s", fall = 1 }`
	for name, c := range map[string]struct{ before, after string }{
		"removed":        {web("$b1"), web("$b2")},
		"dead":           {web("$b1"), web("$b1, $b2{backup = true}") + check},
		"not yet served": {plain(2, "$b2"), web("$b2")},
	} {
		t.Run(name, func(t *testing.T) {
			before, after := c.before, c.after
			eachCluster(t, func(t *testing.T, c cluster) {
				c.iptables(c.NodeA, "-A FORWARD -m conntrack ! --ctstate DNAT -p tcp --dport 80 -j ACCEPT")
				labtest.Check(t, c.B1.Echo.Silence())
				c.serve(c.NodeA, before)
				flows := c.to("$x1:80")
				for i := range flows {
					flows[i] = flows[i].FromPort(871)
					if got := c.A1.Ask(flows[i].Within(300 * time.Millisecond)); got.Outcome != lab.Timeout {
						t.Fatalf("%s: got %s before the change", flows[i], got)
					}
				}
				c.change(c.NodeA, after)
				for _, f := range flows {
					labtest.Eventually(t, func() error { return c.A1.Ask(f.Within(time.Second)).Err })
				}
			})
		})
	}
}

func TestNarrowerSourcesEndAUDPClient(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.routeFromOutside()
		const pods = `["172.20.0.0/16", "fd00:20::/32"]`
		service := web("$b1") + "load_balancer_ips = [$x2]\n"
		c.serve(c.NodeA, service)
		hold := func(client *lab.Host, target string) held {
			h := held{t, map[string]*lab.Conn{}}
			for _, f := range c.to(target) {
				h.conns[client.Name+" to "+f.String()] = labtest.Hold(t, client, f)
			}
			h.expect("at first", "b1")
			return h
		}
		balancer, nodePort := hold(c.Outside, "$x2:80/udp"), hold(c.Outside, "$node-a:30080/udp")
		pod, host, tcp := hold(c.A1, "$x2:80/udp"), hold(c.NodeA, "$1:80/udp"), hold(c.Outside, "$x2:80")

		c.change(c.NodeA, service+"load_balancer_source_ranges = "+pods)
		balancer.expectNoAnswer("outside the source ranges")
		nodePort.expect("beside the source ranges", "b1")

		c.change(c.NodeA, service+"allow_from = "+pods)
		nodePort.expectNoAnswer("outside allow_from")
		for _, goesOn := range []held{pod, host, tcp} {
			goesOn.expect("in the end", "b1")
		}
	})
}

func TestVeryManyClientsMoveBesideTheLoop(t *testing.T) {
	const ports, sources = 25_000, 2
	t.Parallel()
	labtest.NeedTools(t, "conntrack")
	c := cluster{labtest.New(t, lab.Options{Backend: lab.NFT}), t}
	service := func(endpoint string) string {
		return fmt.Sprintf("[services.log]\ncluster_ip = '172.21.1.1'\nports = '1001-%d/udp'\nendpoints = '%s'\n", 1000+ports, endpoint)
	}
	labtest.Check(t, c.B1.Echo.Silence())
	daemon := c.serve(c.NodeA, service("172.20.10.130"))
	labtest.Check(t, c.NodeA.SetSysctls("net.netfilter.nf_conntrack_udp_timeout=600"))
	for range sources {
		client, err := c.NodeA.ListenPacket("udp4", ":0")
		labtest.Check(t, err)
		defer client.Close()
		for port := range ports {
			_, err := client.WriteTo(nil, &net.UDPAddr{IP: net.IPv4(172, 21, 1, 1), Port: 1001 + port})
			labtest.Check(t, err)
		}
	}
	c.change(c.NodeA, service("172.20.10.131"))
	if left := c.shell(c.NodeA, "conntrack -L -p udp --reply-src 172.20.10.130 2>/dev/null | wc -l"); strings.TrimSpace(left) != "0" {
		t.Errorf("%s connections are left", left)
	}
	labtest.Check(t, daemon.WaitLog(fmt.Sprintf("flows_moved=%d", ports*sources)))
	if log := daemon.Log(); strings.LastIndex(log, "synced") > strings.LastIndex(log, "flows_moved") {
		t.Errorf("the sync waited for conntrack:\n%s", log)
	}
}
