package history

import (
	"strings"
	"testing"

	"stillproxy/internal/config"
	"stillproxy/services"
	"stillproxy/services/tomlfile"
)

func lines(changes []services.Difference) string {
	var list []string
	for _, c := range changes {
		list = append(list, c.String())
	}
	return strings.Join(list, "; ")
}

func TestOldAndNewValuesOfAService(t *testing.T) {
	const (
		head = "[services.web]\ncluster_ip = '10.0.0.1'\n"
		port = "ports = [{ port = 80, target_port = 8080 }]\n"
		two  = "endpoints = ['10.1.0.1', '10.1.0.2']\n"
		many = "endpoints = ['10.1.0.1', '10.1.0.2', '10.1.0.3', '10.1.0.4', '10.1.0.5', '10.1.0.6', '10.1.0.7']\n"
		web  = head + port + two
		ends = "ports = [{ name = 'a', port = 80 }, { name = 'b', port = 81 }]\n"
	)
	for _, c := range []struct{ text, old, new, want string }{
		{web, "8080", "8008", "target_port 8080 → 8008"},
		{web, ", target_port = 8080", "", "target_port 8080 → 80"},
		{web, "port = 80,", "port = 81, node_port = 30000,", "ports 80/tcp → 81/tcp; node_port none → 30000"},
		{web, "10.0.0.1", "10.0.0.2", "cluster_ip 10.0.0.1 → 10.0.0.2"},
		{web, "10.1.0.2", "10.1.0.3", "endpoints 10.1.0.1, 10.1.0.2 → 10.1.0.1, 10.1.0.3"},
		{web, two, "endpoints = []", "endpoints 10.1.0.1, 10.1.0.2 → none"},
		{head + port + many, "10.1.0.2", "10.1.0.9", "endpoints 10.1.0.2 and 6 others → 10.1.0.9 and 6 others"},
		{web, "'10.1.0.2'", "{ address = '10.1.0.2', weight = 5, state = 'draining' }", "endpoint 10.1.0.2 weight 1 → 5; endpoint 10.1.0.2 state ready → draining"},
		{head + ends + two, "port = 81", "port = 81, target_port = 9", "port 81/tcp target_port 81 → 9"},
		{head + ends + "endpoints = [{ address = '10.1.0.1', ports = { a = 1, b = 2 } }]", "b = 2", "b = 3", "endpoint 10.1.0.1 ports a=1, b=2 → a=1, b=3"},
		{web, two, two + "allow_from = ['10.0.0.0/8']\ninternal_traffic_policy = 'Local'", "allow_from none → 10.0.0.0/8; internal_traffic_policy Cluster → Local"},
		{web + "health_check = { type = 'http', path = '/a' }", "/a'", "/b', fall = 9", "health_check.path /a → /b; health_check.fall 3 → 9"},
		{web, two, two + "health_check = { type = 'tcp' }", "health_check none → { type = tcp, interval = 1s, timeout = 1s, fall = 3, rise = 2, close_connections = false }"},
		{web, web, "", "removed (address 10.0.0.1; ports 80/tcp; endpoints 10.1.0.1, 10.1.0.2)"},
	} {
		catalog := func(text string) *services.Catalog {
			document, problems := tomlfile.Parse("web.toml", []byte(text))
			if len(problems) > 0 {
				t.Fatal(problems)
			}
			return services.NewCatalog(document.Services, services.Cluster{})
		}
		if got := lines(catalog(strings.Replace(c.text, c.old, c.new, 1)).ChangesSince(catalog(c.text))[0].Differences()); got != c.want {
			t.Errorf("got  %s\nwant %s", got, c.want)
		}
	}
}

func TestOldAndNewSettings(t *testing.T) {
	for text, want := range map[string]string{
		"# nothing":                      "",
		"masquerade_all = true":          "masquerade_all false → true",
		"masquerade_bit = 0":             "masquerade_bit 14 → 0",
		"service_cidr = '10.0.0.0/16'":   "service_cidr none → 10.0.0.0/16",
		"proxy_mode = 'nftables'":        "proxy_mode iptables → nftables",
		"sync_period = '5s'":             "sync_period 30s → 5s",
		"metrics_address = ''":           "metrics_address 127.0.0.1:10249 → none",
		"dns = { address = '10.0.0.9' }": "dns.address none → 10.0.0.9",
		"dns = { ttl = '9s' }":           "dns.ttl 5s → 9s",
	} {
		before, _, _ := config.Parse("/s.toml", nil, nil)
		after, _, _ := config.Parse("/s.toml", []byte(text), nil)
		if got := lines(CompareSettings(before, after)); got != want {
			t.Errorf("%s: got %q, want %q", text, got, want)
		}
	}
}
