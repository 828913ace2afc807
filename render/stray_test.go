package render

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

func portable(n int, ports, endpoint string) string {
	return fmt.Sprintf("[services.s%d]\nexternal_ips = '192.0.%d.%d'\nports = %s\nendpoints = %q\nbalance = 'source'\nsource_address = 'client'\n",
		n, 2+n/250, 1+n%250, ports, endpoint)
}

func TestStraysAreFoundInFewRulesAndLeftAloneByOtherChanges(t *testing.T) {
	// These overlap at one endpoint.
	text := portable(0, "'80-90'", "10.9.0.1") + portable(1, "80", "10.9.0.1") + portable(2, "'85-95'", "10.9.0.1") + portable(3, "86", "10.9.0.1")
	for n := 4; n < 500; n++ {
		text += portable(n, fmt.Sprint(2*n+100), fmt.Sprint("10.9.0.", 1+n%3))
	}
	from := plan.New(services.IPv4, catalogOf(t, text), nil, nodeA())
	r, asDestinations := New(from, Options{}), Chains{}
	for name, body := range r.Rules()[Filter] {
		asDestinations[name] = strings.NewReplacer("-s ", "-d ", "--sport", "--dport").Replace(body)
	}
	for port := range uint16(1200) {
		found, met, _ := walk(asDestinations, chainStray, ports(netip.MustParseAddr("10.9.0.1"), services.TCP, port, port))
		if want := port >= 80 && port <= 95 || port >= 108 && port < 1100 && (port-100)%6 == 0; want != (found == "DROP") || met > 50 {
			t.Fatalf("a reply from port %d meets %d rules, and %q", port, met, found)
		}
	}
	for more, want := range map[string]bool{"[services.x]\ncluster_ip = '172.21.0.1'\nports = 1": false, portable(500, "1", "10.9.0.9"): true} {
		c := New(from, Options{}).Apply(plan.New(services.IPv4, catalogOf(t, text+more), nil, nodeA()).Since(from))
		if _, got := c.After[Filter][chainStray]; got != want {
			t.Errorf("are the strays rendered again? %v, after\n%s", got, more)
		}
	}
}
