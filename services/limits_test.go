package services

import "testing"

func TestLargeClustersFitAndShortFilesThatMultiplyDoNot(t *testing.T) {
	for name, c := range map[string]struct {
		services, ports, endpoints int
		probed, fits               bool
	}{
		"all services and endpoints":       {MaxServices, 1, MaxEndpoints / MaxServices, false, true},
		"all services, with two ports":     {MaxServices, 2, 5, false, true},
		"250,000 probed endpoints":         {10_000, 4, 25, true, true},
		"ten ports on each":                {10_000, 10, 10, false, true},
		"an ingress on 5,000 nodes":        {1, 40, 5000, true, true},
		"a media server with listed ports": {1, 20_000, 3, false, true},
		"one square":                       {1, 999, 999, false, false},
		"many small squares":               {40, 100, 100, false, false},
		"only ports":                       {400, 1000, 0, false, false},
	} {
		s := &Service{Ports: make([]Port, c.ports), Endpoints: make([]Endpoint, c.endpoints)}
		if c.probed {
			s.HealthCheck = &HealthCheck{}
		}
		if fits := s.Rules() <= maxRulesPerService && c.services*s.Rules() <= MaxRules; fits != c.fits {
			t.Errorf("%s: %d rules each, fits: %v", name, s.Rules(), fits)
		}
	}
}

func TestAHashOfTheSourceCountsItsRules(t *testing.T) {
	for endpoints, want := range map[int]int{10: 81, 5000: 5601} {
		s := &Service{Ports: make([]Port, 1), Endpoints: make([]Endpoint, endpoints), Balance: BalanceSource}
		if got := s.Rules(); got != want {
			t.Errorf("%d endpoints count as %d rules, want %d", endpoints, got, want)
		}
	}
}
