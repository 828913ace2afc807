package masters

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

const (
	builtInDNS = lab.Ranges + "[dns]\naddress = ['172.21.0.10', 'fd00:21::10']\nupstream = '10.62.66.1'\n"
	webName    = " web.shop.svc.cluster.local"
	names      = `
[services."kube-system/dns"]
cluster_ip = "172.21.0.10"
ports = [{ port = 53, protocol = "udp", target_port = 7053 }, { port = 53, target_port = 7053 }, { port = 80, target_port = 8080 }]
endpoints = ["172.20.10.131"]

[services."shop/web"]
cluster_ip = ["172.21.1.1", "fd00:21::1"]
ports = [{ name = "http", port = 80, target_port = 8080 }]

[services."shop/db"]
cluster_ip = "None"
ports = [{ name = "sql", port = 9000 }]
endpoints = [{ address = "172.20.10.67", hostname = "db-0" }, "172.20.10.130"]
health_check = { type = "tcp", ` + quickly + ` }

[services."shop/mail"]
external_name = "mail.example.org"
`
)

func startDNS(t *testing.T, node *lab.Host) *lab.Daemon {
	labtest.Check(t, node.WriteSettings(builtInDNS), node.WriteSource("names.toml", names))
	return labtest.Start(t, node)
}

func TestRecords(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab.Lab) {
		serveDNS(t, l.Outside, 53)
		startDNS(t, l.NodeA)
		for query, want := range map[string]string{
			webName:                           "172.21.1.1",
			"AAAA WEB.Shop.svc.cluster.LOCAL": "fd00:21::1",
			"SRV _http._tcp.web.shop.svc.cluster.local": "0 100 80 web.shop.svc.cluster.local.",
			"-x 172.21.1.1":                           "web.shop.svc.cluster.local.",
			"-x fd00:21::1":                           "web.shop.svc.cluster.local.",
			"db.shop.svc.cluster.local":               "172.20.10.130, 172.20.10.67",
			"db-0.db.shop.svc.cluster.local":          "172.20.10.67",
			"-x 172.20.10.67":                         "db-0.db.shop.svc.cluster.local.",
			"SRV _sql._tcp.db.shop.svc.cluster.local": "0 1 9000 172-20-10-130.db.shop.svc.cluster.local., 0 1 9000 db-0.db.shop.svc.cluster.local.",
			"mail.shop.svc.cluster.local":             "10.62.66.1, mail.example.org.",
			"TXT dns-version.cluster.local":           `"1.1.0"`,
			"www.example.org":                         "10.62.66.1",
		} {
			expectDig(t, l.A1, "@172.21.0.10 "+query, want)
		}
		for query, status := range map[string]string{"MX" + webName: "NOERROR", "shop.svc.cluster.local": "NOERROR", "no.shop.svc.cluster.local": "NXDOMAIN"} {
			expectIn(t, labtest.Shell(t, l.A1, "dig -r @172.21.0.10 "+query), "status: "+status, "ANSWER: 0", "SOA", "EDNS: version: 0")
		}

		l.B1.Echo.Stop()
		awaitDig(t, l.A1, "@172.21.0.10 db.shop.svc.cluster.local", "172.20.10.67")

		var endpoints strings.Builder
		for i := range 200 {
			fmt.Fprintf(&endpoints, "'172.20.99.%d',", i+1)
		}
		reload(t, l.NodeA, "[services.many]\ncluster_ip = 'None'\nendpoints = ["+endpoints.String()+"]")
		expectIn(t, labtest.Shell(t, l.A1, "dig -r @172.21.0.10 many.default.svc.cluster.local"), "Truncated, retrying in TCP", "ANSWER: 200")
		file := writeFile(t, l.A1.Path("resolv.conf"), "nameserver 172.21.0.10\nsearch default.svc.cluster.local\n")
		if n := strings.Count(labtest.Shell(t, l.A1, withResolvConf(file, "getent ahostsv4 many")), "STREAM"); n != 200 {
			t.Errorf("libc found %d addresses, want 200", n)
		}
	})
}

