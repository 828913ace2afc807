package tomlfile

import (
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"stillproxy/services"
)

const shop = `# The shop.
[services.nc-service]
cluster_ip = "172.21.145.28"
ports = [{ port = 5000, target_port = 9000 }]
endpoints = ["172.20.10.130"]

[services."shop/web"]
cluster_ip = ["172.21.1.1", "fd00:21::1"]
ports = [{ name = "http", port = 80, target_port = 8080, node_port = 30080 }, "53/udp", "10000-10100/udp"]
endpoints = [
  "172.20.10.66",
  { address = "172.20.10.130", node = "node-b", hostname = "b", weight = 3 },
  { address = "172.20.10.131", backup = true, state = "draining", ports = { http = 81 } },
]
health_check = { type = "http", port = 8, path = "/healthz", interval = "2s", timeout = 0.5, fall = 4, rise = 5 }
external_ips = ["192.0.2.1"]
load_balancer_ips = ["192.0.2.2"]
load_balancer_source_ranges = ["10.0.0.0/8"]
allow_from = ["10.1.0.0/16"]
health_check_node_port = 30081
external_traffic_policy = "Local"
internal_traffic_policy = "Local"
session_affinity = "ClientIP"
session_affinity_timeout = "90s"

[cluster]
service_cidr = "172.21.0.0/16"
nodes = ["10.62.66.223", { name = "node-b", address = "10.62.66.224" }]
`

var ip = netip.MustParseAddr

func mustParse(t testing.TB, text string) *services.Document {
	t.Helper()
	document, problems := Parse("a.toml", []byte(text))
	if len(problems) > 0 {
		t.Fatalf("problems %v in:\n%.2000s", problems, text)
	}
	return document
}

func revision(list []*services.Service) string {
	return services.NewCatalog(slices.Clone(list), services.Cluster{}).Revision()
}

