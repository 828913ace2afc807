package services

import (
	"fmt"
	"net/netip"
	"testing"
)

func TestHintsGiveWayToHealthChecks(t *testing.T) {
	check := DefaultHealthCheck(ProbeTCP)
	s := &Service{Ports: []Port{{Port: 80}}, HealthCheck: &check, Endpoints: []Endpoint{
		{Address: ip("10.1.0.1"), Hints: &Hints{Zones: []string{"east"}, Nodes: []string{"eu.host-1"}}},
		{Address: ip("10.1.0.2"), Hints: &Hints{Zones: []string{"east"}, Nodes: []string{"eu.host-2"}}},
		{Address: ip("10.1.0.3"), Hints: &Hints{Zones: []string{"west"}, Nodes: []string{"us.host-1"}}},
		{Address: ip("10.1.0.4"), State: Draining},
	}}
	failing := ProbeSet{}
	for i, want := range []string{"10.1.0.1:80", "10.1.0.2:80", "10.1.0.3:80", "10.1.0.4:80"} {
		got := s.TargetsFrom(s.Ports[0], IPv4, failing, &Locality{NodeName: "eu.host-1", Zone: "east"})
		if len(got) != 1 || fmt.Sprint(got[0].Address) != want {
			t.Errorf("with %d failing: got %v, want %s", i, got, want)
		}
		failing[netip.MustParseAddrPort(want)] = true
	}
}
