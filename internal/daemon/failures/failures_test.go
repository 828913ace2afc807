package failures

import (
	"fmt"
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

func TestANewWayCostsTheSameInAnyCatalog(t *testing.T) {
	shared, node := netip.MustParseAddrPort("10.1.0.1:8080"), netip.MustParseAddr("192.0.2.1")
	allocations := func(size int) float64 {
		var list []*services.Service
		for i := range size {
			list = append(list, &services.Service{
				Name:       services.Name{Namespace: "shop", Name: fmt.Sprint("web", i)},
				ClusterIPs: []netip.Addr{netip.AddrFrom4([4]byte{10, 0, byte(i >> 8), byte(i)})},
				Ports:      []services.Port{{Port: 80, TargetPort: 8080, NodePort: uint16(30000 + i)}},
				Endpoints:  []services.Endpoint{{Address: shared.Addr()}},
			})
		}
		catalog := services.NewCatalog(list, services.Cluster{})
		plans := []*plan.Plan{plan.New(services.IPv4, catalog, nil, plan.Host{Locality: services.Locality{Addresses: []netip.Addr{node}}})}
		var ledger Ledger
		now := time.Unix(1000, 0)
		return testing.AllocsPerRun(5, func() {
			clear(ledger.streaks)
			ledger.Add(traffic.Event{Time: now, Dialled: netip.MustParseAddrPort("10.0.0.3:80"), Endpoint: shared})
			ledger.Add(traffic.Event{Time: now, Dialled: netip.AddrPortFrom(node, 30004)})
			ports := ledger.Review(now, plans, func(netip.AddrPort) time.Time { return time.Time{} })
			if len(ports) != 2 || ports[0].Service.Name != "web3" || ports[1].Service.Name != "web4" {
				t.Fatalf("failing: %v", ports)
			}
		})
	}
	if small, large := allocations(10), allocations(1000); large > 2*small {
		t.Errorf("%v allocations among 1,000 services, and %v among 10", large, small)
	}
}
