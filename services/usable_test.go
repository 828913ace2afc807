package services

import (
	"net/netip"
	"strconv"
	"strings"
	"testing"
)

func endpoint(n int, e Endpoint) Endpoint {
	e.Address = ip("10.1.0." + strconv.Itoa(n))
	return e
}

func targets(s *Service, port int, family Family, failing ProbeSet, only *Locality) string {
	var list []string
	for _, target := range s.Targets(s.Ports[port], family, failing, only) {
		list = append(list, strings.TrimPrefix(target.Address.String(), "10.1.0."))
	}
	return strings.Join(list, " ")
}

func dead(numbers ...int) ProbeSet {
	set := ProbeSet{}
	for _, n := range numbers {
		set[netip.AddrPortFrom(endpoint(n, Endpoint{}).Address, 8080)] = true
	}
	return set
}

func TestReadyThenBackupThenDraining(t *testing.T) {
	s := web(withCheck(ProbeTCP, nil), withEndpoints(
		endpoint(6, Endpoint{State: Down}), endpoint(5, Endpoint{State: Draining}), endpoint(4, Endpoint{Backup: true}),
		endpoint(2, Endpoint{}), endpoint(1, Endpoint{}), endpoint(1, Endpoint{})))
	for _, c := range []struct {
		failing ProbeSet
		want    string
		allFail bool
	}{
		{nil, "1:8080 2:8080", false},
		{dead(1), "2:8080", false},
		{dead(1, 2), "4:8080", false},
		{dead(1, 2, 4), "5:8080", false},
		{dead(1, 2, 4, 5), "1:8080 2:8080", true},
	} {
		if got := targets(s, 0, IPv4, c.failing, nil); got != c.want || s.AllFail(c.failing) != c.allFail {
			t.Errorf("with %v failing: %q, want %q", c.failing, got, c.want)
		}
	}
}

func TestADownEndpointIsNeverUsed(t *testing.T) {
	s := web(withCheck(ProbeTCP, nil), withEndpoints(endpoint(1, Endpoint{State: Down})))
	if got := targets(s, 0, IPv4, dead(1), nil); got != "" || s.AllFail(dead(1)) {
		t.Errorf("got %q", got)
	}
}

func TestEachPortFamilyAndNodeFallsBackByItself(t *testing.T) {
	s := web(withPorts(Port{Name: "a", Port: 1}, Port{Name: "b", Port: 2}), withEndpoints(
		endpoint(1, Endpoint{Ports: map[string]uint16{"a": 9}, Node: "far"}),
		endpoint(2, Endpoint{State: Draining, Node: "near"}),
		Endpoint{Address: ip("fd00::1"), Backup: true}))
	for want, got := range map[string]string{
		"1:9":         targets(s, 0, IPv4, nil, nil),
		"2:2":         targets(s, 1, IPv4, nil, nil),
		"[fd00::1]:1": targets(s, 0, IPv6, nil, nil),
		"2:1":         targets(s, 0, IPv4, nil, &Locality{NodeName: "near"}),
		"":            targets(s, 0, IPv4, nil, &Locality{NodeName: "other"}),
	} {
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestOneVerdictCountsForAllPorts(t *testing.T) {
	s := web(withPorts(Port{Protocol: UDP, Port: 53}, Port{Port: 80, TargetPort: 8080}), withCheck(ProbeTCP, nil))
	if got := targets(s, 0, IPv4, dead(1), nil); got != "2:53" {
		t.Errorf("got %q", got)
	}
}

func TestProbeAddress(t *testing.T) {
	ports := withPorts(Port{Name: "a", Port: 80, TargetPort: 8080}, Port{Name: "b", Protocol: UDP, Port: 53}, Port{Name: "c", Port: 81})
	serves := func(name string) edit {
		return firstEndpoint(func(e *Endpoint) { e.Ports = map[string]uint16{name: 7} })
	}
	for i, c := range []struct {
		edits []edit
		want  uint16
	}{
		{[]edit{ports}, 0},
		{[]edit{ports, withCheck(ProbeHTTPS, nil)}, 8080},
		{[]edit{ports, withCheck(ProbeDNS, nil)}, 53},
		{[]edit{ports, withCheck(ProbeDNS, func(h *HealthCheck) { h.Port = 9 })}, 9},
		{[]edit{ports, withCheck(ProbeTCP, nil), serves("c")}, 7},
		{[]edit{ports, withCheck(ProbeTCP, nil), serves("b")}, 0},
	} {
		s := web(c.edits...)
		if got, probed := s.ProbeAddress(&s.Endpoints[0]); got.Port() != c.want || probed != (c.want != 0) {
			t.Errorf("%d: got %v, want port %d", i, got, c.want)
		}
	}
}

func TestLocality(t *testing.T) {
	here := Locality{NodeName: "node-a.example.org", Addresses: ips("10.62.66.223"), BridgeSubnets: ranges("10.1.0.0/26")}
	for _, c := range []struct {
		address, node string
		want          bool
	}{
		{"10.9.0.1", "Node-A", true},
		{"10.9.0.1", "node-a.lan", false},
		{"10.9.0.1", "node-a.example.org.", true},
		{"10.1.0.1", "node-ab", false},
		{"10.1.0.1", "", true},
		{"10.62.66.223", "", true},
		{"10.1.0.64", "", false},
	} {
		if here.IsLocal(&Endpoint{Address: ip(c.address), Node: c.node}) != c.want {
			t.Errorf("%+v", c)
		}
	}
	if SameNode("10.0.0.1", "10.0.0.2") || !SameNode("10.0.0.1", "10.0.0.1") {
		t.Error("nodes named by address are told apart by their first number")
	}
}
