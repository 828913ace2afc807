package packets

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/miekg/dns"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// allowBasics is what any firewall on a node lets in: replies, loopback, ICMP and the overlay.
const allowBasics = `
	-A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
	-A INPUT -i lo -j ACCEPT
	-A INPUT -p 58 -j ACCEPT
	-A INPUT -p udp --dport 8472 -j ACCEPT`

func TestServicesPassAFirewallThatDrops(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.iptables(c.NodeA, allowBasics+"\n-P INPUT DROP\n-P FORWARD DROP")
		c.expectOnlyServicesPass("timeout")
	})
}

func TestServicesPassCentOSsFinalReject(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.iptables(c.NodeA, allowBasics)
		c.shell(c.NodeA, `for chain in INPUT FORWARD; do
			iptables -A $chain -j REJECT --reject-with icmp-host-prohibited
			ip6tables -A $chain -j REJECT --reject-with icmp6-adm-prohibited
		done`)
		labtest.Check(t, c.NodeA.LiftICMPLimits())
		c.expectOnlyServicesPass("unreachable")
	})
}

func (c cluster) expectOnlyServicesPass(blocked string) {
	c.routeFromOutside()
	labtest.Check(c.t, c.NodeA.Echo.Serve(8080))
	c.shell(c.NodeA, `
		published="-t nat -A PREROUTING -m addrtype --dst-type LOCAL -p tcp --dport 5080 -j DNAT --to"
		iptables $published 172.20.10.67:8080
		ip6tables $published [fd00:20:64::67]:8080`)
	c.set(c.NodeA, "[dns]\naddress = \"172.21.0.10\"\nupstream = \"10.62.66.1\"")
	c.serve(c.NodeA, web("$a2, $b1")+plain(2, "$node-a")+`
		[services.edge]
		cluster_ip = [$3]
		load_balancer_ips = [$x3]
		ports = [{ port = 80, target_port = 8080, node_port = 30083 }]
		external_traffic_policy = "Local"
		health_check_node_port = 32000
		endpoints = [$a2]`)
	c.expect(
		path{c.A1, "$1:80", "a2:8080/kept b1:8080/kept"},
		path{c.A1, "$1:80/udp", "a2:8080/kept b1:8080/kept"},
		path{c.A2, "$1:80", "a2:8080/rewritten b1:8080/kept"},
		path{c.NodeA, "$1:80", "a2 b1"},
		path{c.Outside, "$x1:80", "a2 b1"},
		path{c.Outside, "$node-a:30080", "a2 b1"},
		path{c.Outside, "$node-a:30080/udp", "a2 b1"},
		path{c.Outside, "$node-a:30083", "a2:8080/kept"},
		path{c.Outside, "$x3:80", "a2:8080/kept"},
		path{c.A1, "$2:8080", "node-a"},
		path{c.A1, "$9:80", "refused"},

		path{c.Outside, "$node-a:8080", blocked},
		path{c.Outside, "$a2:8080", blocked},
		path{c.Outside, "$node-a:5080", blocked}, // a port published as Docker does it
		path{c.A1, "$b1:8080", blocked},
	)
	for _, f := range c.to("$node-a:32000") {
		labtest.Eventually(c.t, func() error { return getOK(c.Outside, f) })
	}
	for _, network := range []string{"udp", "tcp"} {
		labtest.Eventually(c.t, func() error { return resolves(c.A1, network, "web.default.svc.cluster.local.", "172.21.1.1") })
	}
}

func getOK(client *lab.Host, f lab.Flow) error {
	web := http.Client{Timeout: 5 * time.Second, Transport: &http.Transport{DialContext: client.DialContext, DisableKeepAlives: true}}
	response, err := web.Get("http://" + f.To.String())
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", f, response.Status)
	}
	return nil
}

func resolves(client *lab.Host, network, name, want string) error {
	conn, err := client.Dial(network, "172.21.0.10:53")
	if err != nil {
		return err
	}
	defer conn.Close()
	reply, _, err := new(dns.Client).ExchangeWithConn(new(dns.Msg).SetQuestion(name, dns.TypeA), &dns.Conn{Conn: conn})
	if err == nil && (len(reply.Answer) != 1 || dns.Field(reply.Answer[0], 1) != want) {
		return fmt.Errorf("%s over %s: got %s", name, network, reply)
	}
	return err
}

func TestDropByDockerUserOrNetworkPolicyWins(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.iptables(c.NodeA, `
			-N DOCKER-USER
			-A DOCKER-USER -p tcp --dport 8443 -j DROP
			-A FORWARD -j DOCKER-USER
			-N POLICY
			-A POLICY -p tcp --dport 9000 -j DROP
			-A FORWARD -j POLICY
			-A FORWARD -j REJECT`)
		c.serve(c.NodeA, `
			[services.web]
			cluster_ip = [$1]
			ports = [8080, { port = 8443, node_port = 30443 }, 9000, 9001]
			endpoints = [$a2, $b1]`)
		c.iptables(c.NodeA, `
			-N LATE-POLICY
			-A LATE-POLICY -p tcp --dport 9001 -j DROP
			-I FORWARD -j LATE-POLICY`)
		labtest.Stillproxy(t, c.NodeA, "reload")
		c.expect(
			path{c.A1, "$1:8080", "a2 b1"},
			path{c.A1, "$1:8443", "timeout"},
			path{c.Outside, "$node-a:30443", "timeout"},
			path{c.A1, "$1:9000", "timeout"},
			path{c.A1, "$1:9001", "timeout"},
		)
	})
}
