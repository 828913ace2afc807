package dns

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"stillproxy/internal/config"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/services"
	"stillproxy/services/tomlfile"
)

const sample = `
[services."shop/web"]
cluster_ip = ["172.21.0.1", "fd00:21::1"]
ports = [{ name = "http", port = 80, target_port = 8080 }, "53/udp"]
endpoints = ["172.20.0.1"]

[services."shop/idle"]
cluster_ip = "172.21.0.2"
ports = [80]

[services."shop/db"]
cluster_ip = "None"
ports = [{ name = "sql", port = 5432 }]
health_check = { type = "tcp" }
endpoints = [
  { address = "172.20.1.1", hostname = "db-0" },
  { address = "fd00:20::1", hostname = "db-0" },
  { address = "172.20.1.2", port = 6432, weight = 3 },
  { address = "172.20.1.3", hostname = "dead" },
  { address = "172.20.1.4", hostname = "off", state = "down" },
  { address = "172.20.1.5", hostname = "spare", backup = true },
]

[services."shop/six"]
cluster_ip = "None"
ports = [{ name = "a", port = 1 }]
endpoints = ["fd00:20:1::"]

[services."shop/empty"]
cluster_ip = "None"

[services."shop/alias"]
external_name = "Web.shop.svc.cluster.local"

[services."shop/lost"]
external_name = "nothing.shop.svc.cluster.local."

[services."shop/ring"]
external_name = "ring.shop.svc.cluster.local"

[services."shop/outside"]
external_name = "www.example.org"
`

func viewOf(t testing.TB, text string) View {
	t.Helper()
	document, problems := tomlfile.Parse("test.toml", []byte(text))
	if len(problems) > 0 {
		t.Fatal(problems)
	}
	return View{
		Settings:      config.DNS{Addresses: []netip.Addr{netip.MustParseAddr("172.21.0.10")}, Domain: "cluster.local", TTL: 5 * time.Second},
		Catalog:       services.NewCatalog(document.Services, services.Cluster{}),
		Failing:       services.Failing{{Namespace: "shop", Name: "db"}: {netip.MustParseAddrPort("172.20.1.3:5432"): true}},
		ServiceRanges: []netip.Prefix{netip.MustParsePrefix("172.21.0.0/16")},
		PodRanges:     []netip.Prefix{netip.MustParsePrefix("172.20.0.0/16")},
	}
}

// data gives the records without their headers, sorted.
func data(records []dns.RR) string {
	var texts []string
	for _, r := range records {
		texts = append(texts, strings.TrimPrefix(r.String(), r.Header().String()))
	}
	slices.Sort(texts)
	return strings.ReplaceAll(strings.Join(texts, ", "), ".shop.svc.cluster.local.", "~")
}

// summary gives a reply's records, or else its status.
func summary(reply *dns.Msg) string {
	switch {
	case reply.Rcode != dns.RcodeSuccess:
		return dns.RcodeToString[reply.Rcode]
	case len(reply.Answer) == 0:
		return "NODATA"
	}
	return data(reply.Answer)
}

func reverse(t *testing.T, ip string) string {
	name, err := dns.ReverseAddr(ip)
	labtest.Check(t, err)
	return name
}

