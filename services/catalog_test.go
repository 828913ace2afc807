package services

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
)

func catalog(list ...*Service) *Catalog { return NewCatalog(list, Cluster{}) }

func named(name string) edit { return func(s *Service) { s.Name.Name = name } }

// everything sets each key that a proxied service can have.
func everything(s *Service) {
	s.ClusterIPs = ips("10.0.0.1", "fd00::1")
	s.Ports = []Port{{Name: "http", Port: 80, TargetPort: 8080, NodePort: 30080}, {Protocol: UDP, Port: 100, EndPort: 200}}
	s.Endpoints = []Endpoint{
		{Address: ip("10.1.0.1"), Node: "node-a", Hostname: "a", Weight: 3},
		{Address: ip("fd00:1::1"), Ports: map[string]uint16{"http": 81}, Backup: true, State: Draining},
	}
	s.ExternalIPs, s.LoadBalancerIPs = ips("192.0.2.1", "192.0.2.2"), ips("192.0.2.3")
	s.LoadBalancerSourceRanges, s.AllowFrom = ranges("10.0.0.0/8"), ranges("10.2.0.0/16", "10.3.0.0/16")
	s.HealthCheckNodePort, s.ExternalPolicy, s.InternalPolicy = 30081, PolicyLocal, PolicyLocal
	s.Affinity, s.AffinityTimeout = AffinityClientIP, DefaultAffinityTimeout
	withCheck(ProbeHTTP, func(h *HealthCheck) { h.Path = "/" })(s)
}

// Nodes of different releases compare revisions, so these must never change.
func TestRevisionsArePinned(t *testing.T) {
	if got := catalog(web(everything), web(named("db"), headless), web(named("alias"), alias("example.org"))).Revision(); got != "befad1e3034b992e" {
		t.Errorf("revision %s", got)
	}
	var none *Catalog
	if got := none.Revision(); got != "e3b0c44298fc1c14" || catalog().Revision() != got {
		t.Errorf("revision of nothing %s", got)
	}
}

func TestTheRevisionIgnoresWhatHasNoMeaning(t *testing.T) {
	want := catalog(web(everything), web(named("b"))).Revision()
	for name, change := range map[string]edit{
		"origin": func(s *Service) { s.Origin = Origin{File: "b.db"} },
		"order": func(s *Service) {
			slices.Reverse(s.ClusterIPs)
			slices.Reverse(s.Ports)
			slices.Reverse(s.Endpoints)
			slices.Reverse(s.ExternalIPs)
			slices.Reverse(s.AllowFrom)
		},
		"repeats": func(s *Service) {
			s.Endpoints, s.ExternalIPs, s.AllowFrom = slices.Repeat(s.Endpoints, 2), slices.Repeat(s.ExternalIPs, 2), slices.Repeat(s.AllowFrom, 2)
		},
		"defaults": func(s *Service) {
			s.AffinityTimeout, s.HealthCheck.Path, s.Endpoints[1].Weight, s.Ports[1].TargetPort = 0, "", 1, 100
		},
		"host bits":   func(s *Service) { s.LoadBalancerSourceRanges = ranges("10.1.2.3/8") },
		"letter case": func(s *Service) { s.Endpoints[0].Node = "Node-A" },
		"where the target port is given": func(s *Service) {
			s.Ports[0].TargetPort, s.Endpoints[0].Ports = 0, map[string]uint16{"http": 8080, "": 100}
		},
	} {
		if catalog(web(named("b")), web(everything, change)).Revision() != want {
			t.Errorf("%s changes the revision", name)
		}
	}
}

