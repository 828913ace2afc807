package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestAnnounceSettings(t *testing.T) {
	const addresses, peers, key = `addresses = ["10.0.0.100", "fd00::100/120"]`, `peers = ["10.0.0.1", "10.0.0.2"]`, `key_file = "a.key"`
	for _, c := range [][]string{
		{"{[10.0.0.100/32 fd00::100/120] [10.0.0.1 10.0.0.2] /etc/a.key  7956 [] 0}", addresses, peers, key},
		{"{[10.0.0.100/32] [10.0.0.1]  eth1 8000 [] 0}", `addresses = "10.0.0.100"`, `peers = "10.0.0.1"`, `interface = "eth1"`, "port = 8000"},
		{"{[] []   0 [] 0}", "addresses = []", peers},
		{"7956 [] 115}", addresses, "route_table = 115"},
		{"7956 [[10.0.0.100 fd00::100]] 0}", addresses, peers, key, `together = [["10.0.0.100", "fd00::100"]]`},
		{"is not a group", addresses, peers, key, `together = ["10.0.0.100"]`},
		{"together has 10.1.0.100, which may not be announced", addresses, peers, key, `together = [["10.0.0.100", "10.1.0.100"]]`},
		{"main and local tables", addresses, "route_table = 254"},
		{"main and local tables", addresses, "route_table = 255"},
		{"has no addresses", peers, key},
		{"has no peers", addresses, key},
		{"has no key_file", addresses, peers},
		{`write "10.0.0.100" for the address, or "10.0.0.0/24" for the range`, `addresses = "10.0.0.100/24"`, peers, key},
		{"cannot be announced", `addresses = "224.0.0.18"`, peers, key},
		{"not an IP address", addresses, `peers = ["node-a"]`, key},
		{"cannot reach", addresses, `peers = ["127.0.0.1"]`, key},
		{"listed twice", addresses, `peers = ["10.0.0.1", "10.0.0.1"]`, key},
		{"all by IPv4 or all by IPv6", addresses, `peers = ["10.0.0.1", "fd00::1"]`, key},
		{"at most 16", addresses, "peers = [" + strings.Repeat(`"10.0.0.1",`, 17) + "]", key},
		{"not an interface's name", addresses, peers, key, `interface = "eth 0"`},
		{`did you mean "key_file"`, addresses, peers, `secret = "a.key"`},
	} {
		settings, _, problems := Parse("/etc/s.toml", []byte("[announce]\n"+strings.Join(c[1:], "\n")), nil)
		got := fmt.Sprint(settings.Announce)
		if len(problems) > 0 {
			got = problems[0].Message
		}
		if len(problems) > 1 || !strings.Contains(got, c[0]) {
			t.Errorf("%q: got %s %v, want %s", c[1:], got, problems, c[0])
		}
	}
}
