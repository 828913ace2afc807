package diff

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/dataplane/iptables"
	"stillproxy/internal/screen"
	"stillproxy/render"
	"stillproxy/services"
)

func service(n int) *services.Service {
	return &services.Service{
		Name:       services.Name{Namespace: "shop", Name: fmt.Sprintf("s%05d", n)},
		ClusterIPs: []netip.Addr{netip.AddrFrom4([4]byte{172, 21, byte(n >> 8), byte(n)})},
		Ports:      []services.Port{{Port: 80, NodePort: uint16(20000 + n)}},
		Endpoints:  []services.Endpoint{{Address: netip.AddrFrom4([4]byte{172, 20, byte(n >> 8), byte(n)})}, {Address: netip.MustParseAddr("10.0.0.1")}},
	}
}

func rulesFor(list []*services.Service) render.RuleSet {
	pods := []netip.Prefix{netip.MustParsePrefix("172.20.0.0/16")}
	host := render.Host{Locality: services.Locality{BridgeSubnets: pods}, PodRanges: pods, MarkBit: 14}
	return render.Render(services.IPv4, services.NewCatalog(list, services.Cluster{}, nil), nil, host, nil).Rules
}

func between(have, want render.RuleSet) *Difference {
	return compareRules([]*backend.Comparison{iptables.Compare(services.IPv4, have, want, nil)})
}

func printed(d *Difference) string {
	var text strings.Builder
	s := screen.New(&text)
	d.Print(s, PrintOptions{})
	_ = s.Flush()
	return text.String()
}

func TestExactlyTheChangedServicesAreNamed(t *testing.T) {
	edits := []func(*services.Service){
		func(s *services.Service) { s.Endpoints = s.Endpoints[1:] },
		func(s *services.Service) { s.Endpoints[0].Weight = 2 },
		func(s *services.Service) { s.Ports[0].Name = "http" },
		func(s *services.Service) { s.Ports[0].NodePort = 0 },
		func(s *services.Service) { s.ExternalPolicy = services.PolicyLocal },
		func(s *services.Service) { s.Affinity = services.AffinityClientIP },
		func(s *services.Service) { s.AllowFrom = []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")} },
		func(s *services.Service) { s.ExternalIPs = []netip.Addr{s.Endpoints[0].Address} },
	}
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		var before, after []*services.Service
		var want, got []string
		for n := range 1 + random.IntN(400) {
			old, action := service(n), backend.Action(random.IntN(20))
			now := old
			if action == backend.Alter {
				now = service(n)
				edits[random.IntN(len(edits))](now)
			}
			if action != backend.Add {
				before = append(before, old)
			}
			if action != backend.Remove {
				after = append(after, now)
			}
			if action <= backend.Remove {
				want = append(want, fmt.Sprint(action, old.Name))
			}
		}
		d := between(rulesFor(before), rulesFor(after))
		for _, c := range d.Services {
			got = append(got, fmt.Sprint(c.Action, " ", c.Subject))
			if len(c.Details) == 0 || strings.Contains(c.Details[0], render.ChainPrefix) {
				t.Errorf("seed %d: %+v is not told in a service's terms", seed, c)
			}
		}
		if !slices.Equal(got, want) || len(d.Shared) > 0 {
			t.Errorf("seed %d: got %v and %v, want %v", seed, got, d.Shared, want)
		}
	}
}

func TestEveryEditOfEveryRuleShows(t *testing.T) {
	var list []*services.Service
	for n := range 20 {
		list = append(list, service(n))
	}
	// The last service is new, so the trees are reshaped around each edit.
	have, want := rulesFor(list[:19]), rulesFor(list)
	unedited := printed(between(have, want))
	for table, chains := range have {
		for chain, body := range chains {
			if want[table][chain] == "" {
				continue
			}
			for line := range strings.Lines(body) {
				if !strings.Contains(want[table][chain], line) {
					continue
				}
				for _, edited := range []string{"", "-i eth9 " + line, line + "-j DROP\n"} {
					chains[chain] = strings.Replace(body, line, edited, 1)
					if printed(between(have, want)) == unedited {
						t.Errorf("in %s, %q became %q unseen", chain, line, edited)
					}
				}
			}
			chains[chain] = body
		}
	}
}

func TestAMovedRuleGoesAndComes(t *testing.T) {
	got := backend.RuleChanges([]string{"a", "c", "b", "x"}, []string{"a", "b", "c"}, "")
	if want := []string{"- b", "- x", "+ b"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func BenchmarkCompare(b *testing.B) {
	for _, size := range []int{1000, 10_000} {
		var list []*services.Service
		for n := range size {
			list = append(list, service(n))
		}
		want := rulesFor(list)
		for name, have := range map[string]render.RuleSet{"one": rulesFor(list[1:]), "all": {}} {
			b.Run(fmt.Sprint(name, "-of-", size), func(b *testing.B) {
				for b.Loop() {
					between(have, want)
				}
			})
		}
	}
}

// A port's chain is named after its label, which both edits change.
func TestEndpointsShowWhenThePortIsRelabelled(t *testing.T) {
	for name, edit := range map[string]func(*services.Service){
		"renamed":             func(s *services.Service) { s.Ports[0].Name = "http" },
		"second unnamed port": func(s *services.Service) { s.Ports = append(s.Ports, services.Port{Port: 81}) },
	} {
		now := service(1)
		edit(now)
		now.Endpoints[1].Address = netip.MustParseAddr("10.0.0.2")
		got := printed(between(rulesFor([]*services.Service{service(1)}), rulesFor([]*services.Service{now})))
		if !strings.Contains(got, "+10.0.0.2:80") || !strings.Contains(got, "-10.0.0.1:80") || strings.Contains(got, "172.20.0.1:80") {
			t.Errorf("%s: got\n%s", name, got)
		}
	}
}

func TestACommentIsNotReadAsOptions(t *testing.T) {
	want := rulesFor([]*services.Service{service(1)})
	for _, comment := range []string{"see --to-destination ] x", "was --to-destination 10.9.9.9:80", "wait --seconds 5 more"} {
		have, chain := rulesFor([]*services.Service{service(1)}), render.Picks(service(1))[0].Chain
		stray := `-m comment --comment "` + comment + `" -j LOG`
		have[render.NAT][chain] = stray + "\n" + have[render.NAT][chain]
		if got := between(have, want).Services[0].Details; !slices.Equal(got, []string{"foreign rule: -A " + chain + " " + stray}) {
			t.Errorf("got %q", got)
		}
	}
}
