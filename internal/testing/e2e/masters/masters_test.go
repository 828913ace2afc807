package masters

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"stillproxy/internal/testing/fixtures"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

const checkEverything = `
cluster_cidr = "172.20.0.0/16"
[overrides."*/*"]
health_check = { type = "tcp", ` + quickly + ` }
`

// playOpenShift turns node-b and the master into masters with an API and DNS,
// and two pods into web servers.
func playOpenShift(t *testing.T, l *lab.Lab) {
	for _, master := range []*lab.Host{l.NodeB, l.Master} {
		master.Echo.Stop()
		serveHTTP(t, master, 8443, true, saysName(master))
		serveDNS(t, master, 8053)
	}
	for _, pod := range []*lab.Host{l.A2, l.B1} {
		pod.Echo.Stop()
		serveHTTP(t, pod, 8080, false, saysName(pod))
	}
}

// mastersSeen returns who answers 30 new flows to each port of the service address.
func mastersSeen(h *lab.Host) string {
	api, _ := h.Shell(`curl -sk --noproxy '*' -m 10 --fail-early -H 'Connection: close' 'https://172.30.0.1/[1-30]'`)
	names := strings.Repeat(" who.example. TXT", 30)
	return distinct(api) + " | " + dig(h, "@172.30.0.1"+names) + " | " + dig(h, "@172.30.0.1 +tcp"+names)
}

const bothMasters = `master, node-b | "master", "node-b" | "master", "node-b"`

func TestServiceAddressOutlivesAMaster(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab.Lab) {
		playOpenShift(t, l)
		labtest.Check(t, l.NodeA.WriteSettings(checkEverything), l.NodeA.CopySource(fixtures.Path("etcd2/openshift-3.1.json")))
		labtest.Start(t, l.NodeA)
		for _, client := range []*lab.Host{l.A1, l.NodeA} {
			labtest.Eventually(t, func() error { return same(client.Name, mastersSeen(client), bothMasters) })
		}

		socket, err := l.A1.Dial("udp", "172.30.0.1:53")
		labtest.Check(t, err)
		defer socket.Close()
		var answered string
		ask := func() error {
			client := dns.Client{Timeout: 200 * time.Millisecond}
			reply, _, err := client.ExchangeWithConn(new(dns.Msg).SetQuestion("who.example.", dns.TypeTXT), &dns.Conn{Conn: socket})
			if err == nil {
				answered = reply.Answer[0].(*dns.TXT).Txt[0]
			}
			return err
		}
		labtest.Eventually(t, ask)
		dead := answered
		revive := silence(t, l.Host(dead))
		labtest.Eventually(t, ask)
		if answered == dead {
			t.Fatalf("%s still answers", dead)
		}
		labtest.Check(t, same("the survivor", mastersSeen(l.A1), fmt.Sprintf("%s | %[1]q | %[1]q", answered)))

		revive()
		labtest.Eventually(t, func() error { return same("after the revival", mastersSeen(l.A1), bothMasters) })
	})
}

// expectSinatra looks a short name up through libc, with the example's resolv.conf.
func expectSinatra(t *testing.T, l *lab.Lab) {
	t.Helper()
	file := labtest.Root("examples", "masters", "resolv.conf")
	labtest.Eventually(t, func() error {
		page, _ := l.A1.Shell(withResolvConf(file, "curl -s --noproxy '*' -m 2 http://sinatra:8080"))
		return same("the page", page, "a2\n")
	})
	expectIn(t, labtest.Shell(t, l.A1, withResolvConf(file, "getent ahostsv4 kubernetes.default")), "172.30.0.1 ")
	expectIn(t, labtest.Shell(t, l.A1, withResolvConf(file, "getent hosts 172.30.44.9")), " sinatra.demo.svc.cluster.local")
}

func TestNamesResolveWithBothMastersDown(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab.Lab) {
		playOpenShift(t, l)
		settings := checkEverything + "[dns]\naddress = '172.30.0.1'\nupstream = ['10.62.66.254:8053', '10.62.66.224:8053']"
		labtest.Check(t, l.NodeA.WriteSettings(settings), l.NodeA.CopySource(fixtures.Path("etcd2/openshift-3.1.json")))
		silence(t, l.Master)
		silence(t, l.NodeB)
		labtest.Start(t, l.NodeA)
		awaitVerdicts(t, l.NodeA, "default/kubernetes", "down down")
		expectSinatra(t, l)
	})
}

// useResolvConf gives a host's stillproxy a resolv.conf of its own.
func useResolvConf(t *testing.T, h *lab.Host, text string) {
	script := withResolvConf(writeFile(t, h.Path("resolv.conf"), text), fmt.Sprintf(`%q "$@"`, labtest.Binary(t)))
	labtest.Check(t, lab.WriteProgram(h.Path("wrapped"), []byte("#!/bin/sh\n"+script+"\n")))
	h.UseBinary(h.Path("wrapped"))
}

func TestExample(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab.Lab) {
		playOpenShift(t, l)
		serveDNS(t, l.Outside, 53)
		for _, node := range l.Nodes() {
			// The server's own address comes first, as on a host that resolves service names too.
			useResolvConf(t, node, "nameserver 172.30.0.1\nnameserver 10.62.66.1\n")
			labtest.Check(t, node.CopyConfig(labtest.Root("examples", "masters")))
			labtest.Start(t, node)
		}
		expectIn(t, labtest.Stillproxy(t, l.Master, "nodes", "--wait", "60s"), "3 of 3 ok")
		for _, client := range []*lab.Host{l.A1, l.B2, l.NodeA, l.Master} {
			expectDig(t, client, "@172.30.0.1 sinatra.demo.svc.cluster.local", "172.30.44.9")
			expectDig(t, client, "@172.30.0.1 www.example.org", "10.62.66.1")
		}
		silence(t, l.NodeB)
		awaitVerdicts(t, l.NodeA, "default/kubernetes", "down up")
		labtest.Eventually(t, func() error { return same("the survivor", mastersSeen(l.A1), `master | "outside" | "outside"`) })
		expectSinatra(t, l)
	})
}
