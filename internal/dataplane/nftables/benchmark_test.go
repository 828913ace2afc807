package nftables

import (
	"fmt"
	"net/netip"
	"testing"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/services"
)

func manyServices(n int, edit func(*services.Service)) *services.Catalog {
	list := make([]*services.Service, n)
	for i := range list {
		s := &services.Service{
			Name: services.Name{Namespace: "bench", Name: fmt.Sprint("s", i)}, Ports: []services.Port{{Port: 80}},
			ClusterIPs: []netip.Addr{netip.AddrFrom4([4]byte{172, 21, byte(i >> 8), byte(i)})},
		}
		for e := range byte(5) {
			s.Endpoints = append(s.Endpoints, services.Endpoint{Address: netip.AddrFrom4([4]byte{10, e, byte(i >> 8), byte(i)})})
		}
		edit(s)
		list[i] = s
	}
	return services.NewCatalog(list, services.Cluster{})
}

// BenchmarkTable times the kernel's part too, in the test's own network namespace.
func BenchmarkTable(b *testing.B) {
	labtest.NeedRoot(b)
	for kind, edit := range map[string]func(*services.Service){
		"ordinary": func(*services.Service) {},
		"weighted": func(s *services.Service) { s.Endpoints[0].Weight = 2 },
		"affinity": func(s *services.Service) { s.Affinity = services.AffinityClientIP },
	} {
		for _, n := range []int{1000, 10_000} {
			p := plan.New(services.IPv4, manyServices(n, edit), nil, hosts()[0])
			var kernel *backend.Engine
			start := func() {
				kernel = New(services.IPv4, backend.Hooks{})
				_, err := kernel.Sync(b.Context(), p.Since(nil), true)
				labtest.Check(b, err)
			}
			b.Run(fmt.Sprint(kind, "/", n, "/start"), func(b *testing.B) {
				for b.Loop() {
					_, err := Remove(services.IPv4, TableName)
					labtest.Check(b, err)
					start()
					kernel.Close()
				}
			})
			b.Run(fmt.Sprint(kind, "/", n, "/restart"), func(b *testing.B) {
				for b.Loop() {
					start()
					kernel.Close()
				}
			})
			b.Run(fmt.Sprint(kind, "/", n, "/change"), func(b *testing.B) {
				start()
				defer kernel.Close()
				for from := p; b.Loop(); {
					s := *from.Catalog.Find(services.Name{Namespace: "bench", Name: "s7"})
					s.Endpoints = append(s.Endpoints[:4:4], services.Endpoint{Address: s.Endpoints[4].Address.Next()})
					to := plan.New(services.IPv4, from.Catalog.With([]*services.Service{&s}, nil), nil, hosts()[0])
					_, err := kernel.Sync(b.Context(), to.Since(from), false)
					labtest.Check(b, err)
					from = to
				}
			})
		}
	}
}
