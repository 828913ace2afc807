package dataplane

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/testing/fixtures/churn"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/services"
)

// varied adds what churn lacks: many endpoints, odd weights, ports by name, hints, and gaps.
func varied(r *rand.Rand, slot int) *services.Service {
	s := churn.Service(r, slot)
	switch r.IntN(12) {
	case 0:
		for i := range 10 + r.IntN(200) {
			s.Endpoints = append(s.Endpoints, services.Endpoint{Address: netip.AddrFrom4([4]byte{172, 20, 11, byte(i)}), Weight: uint16(r.IntN(1001))})
		}
	case 1:
		for i := range s.Ports {
			s.Ports[i].Name, s.Ports[i].EndPort = string(rune('a'+i)), 0
		}
		for i := range s.Endpoints {
			s.Endpoints[i].Ports = map[string]uint16{"a": uint16(9000 + i), s.Ports[r.IntN(len(s.Ports))].Name: 9100}
		}
	case 2:
		for i := range s.Endpoints {
			s.Endpoints[i].Hints = &services.Hints{Nodes: []string{[]string{"node-a", "node-b"}[r.IntN(2)]}}
		}
	case 3:
		if len(s.Ports) > 1 {
			s.Ports[0].NotAt = services.NewAddressSet(s.ExternalIPs...)
		}
	case 4:
		if len(s.LoadBalancerIPs) > 0 {
			s.LoadBalancerSourceRanges = []netip.Prefix{netip.MustParsePrefix("172.20.10.64/27")}
		}
	}
	return s
}

func TestWhatIsReadBackAndPlannedAgainWritesNothing(t *testing.T) {
	modes := []lab.Backend{lab.NFT, lab.Native}
	labtest.Inside(t, modes, func(t *testing.T, mode lab.Backend) {
		addBridge(t)
		settings := "proxy_mode = 'iptables'"
		if mode == lab.Native {
			settings = "proxy_mode = 'nftables'"
		}
		for seed := range uint64(3) {
			r, in := rand.New(rand.NewPCG(seed, 0)), input(t, settings)
			var list []*services.Service
			for slot := range 150 {
				list = append(list, varied(r, slot))
			}
			in.Catalog = services.NewCatalog(slices.Clone(list), services.Cluster{}, nil)
			first := NewSyncer(Linux(backend.Hooks{}), nil)
			_, err := first.Apply(t.Context(), in)
			first.Close()
			labtest.Check(t, err)

			const valid = 10
			in.Catalog, in.ServiceRanges, in.KeepUnknown = services.NewCatalog(list[:valid], services.Cluster{}, nil), nil, true
			second := NewSyncer(Linux(backend.Hooks{}), nil)
			in, kept, err := second.Keep(t.Context(), in)
			if labtest.Check(t, err); len(kept) != len(list)-valid {
				t.Errorf("seed %d: %d services are kept", seed, len(kept))
			}
			host, err := second.Host(in)
			labtest.Check(t, err)
			for _, family := range services.Families() {
				c, err := host.Compare(in.Look(t.Context()), family, in)
				if labtest.Check(t, err); len(c.Lines) > 0 {
					t.Errorf("seed %d: %d lines differ: %q", seed, len(c.Lines), c.Lines[:min(len(c.Lines), 12)])
				}
			}
			out, err := second.Apply(t.Context(), in)
			if second.Close(); err != nil || out.Any() || len(out.Added)+len(out.Removed) > 0 {
				t.Errorf("seed %d: it wrote %+v, %v", seed, out, err)
			}
		}
	})
}