// In these names, ~ stands for .shop.svc.cluster.local.
func TestRecordsFollowKubernetes(t *testing.T) {
	z := newZone(viewOf(t, sample), nil)
	for _, c := range [][3]string{
		{"dns-version.cluster.local.", "TXT", `"1.1.0"`},
		{"web~", "A", "172.21.0.1"},
		{"web~", "AAAA", "fd00:21::1"},
		{"web~", "ANY", "172.21.0.1, fd00:21::1"},
		{"idle~", "A", "172.21.0.2"},
		{"_http._tcp.web~", "SRV", "0 100 80 web~"},
		{"web~", "SRV", "0 100 53 web~, 0 100 80 web~"},
		{"172-20-0-1.web~", "A", "172.20.0.1"},
		{reverse(t, "172.21.0.1"), "PTR", "web~"},
		{reverse(t, "fd00:21::1"), "PTR", "web~"},

		{"db~", "A", "172.20.1.1, 172.20.1.2"},
		{"db~", "AAAA", "fd00:20::1"},
		{"db-0.db~", "A", "172.20.1.1"},
		{"db-0.db~", "AAAA", "fd00:20::1"},
		{"172-20-1-2.db~", "A", "172.20.1.2"},
		{"spare.db~", "A", "172.20.1.5"},
		{"_sql._tcp.db~", "SRV", "0 1 5432 db-0.db~, 0 3 6432 172-20-1-2.db~"},
		{"_a._tcp.six~", "SRV", "0 1 1 fd00-20-1--0.six~"},
		{"fd00-20-1--0.six~", "AAAA", "fd00:20:1::"},
		{reverse(t, "172.20.1.1"), "PTR", "db-0.db~"},
		{reverse(t, "172.20.1.2"), "PTR", "172-20-1-2.db~"},
		{"dead.db~", "A", "NXDOMAIN"},
		{"off.db~", "A", "NXDOMAIN"},
		{"empty~", "A", "NXDOMAIN"},

		{"alias~", "A", "172.21.0.1, web~"},
		{"alias~", "CNAME", "web~"},
		{"lost~", "A", "NXDOMAIN"},
		{"ring~", "A", "SERVFAIL"},
		{"outside~", "CNAME", "www.example.org."},
		{"outside~", "A", "upstream"},

		{"172-20-3-4.shop.pod.cluster.local.", "A", "172.20.3.4"},
		{"10-9-8-7.shop.pod.cluster.local.", "A", "NXDOMAIN"},
		{"cluster.local.", "NS", "ns.dns.cluster.local."},
		{"ns.dns.cluster.local.", "A", "172.21.0.10"},

		{"idle~", "AAAA", "NODATA"},
		{"web~", "MX", "NODATA"},
		{"six~", "A", "NODATA"},
		{"_http._tcp.web~", "A", "NODATA"},
		{"_tcp.web~", "SRV", "NODATA"},
		{"shop.svc.cluster.local.", "A", "NODATA"},
		{"svc.cluster.local.", "A", "NODATA"},
		{"cluster.local.", "A", "NODATA"},
		{"dns-version.cluster.local.", "A", "NODATA"},
		{reverse(t, "172.21.0.1"), "A", "NODATA"},

		{"_udp.web~", "SRV", "NXDOMAIN"},
		{"_http._udp.web~", "SRV", "NXDOMAIN"},
		{"x._http._tcp.web~", "SRV", "NXDOMAIN"},
		{"x.alias~", "A", "NXDOMAIN"},
		{"nothing~", "A", "NXDOMAIN"},
		{"www.example.org~", "A", "NXDOMAIN"},
		{"sho.svc.cluster.local.", "A", "NXDOMAIN"},
		{"web.cluster.local.", "A", "NXDOMAIN"},
		{reverse(t, "172.21.9.9"), "PTR", "NXDOMAIN"},

		{".", "NS", "upstream"},
		{"local.", "A", "upstream"},
		{"mycluster.local.", "A", "upstream"},
		{`web\.cluster.local.`, "A", "upstream"},
		{reverse(t, "10.0.0.1"), "PTR", "upstream"},
		{"21.172.in-addr.arpa.", "PTR", "upstream"},
	} {
		lower := strings.ReplaceAll(c[0], "~", ".shop.svc.cluster.local.")
		for _, name := range []string{lower, strings.ToUpper(lower)} {
			reply, got := new(dns.Msg), "upstream"
			if z.answer(reply, name, dns.StringToType[c[1]]) == "" {
				got = summary(reply)
			}
			if got != c[2] {
				t.Errorf("%s %s: %s, want %s", name, c[1], got, c[2])
			}
			if negative := got == "NODATA" || got == "NXDOMAIN"; negative != (len(reply.Ns) == 1) {
				t.Errorf("%s %s: the authority section is %v", name, c[1], reply.Ns)
			}
			if len(reply.Answer) > 0 && (reply.Answer[0].Header().Name != name || reply.Answer[0].Header().Ttl != 5 || !reply.Authoritative) {
				t.Errorf("%s %s: got %v", name, c[1], reply)
			}
		}
	}
}

func TestSRVAnswerCarriesItsAddresses(t *testing.T) {
	reply := new(dns.Msg)
	newZone(viewOf(t, sample), nil).answer(reply, "_sql._tcp.db.shop.svc.cluster.local.", dns.TypeSRV)
	if got := data(reply.Extra); got != "172.20.1.1, 172.20.1.2, fd00:20::1" {
		t.Errorf("got %s", got)
	}
}

func TestHeadlessServiceKeepsAllWhenAllFail(t *testing.T) {
	view := viewOf(t, headless(2)+"\nports = [80]\nhealth_check = { type = 'tcp' }")
	view.Settings.Domain = "Example.Internal."
	view.Failing = services.Failing{{Namespace: "default", Name: "many"}: {
		netip.MustParseAddrPort("172.20.0.1:80"): true, netip.MustParseAddrPort("172.20.0.2:80"): true,
	}}
	reply := new(dns.Msg)
	newZone(view, nil).answer(reply, "many.default.svc.example.internal.", dns.TypeA)
	if got := summary(reply); got != "172.20.0.1, 172.20.0.2" {
		t.Errorf("got %s", got)
	}
}

// headless defines the service "many".
func headless(endpoints int) string {
	var list strings.Builder
	for i := range endpoints {
		fmt.Fprintf(&list, `"172.20.%d.%d",`, i/250, i%250+1)
	}
	return "[services.many]\ncluster_ip = 'None'\nendpoints = [" + list.String() + "]"
}