func TestHostAndPodsAreAnsweredAndNobodyElse(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab.Lab) {
		serveDNS(t, l.NodeA, 53)
		serveDNS(t, l.Outside, 53)
		startDNS(t, l.NodeA)
		startDNS(t, l.Master)
		labtest.Check(t, l.Outside.AddRoute(lab.ServiceRange, l.NodeA.IP))
		for _, over := range []string{"+notcp", "+tcp"} {
			for _, client := range []*lab.Host{l.A1, l.NodeA, l.Master} {
				expectDig(t, client, "@172.21.0.10 "+over+webName, "172.21.1.1")
				expectDig(t, client, "@fd00:21::10 "+over+webName, "172.21.1.1")
				expectDig(t, client, "@172.21.0.10 "+over+" www.example.org", "10.62.66.1")
			}
			expectDig(t, l.A1, "@10.62.66.223 "+over+" TXT who.example", `"node-a"`)
			expectDig(t, l.A1, "@10.62.66.223 -p 10053 "+over+webName, "172.21.1.1")
			for _, server := range []string{"@172.21.0.10", "@10.62.66.223 -p 10053", "@fd00:62::223 -p 10053"} {
				expectDig(t, l.Outside, server+" +time=1 +tries=1 "+over+webName, "no answer")
			}
		}

		// CentOS's firewall ends like this.
		labtest.Shell(t, l.NodeA, `iptables -w -A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
			iptables -w -A INPUT -i lo -j ACCEPT
			iptables -w -A INPUT -j REJECT --reject-with icmp-host-prohibited`)
		if l.NodeA.Backend == lab.Native {
			// Its accepts follow a new firewall.
			labtest.Stillproxy(t, l.NodeA, "reload")
		}
		expectDig(t, l.A1, "@172.21.0.10"+webName, "172.21.1.1")
		expectDig(t, l.A1, "@172.21.0.10 +tcp"+webName, "172.21.1.1")
	})
}

func TestPort53GoesBackToItsService(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab.Lab) {
		const builtIn, fromService = "172.21.1.1", "172.20.10.131"
		serveDNS(t, l.B2, 7053)
		socket, err := l.A1.Dial("udp", "172.21.0.10:53")
		labtest.Check(t, err, l.NodeA.WriteSettings(builtInDNS), l.NodeA.WriteSource("names.toml", names))
		defer socket.Close()
		expect := func(want string) {
			t.Helper()
			expectDig(t, l.A1, "@172.21.0.10"+webName, want)
			expectDig(t, l.A1, "@172.21.0.10 +tcp"+webName, want)
			labtest.Expect(t, l.A1, lab.TCP("172.21.0.10:80"), "b2")
			labtest.Eventually(t, func() error {
				client := dns.Client{Timeout: 200 * time.Millisecond}
				reply, _, err := client.ExchangeWithConn(new(dns.Msg).SetQuestion(webName[1:]+".", dns.TypeA), &dns.Conn{Conn: socket})
				if err != nil {
					return err
				}
				return same("on a socket that stays open", reply.Answer[0].(*dns.A).A.String(), want)
			})
		}
		labtest.Stillproxy(t, l.NodeA, "apply")
		expect(fromService)
		daemon := labtest.Start(t, l.NodeA)
		expect(builtIn)
		labtest.Check(t, daemon.Stop())
		expect(fromService)

		// The next daemon finds its usual port taken.
		labtest.Start(t, l.NodeA).Kill()
		serveDNS(t, l.NodeA, 10053)
		labtest.Start(t, l.NodeA)
		expect(builtIn)

		for _, step := range [][2]string{{lab.Ranges, fromService}, {builtInDNS, builtIn}} {
			labtest.Check(t, l.NodeA.WriteSettings(step[0]))
			labtest.Stillproxy(t, l.NodeA, "reload")
			expect(step[1])
		}
	})
}

func TestUpstreamThatLeadsBackIsSetAside(t *testing.T) {
	labtest.NeedTools(t, "dnsmasq")
	inLab(t, func(t *testing.T, l *lab.Lab) {
		useResolvConf(t, l.NodeA, "nameserver 127.0.0.1\nnameserver 10.62.66.1\n")
		serveDNS(t, l.Outside, 53)
		startProgram(t, l.NodeA, "dnsmasq", append(dnsmasqOptions, "--server=172.21.0.10")...)
		labtest.Check(t, l.NodeA.WriteSettings(lab.Ranges+"dns.address = '172.21.0.10'"), l.NodeA.WriteSource("names.toml", names))
		daemon := labtest.Start(t, l.NodeA)
		awaitDig(t, l.NodeA, "@127.0.0.1"+webName, "172.21.1.1")
		expectDig(t, l.A1, "@172.21.0.10 www.example.org", "10.62.66.1")
		labtest.Check(t, daemon.WaitLog("hands queries back"))
		if !regexp.MustCompile(`\.\d{6} WARN an upstream DNS server`).MatchString(daemon.Log()) {
			t.Error("the warning did not go through the daemon's log")
		}
	})
}

// dnsmasqOptions keep it from reading or writing any file of the machine's.
var dnsmasqOptions = []string{"--keep-in-foreground", "--conf-file=/dev/null", "--pid-file=", "--no-resolv", "--no-hosts", "--user=root", "--log-facility=-"}

// startProgram runs a server until its host is closed, and returns its process ID.
func startProgram(t testing.TB, h *lab.Host, name string, args ...string) int {
	cmd := h.Command(name, args...)
	labtest.Check(t, cmd.Start())
	go func() { _ = cmd.Wait() }()
	return cmd.Process.Pid
}
