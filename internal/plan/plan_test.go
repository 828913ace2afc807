package plan

import (
	"net/netip"
	"testing"

	"stillproxy/services"
)

var ip = netip.MustParseAddr

func dns(name string, edit func(*services.Service)) *services.Service {
	s := &services.Service{
		Name: services.Name{Namespace: "shop", Name: name}, ClusterIPs: []netip.Addr{ip("10.0.0.1")},
		Ports: []services.Port{{Protocol: services.UDP, Port: 53}}, Endpoints: []services.Endpoint{{Address: ip("10.1.0.1")}},
	}
	edit(s)
	return s
}

func planOf(host Host, list ...*services.Service) *Plan {
	return New(services.IPv4, services.NewCatalog(list, services.Cluster{}), nil, host)
}

func TestANewPodRouteChangesOnlyTheServicesOfThatPod(t *testing.T) {
	a := dns("a", func(*services.Service) {})
	b := dns("b", func(s *services.Service) { s.ClusterIPs[0], s.Endpoints[0].Address = ip("10.0.0.2"), ip("10.1.0.2") })
	for route, want := range map[string]int{"10.1.0.9/32": 0, "10.1.0.2/32": 1, "10.1.0.0/24": 2} {
		d := planOf(Host{Attached: []netip.Prefix{netip.MustParsePrefix(route)}}, a, b).Since(planOf(Host{}, a, b))
		if len(d.Services) != want || d.HostChanged() || d.MovesConnections() {
			t.Errorf("%s: %d services change, want %d; the host: %v", route, len(d.Services), want, d.HostChanged())
		}
	}
}

func TestConnectionsAreLookedAtOnlyWhenOneCanBeAtTheWrongPlace(t *testing.T) {
	other := services.Endpoint{Address: ip("10.1.0.2")}
	for name, c := range map[string]struct {
		edit  func(*services.Service)
		moves bool
	}{
		"an added endpoint": {func(s *services.Service) { s.Endpoints = append(s.Endpoints, other) }, false},
		"a weight":          {func(s *services.Service) { s.Endpoints[0].Weight = 2 }, false},
		"a draining endpoint": {func(s *services.Service) {
			s.Endpoints[0].State, s.Endpoints = services.Draining, append(s.Endpoints, other)
		}, false},
		"a replaced endpoint": {func(s *services.Service) { s.Endpoints[0] = other }, true},
		"a node port":         {func(s *services.Service) { s.Ports[0].NodePort = 30053 }, true},
		"an allow list":       {func(s *services.Service) { s.AllowFrom = []netip.Prefix{netip.MustParsePrefix("fd00::/8")} }, true},
		"a Local policy":      {func(s *services.Service) { s.InternalPolicy = services.PolicyLocal }, true},
	} {
		d := planOf(Host{}, dns("a", c.edit)).Since(planOf(Host{}, dns("a", func(*services.Service) {})))
		if len(d.Services) != 1 || d.MovesConnections() != c.moves {
			t.Errorf("%s: %d services change, moves %v", name, len(d.Services), d.MovesConnections())
		}
	}
}
