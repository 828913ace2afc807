package failures

import (
	"net/netip"
	"testing"
	"time"

	"stillproxy/internal/plan"
	"stillproxy/internal/traffic"
	"stillproxy/services"
)

func TestWhenAPortIsDark(t *testing.T) {
	dialled := netip.MustParseAddrPort("10.0.0.1:80")
	a, b := netip.MustParseAddrPort("10.1.0.1:8080"), netip.MustParseAddrPort("10.1.0.2:8080")
	gone, unknown := netip.MustParseAddrPort("10.1.0.3:8080"), netip.AddrPort{}
	catalog := services.NewCatalog([]*services.Service{{
		Name: services.Name{Namespace: "shop", Name: "web"}, ClusterIPs: []netip.Addr{dialled.Addr()},
		Ports:     []services.Port{{Port: 80, TargetPort: 8080}},
		Endpoints: []services.Endpoint{{Address: a.Addr()}, {Address: b.Addr()}},
	}}, services.Cluster{})
	plans := []*plan.Plan{plan.New(services.IPv4, catalog, nil, plan.Host{})}
	both := []Way{{dialled, a}, {dialled, b}}
	at := func(second int) time.Time { return time.Unix(int64(1000+second), 0) }

	for _, c := range []struct {
		name          string
		ways          []Way
		failed        []int // seconds
		answered, now int
		dark          bool
	}{
		{"all endpoints keep failing", both, []int{1, 2, 3}, 0, 3, true},
		{"a passing fault", both, []int{1, 2}, 0, 3, false},
		{"only one endpoint fails", both[:1], []int{1, 2, 3}, 0, 3, false},
		{"dropped before it has an endpoint", []Way{{dialled, unknown}}, []int{1, 3}, 0, 3, true},
		{"an old kernel does not tell what was dialled", []Way{{unknown, a}, {unknown, b}}, []int{1, 3}, 0, 3, true},
		{"an endpoint that was removed", []Way{{dialled, a}, {dialled, gone}}, []int{1, 3}, 0, 3, false},
		{"it answers again", both, []int{1, 2, 3}, 4, 4, false},
		{"it answers another client now and then", both, []int{1, 3, 5, 7, 9}, 4, 9, false},
		{"and then no more", both, []int{1, 5, 9, 13, 17}, 4, 17, true},
		{"nobody asks any more", both, []int{1, 2, 3}, 0, 12, false},
		{"a client asks twice a minute", both, []int{1, 31}, 0, 60, true},
		{"two port scans meet a firewall", []Way{{dialled, unknown}}, []int{1, 31}, 0, 31, false},
	} {
		var ledger Ledger
		for _, second := range c.failed {
			for _, way := range c.ways {
				kind := map[netip.AddrPort]traffic.Kind{unknown: traffic.Dropped}[way.Endpoint]
				ledger.Add(traffic.Event{Kind: kind, Time: at(second), Dialled: way.Dialled, Endpoint: way.Endpoint})
			}
		}
		ports := ledger.Review(at(c.now), plans, func(endpoint netip.AddrPort) time.Time {
			return map[netip.AddrPort]time.Time{b: at(c.answered)}[endpoint]
		})
		if dark := len(ports) == 1 && ports[0].Dark; dark != c.dark {
			t.Errorf("%s: dark is %t", c.name, dark)
		}
	}
}
