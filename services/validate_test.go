package services

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/conditions"
)

// allKeys gives each key a line of its own, so that a problem's line tells its key.
var allKeys = []Key{
	"", KeyClusterIP, KeyExternalName, KeyPorts, KeyEndpoints, KeyExternalIPs, KeyLoadBalancerIPs, KeyLoadBalancerSourceRanges,
	KeyAllowFrom, KeyHealthCheckNodePort, KeyExternalPolicy, KeyInternalPolicy, KeyAffinity, KeyAffinityTimeout, KeyHealthCheck,
}

func withLines(s *Service) {
	for i, key := range allKeys[1:] {
		s.Origin.Keys = append(s.Origin.Keys, KeyLine{key, i + 2})
	}
}

func wantOne(t *testing.T, got []conditions.Condition, key Key, words string) {
	t.Helper()
	if len(got) != 1 || got[0].File != "a.toml" || got[0].Service == "" || allKeys[got[0].Line-1] != key || !strings.Contains(got[0].Message, words) {
		t.Errorf("got %v, want one at %q with %q", got, key, words)
	}
}

func firstEndpoint(change func(*Endpoint)) edit { return func(s *Service) { change(&s.Endpoints[0]) } }

func headless(s *Service) { s.ClusterIPs, s.Headless = nil, true }

func alias(name string) edit {
	return func(s *Service) { s.ClusterIPs, s.ExternalName = nil, name }
}

func TestValidServices(t *testing.T) {
	for name, edits := range map[string][]edit{
		"plain":             nil,
		"no endpoints":      {withEndpoints()},
		"headless, no port": {headless, withPorts()},
		"alias":             {alias("_db.Example.org."), withPorts(), withEndpoints()},
		"two protocols":     {withPorts(Port{Port: 53, NodePort: 30053}, Port{Protocol: UDP, Port: 53, NodePort: 30053})},
		"touching ranges":   {withPorts(Port{Port: 1, EndPort: 9}, Port{Port: 10, EndPort: 65535})},
		"a line twice":      {withEndpoints(Endpoint{Address: ip("10.1.0.1")}, Endpoint{Address: ip("10.1.0.1"), Weight: 1})},
		"one host, 2 ports": {withEndpoints(Endpoint{Address: ip("10.1.0.1"), Port: 1}, Endpoint{Address: ip("10.1.0.1"), Port: 2, Weight: 1000})},
		"check with a port": {withCheck(ProbeDNS, func(h *HealthCheck) { h.Port = 53 })},
	} {
		if problems, warnings := web(edits...).Validate(); len(problems)+len(warnings) > 0 {
			t.Errorf("%s: %v %v", name, problems, warnings)
		}
	}
}

func TestAddressesThatCannotBeReachedAreInvalid(t *testing.T) {
	for text, words := range map[string]string{
		"127.0.0.2": "loopback", "::1": "loopback", "169.254.0.1": "link-local", "fe80::1": "link-local",
		"224.0.0.1": "multicast", "ff02::1": "multicast", "0.0.0.0": "unspecified", "::": "unspecified",
		"255.255.255.255": "broadcast", "::ffff:10.0.0.1": "write 10.0.0.1", "fd00::1%eth0": "zone",
	} {
		for key, change := range map[Key]edit{
			KeyClusterIP:       func(s *Service) { s.ClusterIPs = ips(text) },
			KeyEndpoints:       withEndpoints(Endpoint{Address: ip(text)}),
			KeyExternalIPs:     func(s *Service) { s.ExternalIPs = ips(text) },
			KeyLoadBalancerIPs: func(s *Service) { s.LoadBalancerIPs = ips(text) },
		} {
			problems, _ := web(withLines, change).Validate()
			wantOne(t, problems, key, words)
		}
	}
}

