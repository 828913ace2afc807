package config

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"stillproxy/services"
)

const path = "/etc/sp/stillproxy.toml"

func mustParse(t *testing.T, text string, flags Flags) *Settings {
	t.Helper()
	s, _, problems := Parse(path, []byte(text), flags)
	if len(problems) > 0 {
		t.Fatalf("%s: %v", text, problems)
	}
	return s
}

func ranges(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

func TestDefaults(t *testing.T) {
	host, _ := os.Hostname()
	want := &Settings{
		Sources: []string{"/etc/sp/services.d"}, DefaultSources: true, FlannelEnv: "/run/flannel/subnet.env", Bridge: "auto",
		NodeName: strings.ToLower(host), MasqueradeBit: 14, ProtectedPorts: []uint16{22}, Watch: true, SyncPeriod: 30 * time.Second,
		MaxRemoval: 0.5, HealthzAddress: ":10256", MetricsAddress: "127.0.0.1:10249", StateDir: "/var/lib/stillproxy",
		RunDir: "/run/stillproxy", DNS: DNS{Domain: "cluster.local", TTL: 5 * time.Second},
	}
	if got := mustParse(t, "", nil); !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

const everySetting = `sources = ["a.d", "/b/../c.db"]
service_cidr = "172.21.0.0/16"
cluster_cidr = ["172.20.0.0/16", "fd00:20::/32"]
flannel_env = "subnet.env"
bridge = "Br0"
masquerade_all = true
masquerade_bit = 0
node_name = "Node-A"
nodeport_addresses = "10.62.66.223"
protected_ports = [22, "2222"]
watch = false
sync_period = 5
max_removal = 1
stale_after = "5m"
nodes = ["node-a", "10.0.0.1:1", "[fd00::1]", "[fd00::2]:2"]
healthz_address = ""
metrics_address = "[::1]:9"
connection_metrics = true
state_dir = "état"
run_dir = "../run"
`

func TestEverySettingIsRead(t *testing.T) {
	got := mustParse(t, everySetting+`[dns]
address = ["172.21.0.10", "fd00:21::a"]
domain = "Example.Org."
upstream = ["10.0.0.1", "[fd00::1]:5353"]
ttl = 0`, nil)
	want := &Settings{
		Sources: []string{"/etc/sp/a.d", "/c.db"}, ServiceCIDRs: ranges("172.21.0.0/16"), ClusterCIDRs: ranges("172.20.0.0/16", "fd00:20::/32"),
		FlannelEnv: "/etc/sp/subnet.env", Bridge: "Br0", MasqueradeAll: true, NodeName: "node-a", NodePortAddresses: ranges("10.62.66.223/32"),
		ProtectedPorts: []uint16{22, 2222}, SyncPeriod: 5 * time.Second, MaxRemoval: 1, StaleAfter: 5 * time.Minute,
		Nodes: []string{"node-a", "10.0.0.1:1", "fd00::1", "[fd00::2]:2"}, MetricsAddress: "[::1]:9", ConnectionMetrics: true,
		StateDir: "/etc/sp/état", RunDir: "/etc/run",
		DNS: DNS{
			Addresses: []netip.Addr{netip.MustParseAddr("172.21.0.10"), netip.MustParseAddr("fd00:21::a")}, Domain: "example.org",
			Upstreams: []netip.AddrPort{netip.MustParseAddrPort("10.0.0.1:53"), netip.MustParseAddrPort("[fd00::1]:5353")},
		},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

func TestRelativeSettingsPathGivesAbsolutePaths(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	if s, _, _ := Parse("conf/x.toml", nil, nil); s.Sources[0] != filepath.Join(dir, "conf/services.d") {
		t.Errorf("sources %v", s.Sources)
	}
}

func TestSpellingsMeanTheSame(t *testing.T) {
	for text, same := range map[string]string{
		`bridge = " NONE "`:             `bridge = "none"`,
		`Watch = "False"`:               `watch = false`,
		`stale_after = "Off"`:           ``,
		`stale_after = false`:           ``,
		`node_name = ""`:                ``,
		`max_removal = "0.5"`:           ``,
		`healthz_address = "0.0.0.0"`:   `healthz_address = "0.0.0.0:10256"`,
		`healthz_address = "::"`:        `healthz_address = "[::]:10256"`,
		`metrics_address = 9000`:        `metrics_address = "127.0.0.1:9000"`,
		`service_cidr = "172.21.0.1/8"`: `service_cidr = ["172.0.0.0/8"]`,
		`dns.address = "10.0.0.10"`:     "[DNS]\naddress = ['10.0.0.10']",
	} {
		if got, want := mustParse(t, text, nil), mustParse(t, same, nil); !reflect.DeepEqual(got, want) {
			t.Errorf("%s gives %+v", text, got)
		}
	}
}

func TestEmptyListsTakeDefaultsAway(t *testing.T) {
	if s := mustParse(t, "sources = []\nprotected_ports = []", nil); len(s.Sources)+len(s.ProtectedPorts) != 0 || s.DefaultSources {
		t.Errorf("got %+v", s)
	}
}

func TestABadValueIsReportedAndKeepsItsDefault(t *testing.T) {
	usual := mustParse(t, "", nil)
	for text, words := range map[string]string{
		`serviceCIDR = "10.0.0.0/8"`:          `did you mean "service_cidr"?`,
		`hostname-override = "a"`:             `did you mean "node_name"?`,
		`service_cidr = "10.0.0.0/"`:          "not an address range",
		`bridge = "eth+"`:                     "not a device name",
		`bridge = "a -j ACCEPT"`:              "not a device name",
		`bridge = "sixteen-letters-"`:         "not a device name",
		`masquerade_bit = 32`:                 "0 to 31",
		`masquerade_all = 1`:                  "neither true nor false",
		`node_name = "a b"`:                   "not a host name",
		`protected_ports = "ssh"`:             "not a port",
		`sync_period = 0`:                     "too short",
		`stale_after = -1`:                    "not a duration",
		`max_removal = 50`:                    "from 0 to 1",
		`max_removal = nan`:                   "from 0 to 1",
		`nodes = "http://a"`:                  "not a node's address",
		`nodes = "10.0.0.256"`:                "not a node's address",
		`healthz_address = ":99999"`:          "to listen on",
		`healthz_address = "99999"`:           "to listen on",
		`metrics_address = false`:             `"" for none`,
		`state_dir = ""`:                      "not a path",
		`state_dir = "C:\new"`:                "not a path",
		`run_dir = ["a"]`:                     "not text",
		`dns = "10.0.0.10"`:                   "[dns] header",
		`dns.address = "127.0.0.1"`:           "pods cannot ask",
		`dns.address = "10.0.0.10:53"`:        "not an IP address",
		`dns.upstreams = "10.0.0.1"`:          `did you mean "upstream"?`,
		`dns.upstream = "0.0.0.0"`:            "no server's address",
		`dns.domain = "a..b"`:                 "not a domain",
		`dns.ttl = 0.5`:                       "whole seconds",
		`ttl = 5`:                             "below [dns]",
		`overrides."a/b/c".ports = 1`:         "not a service name or pattern",
		`overrides.web.ports = 0`:             "not a port",
		`overrides.shop.web.ports = 1`:        `[overrides."shop/web"]`,
		`overrides.web.healthcheck = false`:   `did you mean "health_check"?`,
		`[overrides.shop/*]`:                  "needs quotes",
		`overrides.health_check.type = "tcp"`: "belongs to no service",
	} {
		got, _, problems := Parse(path, []byte("\n"+text), nil)
		if len(problems) != 1 || problems[0].File != path || problems[0].Line != 2 || !strings.Contains(problems[0].Message, words) {
			t.Errorf("%s: got %v, want %q", text, problems, words)
		}
		if !reflect.DeepEqual(got, usual) {
			t.Errorf("%s changes the settings to %+v", text, got)
		}
	}
}

func TestDNSTakesOneAddressPerFamily(t *testing.T) {
	_, _, problems := Parse(path, []byte(`dns.address = ["10.0.0.1", "fd00::1", "10.0.0.2"]`), nil)
	if len(problems) != 1 || !strings.Contains(problems[0].Message, `"10.0.0.2" is a second IPv4`) {
		t.Errorf("got %v", problems)
	}
}

func TestSettingsBelowAHeaderAreSentToTheTop(t *testing.T) {
	_, _, problems := Parse(path, []byte("[services.web]\ncluster_ip = 'None'\n"+everySetting), nil)
	if want := strings.Count(everySetting, "\n"); len(problems) != want {
		t.Fatalf("%d problems, want %d", len(problems), want)
	}
	for _, p := range problems {
		if !strings.Contains(p.Message, "above the first [table] header") {
			t.Error(p)
		}
	}
}

func TestDirectoriesAroundASyntaxErrorAreKept(t *testing.T) {
	for text, line := range map[string]int{
		"bridge = docker0\nnodes = [\n'a'\n'b',\n]\nstate_dir = '/s'\nwatch = no\nrun_dir = '/r'\n":                1,
		"\ufeffState_Dir = '/s' # here\r\n  'run_dir' = '/r'\r\n[services.a]\r\nstate_dir = '/x'\r\nports = [\r\n": 5,
		"zone = 'a\nrun_dir = '/r'\nstate_dir = '/s'":                                                              1,
	} {
		s, _, problems := Parse(path, []byte(text), nil)
		if s.StateDir != "/s" || s.RunDir != "/r" || len(problems) != 1 || problems[0].Line != line {
			t.Errorf("%q: got %+v, %v", text, s, problems)
		}
	}
}

func TestTooManyOverridesAreRefused(t *testing.T) {
	var text []byte
	for i := range 10_001 {
		text = fmt.Appendf(text, "[overrides.s%d]\n", i)
	}
	if _, _, problems := Parse(path, text, nil); len(problems) != 1 || !strings.Contains(problems[0].Message, "10000 overrides") {
		t.Errorf("got %.300v", problems)
	}
}

func TestOverridesAreLaidOverServices(t *testing.T) {
	s, document, problems := Parse(path, []byte(`[overrides."*"]
health_check = { type = "http" }
allow_from = "10.0.0.0/8"
[overrides.plain]
health_check = false
allow_from = []
[services]
plain = { cluster_ip = "10.0.0.1", ports = 80, health_check = {} }
probed = { cluster_ip = "10.0.0.2", ports = 80 }`), nil)
	if len(problems) > 0 {
		t.Fatal(problems)
	}
	plain, probed := document.Services[0].WithOverrides(services.IndexOverrides(s.Overrides)), document.Services[1].WithOverrides(services.IndexOverrides(s.Overrides))
	if plain.HealthCheck != nil || plain.AllowFrom != nil || probed.HealthCheck.Type != services.ProbeHTTP || len(probed.AllowFrom) != 1 {
		t.Errorf("got %+v and %+v", plain, probed)
	}
	if _, line := probed.Origin.At(services.KeyAllowFrom); line != 3 {
		t.Errorf("allow_from is on line %d", line)
	}
}

func TestTwoOverridesOfOneNameAreRefused(t *testing.T) {
	_, _, problems := Parse(path, []byte("[overrides.web]\n[overrides.'default/web']"), nil)
	if len(problems) != 1 || problems[0].Line != 2 || problems[0].Service != "default/web" {
		t.Errorf("got %v", problems)
	}
}

func TestFlagsBeatTheFile(t *testing.T) {
	flags := Flags{"cluster_cidr": "10.0.0.0/8, fd00::/8", "service_cidr": "", "masquerade_all": "false", "masquerade_bit": "3", "sync_period": "1m0s", "node_name": "B"}
	got := mustParse(t, everySetting, flags)
	want := mustParse(t, everySetting, nil)
	want.ClusterCIDRs, want.ServiceCIDRs = ranges("10.0.0.0/8", "fd00::/8"), nil
	want.MasqueradeAll, want.MasqueradeBit, want.SyncPeriod, want.NodeName = false, 3, time.Minute, "b"
	if err := flags.Check(); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestBadFlagsAreAllReported(t *testing.T) {
	flags := Flags{"cluster_cidr": "10.0.0.0/8,x", "masquerade_bit": "32", "odd": "1", "dns": "1"}
	_, _, problems := Parse(path, nil, flags)
	err := flags.Check()
	if len(problems) != len(flags) || err == nil || !strings.Contains(err.Error(), `command line: cluster_cidr: "x"`) {
		t.Errorf("got %v and %v", problems, err)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(everySetting+"[dns]\naddress = '10.0.0.1'\n[overrides.'*']\nhealth_check = false\n", "10.0.0.0/8")
	f.Fuzz(func(t *testing.T, text, flag string) {
		s, _, _ := Parse(path, []byte(text), Flags{"cluster_cidr": flag, "healthz_address": flag})
		if !filepath.IsAbs(s.StateDir) || !filepath.IsAbs(s.RunDir) || s.SyncPeriod <= 0 || s.MasqueradeBit > 31 || s.Bridge == "" {
			t.Errorf("settings %+v", s)
		}
	})
}

func TestAnnouncedRangesMayOverlapAndStandInAnyOrder(t *testing.T) {
	s, _, problems := Parse("a.toml", []byte(`[announce]
		route_table = 115
		addresses = ["fd00::/64", "10.0.1.9", "10.0.1.0/25", "10.0.1.0/24", "10.0.1.64/26", "10.0.0.5"]`), nil)
	if len(problems) > 0 {
		t.Fatal(problems)
	}
	for text, want := range map[string]bool{
		"10.0.0.4": false, "10.0.0.5": true, "10.0.0.6": false, "10.0.1.0": true, "10.0.1.10": true, "10.0.1.255": true,
		"10.0.2.0": false, "fd00::7": true, "fd01::": false,
	} {
		if s.Announce.Covers(netip.MustParseAddr(text)) != want {
			t.Errorf("%s: want %t", text, want)
		}
	}
}