func TestEveryChangeOfMeaningIsSeenAndNamed(t *testing.T) {
	before := catalog(web(everything))
	seen := map[string]bool{before.Revision(): true}
	for summary, changes := range map[string][]edit{
		"cluster_ip|headless|external_": {
			func(s *Service) { s.ClusterIPs = s.ClusterIPs[:1] }, headless, alias("a"), alias("b"),
			func(s *Service) { s.ExternalIPs, s.LoadBalancerIPs = s.LoadBalancerIPs, s.ExternalIPs },
		},
		"port": {
			func(s *Service) { s.Ports[0].NodePort++ }, func(s *Service) { s.Ports[1].EndPort++ },
			func(s *Service) { s.Ports[1].Protocol = SCTP }, func(s *Service) { s.Ports[1].Name = "a" }, func(s *Service) { s.HealthCheckNodePort++ },
		},
		"target_port|endpoint 10.1.0.1": {
			func(s *Service) { s.Ports[0].TargetPort++ }, firstEndpoint(func(e *Endpoint) { e.Weight++ }), firstEndpoint(func(e *Endpoint) { e.Backup = true }),
			firstEndpoint(func(e *Endpoint) { e.Node = "b" }), firstEndpoint(func(e *Endpoint) { e.Hostname = "b" }),
		},
		"state ready → down":       {firstEndpoint(func(e *Endpoint) { e.State = Down })},
		"→ 10.1.0.2":               {firstEndpoint(func(e *Endpoint) { e.Address = e.Address.Next() })},
		"policy":                   {func(s *Service) { s.ExternalPolicy = PolicyCluster }, func(s *Service) { s.InternalPolicy = PolicyCluster }},
		"allow_from|source_ranges": {func(s *Service) { s.AllowFrom = nil }, func(s *Service) { s.LoadBalancerSourceRanges = ranges("10.0.0.0/9") }},
		"affinity":                 {func(s *Service) { s.Affinity = AffinityNone }, func(s *Service) { s.AffinityTimeout = time.Second }},
		"health_check": {
			func(s *Service) { s.HealthCheck = nil }, func(s *Service) { s.HealthCheck.Type = ProbeHTTPS }, func(s *Service) { s.HealthCheck.Port = 1 },
			func(s *Service) { s.HealthCheck.Path = "/a" }, func(s *Service) { s.HealthCheck.Interval++ }, func(s *Service) { s.HealthCheck.Timeout++ },
			func(s *Service) { s.HealthCheck.Fall++ }, func(s *Service) { s.HealthCheck.Rise++ },
			func(s *Service) { s.HealthCheck.WhenAllFail = FallbackUse }, func(s *Service) { s.HealthCheck.WhenAllFail = FallbackRefuse },
		},
	} {
		for i, change := range changes {
			after := catalog(web(everything, change))
			if got := after.ChangesSince(before); len(got) != 1 || !regexp.MustCompile(summary).MatchString(summaries(got)[0]) || seen[after.Revision()] {
				t.Errorf("%s, change %d: %v, revision seen before: %v", summary, i, summaries(got), seen[after.Revision()])
			}
			seen[after.Revision()] = true
		}
	}
}

func summaries(changes []Change) (list []string) {
	for _, c := range changes {
		list = append(list, c.Name.Name+" "+fmt.Sprint(c.Differences()))
	}
	return list
}

func TestTheOrderOfPortsCountsWhereItPicksTheProbe(t *testing.T) {
	a, b := Port{Port: 1}, Port{Port: 2}
	if catalog(web(withPorts(a, b), withCheck(ProbeTCP, nil))).Revision() == catalog(web(withPorts(b, a), withCheck(ProbeTCP, nil))).Revision() {
		t.Error("the revision is the same")
	}
}

func TestChangesAreSortedAndShort(t *testing.T) {
	many := func(s *Service) {
		for i := range 8 {
			s.Endpoints = append(s.Endpoints, Endpoint{Address: ip("10.2.0.1"), Port: uint16(1 + i)})
		}
	}
	before := catalog(web(named("a")), web(named("c")), web(named("d")), web(named("e")))
	got := summaries(catalog(web(named("d"), many), web(named("c")), web(named("b"))).ChangesSince(before))
	want := []string{"a [removed", "b [added", "10.2.0.1:5, 10.2.0.1:6 and 2 more", "e [removed"}
	if !slices.EqualFunc(got, want, strings.Contains) || len(before.ChangesSince(nil)) != 4 {
		t.Errorf("got %q", got)
	}
}

func TestAnyRunOfChangesEqualsAFreshCatalog(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 4))
	var current *Catalog
	plain := map[Name]*Service{}
	for step := range 500 {
		before, was := current, maps.Clone(plain)
		var (
			set    []*Service
			remove []Name
		)
		for range r.IntN(4) {
			name := Name{"shop", fmt.Sprint("s", r.IntN(80))}
			remove = append(remove, name)
			delete(plain, name)
		}
		for range r.IntN(6) {
			s := web(named(fmt.Sprint("s", r.IntN(80))), withPorts(Port{Port: uint16(1 + r.IntN(3))}))
			set, plain[s.Name] = append(set, s), s
		}
		current = current.With(set, remove)
		fresh := catalog(slices.Collect(maps.Values(plain))...)
		if !slices.Equal(current.Services(), fresh.Services()) || current.Revision() != fresh.Revision() || current.Size() != fresh.Size() {
			t.Fatalf("step %d: they differ", step)
		}
		var want []Change
		for i := range 80 {
			name := Name{"shop", fmt.Sprint("s", i)}
			if current.Find(name) != plain[name] {
				t.Fatalf("step %d: Find is wrong for %s", step, name)
			}
			if a, b := was[name], plain[name]; a != b && (a == nil || b == nil || a.Ports[0] != b.Ports[0]) {
				want = append(want, Change{name, a, b})
			}
		}
		slices.SortFunc(want, func(a, b Change) int { return a.Name.Compare(b.Name) })
		for _, c := range []*Catalog{current, fresh} {
			if got := c.ChangesSince(before); !slices.Equal(got, want) {
				t.Fatalf("step %d: %v, want %v", step, summaries(got), summaries(want))
			}
		}
		one, other := current.ChangesSince(before), current.ChangesSince(before)
		if step > 0 && len(want) > 0 && &one[0] != &other[0] {
			t.Fatalf("step %d: each reader has the list of changes worked out again", step)
		}
	}
}