func TestInvalidServices(t *testing.T) {
	own := firstEndpoint(func(e *Endpoint) { e.Port = 1 })
	serves := func(name string, number uint16) edit {
		return firstEndpoint(func(e *Endpoint) { e.Ports = map[string]uint16{name: number} })
	}
	for _, c := range []struct {
		key   Key
		words string
		edits []edit
	}{
		{"", "not a valid name", []edit{func(s *Service) { s.Name.Name = "a b" }}},
		{KeyClusterIP, "missing", []edit{alias("")}},
		{KeyClusterIP, "at once", []edit{func(s *Service) { s.Headless = true }}},
		{KeyClusterIP, "more than one IPv4", []edit{func(s *Service) { s.ClusterIPs = ips("10.0.0.1", "10.0.0.2") }}},
		{KeyExternalName, "only a DNS alias", []edit{func(s *Service) { s.ExternalName = "a" }}},
		{KeyExternalName, "not a host name", []edit{alias("http://a")}},
		{KeyExternalName, "not a host name", []edit{alias("\u212a.org")}},
		{KeyPorts, "no ports", []edit{withPorts()}},
		{KeyPorts, "no number", []edit{withPorts(Port{})}},
		{KeyPorts, "backwards", []edit{withPorts(Port{Port: 9, EndPort: 1})}},
		{KeyPorts, "never remapped", []edit{withPorts(Port{Port: 1, EndPort: 9, TargetPort: 2})}},
		{KeyPorts, "never remapped", []edit{withPorts(Port{Port: 1, EndPort: 9, NodePort: 2})}},
		{KeyPorts, "no node ports", []edit{headless, withPorts(Port{Port: 1, NodePort: 2})}},
		{KeyPorts, "port name", []edit{withPorts(Port{Name: `a"`, Port: 1})}},
		{KeyPorts, "overlap", []edit{withPorts(Port{Port: 1}, Port{Port: 1})}},
		{KeyPorts, "overlap", []edit{withPorts(Port{Port: 9}, Port{Port: 1, EndPort: 9})}},
		{KeyPorts, "two ports are named", []edit{withPorts(Port{Name: "a", Port: 1}, Port{Name: "a", Port: 2})}},
		{KeyPorts, "given twice", []edit{withPorts(Port{Port: 1, NodePort: 3}, Port{Port: 2, NodePort: 3})}},
		{KeyPorts, "number of an unnamed", []edit{withPorts(Port{Port: 1}, Port{Port: 2}, Port{Name: "1", Port: 3})}},
		{KeyPorts, "past the limit", []edit{withPorts(make([]Port, 1001)...), withEndpoints(make([]Endpoint, 1000)...)}},
		{KeyHealthCheckNodePort, "also the node port", []edit{func(s *Service) { s.Ports[0].NodePort, s.HealthCheckNodePort = 3, 3 }}},
		{KeyEndpoints, "hostname", []edit{firstEndpoint(func(e *Endpoint) { e.Hostname = "a.b" })}},
		{KeyEndpoints, "node's host name", []edit{firstEndpoint(func(e *Endpoint) { e.Node = "a\n" })}},
		{KeyEndpoints, "both port and ports", []edit{own, serves("http", 1)}},
		{KeyEndpoints, "has 2 ports", []edit{own, withPorts(Port{Port: 1}, Port{Port: 2})}},
		{KeyEndpoints, "never remapped", []edit{own, withPorts(Port{Port: 1, EndPort: 2})}},
		{KeyEndpoints, "the service has none", []edit{own, headless, withPorts()}},
		{KeyEndpoints, "no port of that name", []edit{serves("https", 1)}},
		{KeyEndpoints, "moves the range", []edit{serves("a", 5), withPorts(Port{Name: "a", Port: 1, EndPort: 2})}},
		{KeyEndpoints, "listed twice", []edit{withEndpoints(Endpoint{Address: ip("10.1.0.1")}, Endpoint{Address: ip("10.1.0.1"), Port: 8080, State: Down})}},
		{KeyAffinityTimeout, "1s to 24h", []edit{func(s *Service) { s.AffinityTimeout = 25 * time.Hour }}},
		{KeyAffinityTimeout, "whole seconds", []edit{func(s *Service) { s.AffinityTimeout = time.Millisecond }}},
		{KeyHealthCheck, "suits a dns", []edit{withCheck(ProbeDNS, nil)}},
		{KeyHealthCheck, "at least 10ms", []edit{withCheck(ProbeTCP, func(h *HealthCheck) { h.Interval = 0 })}},
		{KeyHealthCheck, "has no path", []edit{withCheck(ProbeTCP, func(h *HealthCheck) { h.Path = "/" })}},
		{KeyHealthCheck, "not valid", []edit{withCheck(ProbeHTTP, func(h *HealthCheck) { h.Path = "healthz" })}},
		{KeyHealthCheck, "not valid", []edit{withCheck(ProbeHTTP, func(h *HealthCheck) { h.Path = "/\r\nHost:a" })}},
	} {
		problems, _ := web(append(c.edits, withLines)...).Validate()
		wantOne(t, problems, c.key, c.words)
	}
}

func TestPartsWithNoEffectAreWarnings(t *testing.T) {
	for key, change := range map[Key]edit{
		KeyEndpoints:   withEndpoints(Endpoint{Address: ip("fd00::1")}, Endpoint{Address: ip("fd00::2")}),
		KeyExternalIPs: func(s *Service) { s.ExternalIPs = ips("fd00::1") },
	} {
		problems, warnings := web(withLines, change).Validate()
		wantOne(t, slices.Concat(problems, problems, warnings), key, "no IPv6 cluster IP")
	}
}

func TestValidationAgainstTheHostsSettings(t *testing.T) {
	for _, own := range [][]netip.Prefix{nil, ranges("fd00::/64"), ranges("10.9.0.0/24", "10.0.0.0/24")} {
		if problems, warnings := web(withPorts(Port{Port: 22})).ValidateIn(own, []uint16{22}); len(problems)+len(warnings) > 0 {
			t.Errorf("in %v: %v %v", own, problems, warnings)
		}
	}
	problems, _ := web(withLines).ValidateIn(ranges("10.9.0.0/24", "fd00::/64"), nil)
	wantOne(t, problems, KeyClusterIP, "outside the service range 10.9.0.0/24:")
	problems, _ = web(withLines, withPorts(Port{Port: 80, NodePort: 22})).ValidateIn(nil, []uint16{22})
	wantOne(t, problems, KeyPorts, "protected_ports")
	problems, _ = web(withLines, func(s *Service) { s.HealthCheckNodePort = 22 }).ValidateIn(nil, []uint16{22})
	wantOne(t, problems, KeyHealthCheckNodePort, "protected_ports")
	_, warnings := web(withLines).ValidateIn(ranges("10.0.0.0/8"), nil)
	wantOne(t, warnings, KeyEndpoints, "translated only once")
}
