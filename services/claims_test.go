package services

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"stillproxy/internal/conditions"
)

func TestAConflictNamesBothServices(t *testing.T) {
	var claims Claims
	first := web(withPorts(Port{Port: 80, EndPort: 90}, Port{Port: 443, NodePort: 30443}))
	if holder, problem := claims.Add(first); holder != nil {
		t.Fatal(problem)
	}
	other := func(s *Service) { s.Name.Name, s.ClusterIPs = "other", ips("10.0.0.2") }
	for _, c := range []struct {
		key   Key
		words string
		edits []edit
	}{
		{"", "also defined at a.toml:1", nil},
		{KeyExternalIPs, "10.0.0.1 port 80/tcp is already used by shop/web (a.toml:1)", []edit{other, func(s *Service) { s.ExternalIPs = ips("10.0.0.1") }}},
		{KeyPorts, "node port 30443/tcp", []edit{other, withPorts(Port{Port: 1, NodePort: 30443})}},
		{KeyHealthCheckNodePort, "node port 30443/tcp", []edit{other, func(s *Service) { s.HealthCheckNodePort = 30443 }}},
	} {
		holder, problem := claims.Add(web(append(c.edits, withLines)...))
		if wantOne(t, []conditions.Condition{problem}, c.key, c.words); holder != first {
			t.Errorf("the holder is %v", holder)
		}
	}
}

// spelledOut lists everything that a service claims, port by port.
func spelledOut(s *Service) []string {
	all := []string{s.Name.String()}
	if s.Headless {
		return all
	}
	for _, p := range s.Ports {
		for _, address := range slices.Concat(s.ClusterIPs, s.ExternalIPs, s.LoadBalancerIPs) {
			for port := p.Port; port <= p.Last(); port++ {
				all = append(all, fmt.Sprint(address, " ", p.Protocol, " ", port))
			}
		}
		if p.NodePort != 0 {
			all = append(all, fmt.Sprint(p.Protocol, " ", p.NodePort))
		}
	}
	if s.HealthCheckNodePort != 0 {
		all = append(all, fmt.Sprint(TCP, " ", s.HealthCheckNodePort))
	}
	return all
}

func crowdedService(r *rand.Rand) *Service {
	address := func() string { return fmt.Sprint("10.0.0.", 1+r.IntN(3)) }
	rarely := func(limit int) uint16 { return uint16(max(0, r.IntN(3*limit)-2*limit)) }
	for {
		s := &Service{Name: Name{"a", fmt.Sprint(r.IntN(30))}, ClusterIPs: ips(address()), HealthCheckNodePort: rarely(9)}
		if r.IntN(3) == 0 {
			s.ExternalIPs, s.LoadBalancerIPs = ips(address()), ips(address())
		}
		for range 1 + r.IntN(3) {
			port := uint16(1 + r.IntN(30))
			s.Ports = append(s.Ports, Port{Protocol: Protocol(r.IntN(2)), Port: port, EndPort: port + rarely(6), NodePort: rarely(9)})
		}
		if r.IntN(10) == 0 {
			headless(s)
		}
		if problems, _ := s.Validate(); len(problems) == 0 {
			return s
		}
	}
}

func TestClaimsAgreeWithAPlainList(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	var claims Claims
	var held []*Service
	holders := map[string]*Service{}
	for step := range 5000 {
		if len(held) > 0 && r.IntN(4) == 0 {
			i := r.IntN(len(held))
			claims.Remove(held[i])
			for _, thing := range spelledOut(held[i]) {
				delete(holders, thing)
			}
			held = slices.Delete(held, i, i+1)
		}
		s := crowdedService(r)
		var rivals []*Service
		for _, thing := range spelledOut(s) {
			if holder := holders[thing]; holder != nil {
				rivals = append(rivals, holder)
			}
		}
		holder, _ := claims.Add(s)
		if (holder != nil || len(rivals) > 0) && !slices.Contains(rivals, holder) {
			t.Fatalf("step %d: %+v meets %v, want one of %v", step, s, holder, rivals)
		}
		if holder != nil {
			claims.Remove(s) // it holds nothing, so this must free nothing
			continue
		}
		held = append(held, s)
		for _, thing := range spelledOut(s) {
			holders[thing] = s
		}
	}
	for _, s := range held {
		claims.Remove(s)
	}
	if len(claims.names)+len(claims.ports) > 0 {
		t.Errorf("left behind: %v", claims)
	}
}
