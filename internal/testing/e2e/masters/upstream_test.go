package masters

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestDeadUpstreamShows(t *testing.T) {
	labtest.NeedTools(t, "dnsmasq")
	inLab(t, func(t *testing.T, l *lab.Lab) {
		startProgram(t, l.Outside, "dnsmasq", append(dnsmasqOptions, "--address=/example.org/192.0.2.7", "--address=/#/", "--local-ttl=900")...)
		awaitDig(t, l.NodeA, "@10.62.66.1 example.org", "192.0.2.7")
		daemon := startDNS(t, l.NodeA)
		expectMetrics := func(lines ...string) {
			t.Helper()
			expectIn(t, labtest.Shell(t, l.NodeA, "curl -s --noproxy '*' 127.0.0.1:10249/metrics"), lines...)
		}
		const warning = "10.62.66.1:53, does not answer"
		awaitWarning := func(want bool) {
			t.Helper()
			labtest.Eventually(t, func() error {
				return same("status warns", fmt.Sprint(strings.Contains(fmt.Sprint(report(t, l.NodeA).Warnings), warning)), fmt.Sprint(want))
			})
		}
		expectDig(t, l.A1, "@172.21.0.10 example.org", "192.0.2.7")
		revive := silence(t, l.Outside)
		expectDig(t, l.A2, "@172.21.0.10 +tcp example.org", "192.0.2.7")
		expectDig(t, l.A1, "@172.21.0.10 www.example.org", "")
		awaitWarning(true)
		labtest.Check(t, daemon.WaitLog(warning))
		expectMetrics(`stillproxy_dns_upstream_up{server="10.62.66.1:53"} 0`,
			`stillproxy_dns_queries_total{protocol="udp"} 2`, `stillproxy_dns_queries_total{protocol="tcp"} 1`,
			`stillproxy_dns_responses_total{rcode="NOERROR"} 2`, `stillproxy_dns_responses_total{rcode="SERVFAIL"} 1`,
			`stillproxy_dns_cache_lookups_total{result="hit"} 1`, `stillproxy_dns_cache_lookups_total{result="miss"} 2`)

		revive()
		awaitWarning(false)
		labtest.Check(t, daemon.WaitLog("answers again"))
		expectMetrics(`stillproxy_dns_upstream_up{server="10.62.66.1:53"} 1`)
	})
}

// CoreDNS takes part if it is on PATH.
func TestDNSProbeIgnoresTheEndpointsUpstream(t *testing.T) {
	labtest.NeedTools(t, "dnsmasq")
	inLab(t, func(t *testing.T, l *lab.Lab) {
		silence(t, l.Outside)
		startProgram(t, l.A1, "dnsmasq", append(dnsmasqOptions, "--server=10.62.66.1")...)
		endpoints, want := "'172.20.10.66'", "up"
		if _, err := exec.LookPath("coredns"); err == nil {
			startProgram(t, l.A2, "coredns", "-conf", writeFile(t, l.A2.Path("Corefile"), ". {\nforward . 10.62.66.1\n}\n"))
			endpoints, want = endpoints+", '172.20.10.67'", "up up"
		}
		labtest.Check(t, l.NodeA.WriteSource("dns.toml", `[services.dns]
cluster_ip = "172.21.0.10"
ports = [{ port = 53, protocol = "udp" }]
endpoints = [`+endpoints+`]
health_check = { type = "dns", `+quickly+` }`))
		labtest.Start(t, l.NodeA)
		awaitVerdicts(t, l.NodeA, "dns", want)
	})
}

// Replies to a pod that answers no ARP wait in the kernel, and count against the server's socket.
func TestUnreachablePodHoldsUpNoReplies(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab.Lab) {
		startDNS(t, l.NodeA)
		expectDig(t, l.A1, "@172.21.0.10"+webName, "172.21.1.1")
		labtest.Shell(t, l.A1, `set -- $(ip -4 neigh show dev eth0 | grep '^172.20.10.65 ')
			ip link set eth0 arp off
			ip neigh replace $1 lladdr $3 dev eth0 nud permanent`)
		// The node waits for an ARP reply for minutes, not for 3 s.
		labtest.Shell(t, l.NodeA, "sysctl -qw net.ipv4.neigh.docker0.mcast_solicit=300; ip neigh flush dev docker0")
		socket, err := l.A1.Dial("udp", "172.21.0.10:53")
		labtest.Check(t, err)
		defer socket.Close()
		for range 10 {
			for range 100 {
				labtest.Check(t, (&dns.Conn{Conn: socket}).WriteMsg(new(dns.Msg).SetQuestion(webName[1:]+".", dns.TypeA)))
			}
			if got := dig(l.A2, "@172.21.0.10"+webName); got != "172.21.1.1" {
				t.Fatalf("another pod got %s", got)
			}
		}
	})
}
