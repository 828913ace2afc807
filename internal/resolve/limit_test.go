package resolve

import (
	"net/netip"
	"strings"
	"testing"

	"stillproxy/internal/conditions"
	"stillproxy/services"
)

func TestNamesWithManyAddressesStayWithinTheLimit(t *testing.T) {
	var addresses []netip.Addr
	var ports []services.Port
	for i := range 400 {
		addresses = append(addresses, netip.AddrFrom4([4]byte{10, 1, byte(i >> 8), byte(i)}))
		ports = append(ports, services.Port{Port: uint16(i + 1)})
	}
	service := func(name string) *services.Service {
		return &services.Service{
			Name: services.Name{Namespace: "default", Name: name}, ClusterIPs: []netip.Addr{netip.AddrFrom4([4]byte{172, 21, 0, name[0]})},
			Ports: ports[:88], Endpoints: []services.Endpoint{{Host: "many.lan"}}, Affinity: services.AffinityClientIP,
		}
	}
	// Each counts as 640,400 rules with all the addresses.
	a, b, c := service("a"), service("b"), service("c")
	in := Input{
		Catalog: services.NewCatalog([]*services.Service{a, b, c}, services.Cluster{}),
		Memory:  Memory{Answers: Answers{"many.lan": {Addresses: addresses}}}, Here: &services.Locality{},
	}
	var stage Stage
	served := stage.Update(in)
	problems, _ := conditions.Split(stage.Conditions(nil))
	if served.Size().Endpoints != 801 || len(problems) != 1 || !strings.Contains(problems[0].Message, "past the limit") {
		t.Fatalf("%d endpoints, want 801; problems: %v", served.Size().Endpoints, problems)
	}
	in.Catalog = in.Catalog.With(nil, []services.Name{a.Name})
	served = stage.Update(in)
	if problems, _ = conditions.Split(stage.Conditions(nil)); served.Size().Endpoints != 800 || len(problems) > 0 {
		t.Fatalf("with room again: %d endpoints, want 800; problems: %v", served.Size().Endpoints, problems)
	}
}