func TestEveryKeyIsRead(t *testing.T) {
	document := mustParse(t, shop)
	got := *document.Services[1]
	for key, want := range map[services.Key]int{"": 7, services.KeyClusterIP: 8, services.KeyEndpoints: 10, services.KeyHealthCheck: 15, services.KeyAffinityTimeout: 24} {
		if file, line := got.Origin.At(key); file != "a.toml" || line != want {
			t.Errorf("%q is at %s:%d, want line %d", key, file, line, want)
		}
	}
	got.Origin = services.Origin{}
	want := services.Service{
		Name:       services.Name{Namespace: "shop", Name: "web"},
		ClusterIPs: []netip.Addr{ip("172.21.1.1"), ip("fd00:21::1")},
		Ports: []services.Port{
			{Name: "http", Port: 80, TargetPort: 8080, NodePort: 30080},
			{Protocol: services.UDP, Port: 53},
			{Protocol: services.UDP, Port: 10000, EndPort: 10100},
		},
		Endpoints: []services.Endpoint{
			{Address: ip("172.20.10.66")},
			{Address: ip("172.20.10.130"), Node: "node-b", Hostname: "b", Weight: 3},
			{Address: ip("172.20.10.131"), Backup: true, State: services.Draining, Ports: map[string]uint16{"http": 81}},
		},
		HealthCheck:              &services.HealthCheck{Type: services.ProbeHTTP, Port: 8, Path: "/healthz", Interval: 2 * time.Second, Timeout: time.Second / 2, Fall: 4, Rise: 5},
		ExternalIPs:              []netip.Addr{ip("192.0.2.1")},
		LoadBalancerIPs:          []netip.Addr{ip("192.0.2.2")},
		LoadBalancerSourceRanges: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")},
		AllowFrom:                []netip.Prefix{netip.MustParsePrefix("10.1.0.0/16")},
		HealthCheckNodePort:      30081,
		ExternalPolicy:           services.PolicyLocal,
		InternalPolicy:           services.PolicyLocal,
		Affinity:                 services.AffinityClientIP,
		AffinityTimeout:          90 * time.Second,
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
	if got, want := fmt.Sprint(document.Cluster), "{[172.21.0.0/16] [{ 10.62.66.223 invalid IP } {node-b 10.62.66.224 invalid IP }] [] 0}"; got != want {
		t.Errorf("cluster %s, want %s", got, want)
	}
}

// web returns a service with the lines from line 2 on, and whatever else it needs.
func web(lines string) string {
	text := "[services.web]\n"
	var needed string
	if !strings.HasPrefix(strings.ToLower(strings.TrimLeft(lines, `"'`)), "cluster") {
		needed += "cluster_ip = \"10.0.0.1\"\n"
	}
	if !strings.HasPrefix(lines, "port") && !strings.Contains(lines, "\nports") && !strings.Contains(lines, "web.ports") {
		needed += "ports = [80]\n"
	}
	if strings.HasPrefix(lines, "[") {
		return text + needed + lines
	}
	return text + lines + "\n" + needed
}

func TestSpellingsMeanTheSame(t *testing.T) {
	for _, spellings := range [][]string{
		{`ports = [80]`, `ports = 80`, `ports = "80"`, `ports = [" 80 / TCP "]`, `ports = { port = "80", protocol = "Tcp", target_port = 80 }`, "[[services.web.ports]]\nport = 80", `ports = "80-80"`},
		{`ports = "1-9/udp"`, `ports = { port = "1 - 9", protocol = "UDP" }`, `ports = [{ port = "1-9/udp" }]`},
		{`cluster_ip = "10.0.0.1"`, `Cluster_IP = [" 10.0.0.1\t"]`, `'cluster_ip' = '''10.0.0.1'''`, `"cluster_\u0069p" = "10.0.0.1"`},
		{`cluster_ip = "None"`, `cluster_ip = ["none "]`},
		{`endpoints = "10.1.0.1:81"`, `endpoints = { address = "10.1.0.1", port = "81", weight = "1", state = "READY", backup = false }`, `endpoints = [{ address = "10.1.0.1:81" }]`},
		{`endpoints = "fd00::1"`, `endpoints = "[FD00:0::1]"`, `endpoints = "[fd00::1]:80"`},
		{`allow_from = "10.1.0.1"`, `allow_from = ["10.1.0.1/32"]`},
		{`allow_from = "10.1.0.0/16"`, `allow_from = "10.1.2.3/16"`},
		{"session_affinity = 'clientip'\nsession_affinity_timeout = 90", "session_affinity = 'ClientIP'\nsession_affinity_timeout = '1M 30S'", "session_affinity = 'ClientIP'\nsession_affinity_timeout = '90'"},
		{`source_address = "client"`, `Source_Address = " Client "`},
		{`source_address = "10.2.0.1"`, `source_address = ["10.2.0.1", "10.2.0.1"]`},
		{`source_address = ["10.2.0.1", "fd00::1"]`, `source_address = ["FD00::1", "10.2.0.1"]`},
		{``, `source_address = "NODE"`, `balance = "Random"`},
		{`health_check = {}`, `health_check.type = "TCP"`, "[services.web.health_check]\ninterval = 1.0"},
		{``, `health_check = false`, `endpoints = []`, `health_check_node_port = 0`, `external_traffic_policy = "cluster"`},
	} {
		want := revision(mustParse(t, web(spellings[0])).Services)
		for _, other := range spellings[1:] {
			if revision(mustParse(t, web(other)).Services) != want {
				t.Errorf("%s differs from %s", other, spellings[0])
			}
		}
	}
}

func TestWaysOfSavingGiveTheSameRevisionAndLines(t *testing.T) {
	wide := []byte{0xff, 0xfe}
	for _, unit := range utf16.Encode([]rune(strings.ReplaceAll(shop, "\n", "\r\n"))) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	want := mustParse(t, shop)
	for name, text := range map[string]string{
		"byte order mark":   "\ufeff" + shop,
		"CRLF":              strings.ReplaceAll(shop, "\n", "\r\n"),
		"UTF-16":            string(wide),
		"no final newline":  strings.TrimSpace(shop),
		"spaces":            strings.ReplaceAll(shop, "\n", " \t\n  "),
		"accents, comments": strings.ReplaceAll(shop, "\n", " # Zoë's “café” [x] = {\n"),
		"Latin-1 comment":   strings.Replace(shop, "shop.", "caf\xe9", 1),
		"blank lines":       shop + "\n\n \n",
	} {
		if got := mustParse(t, text); !reflect.DeepEqual(got, want) {
			t.Errorf("%s: the document differs", name)
		}
	}
}

func TestOnlyCommentsAreValidlyEmpty(t *testing.T) {
	for _, text := range []string{"", "# nothing\n", "[services]\n"} {
		if got := mustParse(t, text).Services; len(got) != 0 {
			t.Errorf("%q gives %v", text, got)
		}
	}
}

func TestWarningsComeWithSoundServices(t *testing.T) {
	got := mustParse(t, web(`endpoints = "fd00::1"`)).Warnings
	if len(got) != 1 || got[0].Line != 2 || !strings.Contains(got[0].Message, "no IPv6 cluster IP") {
		t.Errorf("warnings %v", got)
	}
}

func TestLinesSurviveStringsThatLookLikeTOML(t *testing.T) {
	text := "[cluster]\nnodes = [{ address = '10.0.0.1', name = \"\"\"\n[services.x]\n\\\"\"\" # [ \\\n\"\"\"\"\" }, { address = '10.0.0.2', name = '''\n\\''' }]\n" + web("")
	if got := mustParse(t, text).Services; len(got) != 1 || got[0].Origin.Line != 7 {
		t.Errorf("got %+v, want one service on line 7", got)
	}
}
