package diff

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/dataplane/iptables"
	"stillproxy/internal/plan"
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

func catalogOf(list ...*services.Service) *services.Catalog {
	return services.NewCatalog(slices.Clone(list), services.Cluster{})
}

func rulesFor(catalog *services.Catalog) render.RuleSet {
	pods := []netip.Prefix{netip.MustParsePrefix("172.20.0.0/16")}
	host := plan.Host{Locality: services.Locality{BridgeSubnets: pods}, PodRanges: pods, MarkBit: 14}
	return render.New(plan.New(services.IPv4, catalog, nil, host), render.Options{}).Rules()
}

// between compares a kernel that holds the rules, and all their jumps. receipt may be nil.
func between(kernel render.RuleSet, receipt, wanted *services.Catalog) *Difference {
	dump := iptables.Dump{"filter": {Chains: kernel[render.Filter]}, "nat": {Chains: kernel[render.NAT]}}
	isJump := func(l backend.Listing) bool { return !strings.HasPrefix(l.Name, render.ChainPrefix) }
	list := func(family services.Family, catalog *services.Catalog) (have, want []backend.Listing, err error) {
		if family == services.IPv4 {
			have, want = dump.Listings(rulesFor(catalog))
		}
		return have, slices.DeleteFunc(want, isJump), nil
	}
	d, _ := compareRules(wanted, func() *services.Catalog { return receipt }, list)
	return d
}

func printed(d *Difference) string {
	var text strings.Builder
	s := screen.New(&text)
	d.Print(s, PrintOptions{All: true})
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
			old, action := service(n), Action([]rune("+~-                 ")[random.IntN(20)])
			now := old
			if action == Alter {
				now = service(n)
				edits[random.IntN(len(edits))](now)
			}
			if action != Add {
				before = append(before, old)
			}
			if action != Remove {
				after = append(after, now)
			}
			if action != " " {
				want = append(want, fmt.Sprint(action, " ", old.Name))
			}
		}
		d := between(rulesFor(catalogOf(before...)), catalogOf(before...), catalogOf(after...))
		for _, c := range d.Services {
			got = append(got, fmt.Sprint(c.Action, " ", c.Subject))
			if len(c.Details) == 0 || strings.Contains(fmt.Sprint(c.Details), render.ChainPrefix) {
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
	receipt, wanted := catalogOf(list[:19]...), catalogOf(list...)
	have, want := rulesFor(receipt), rulesFor(wanted)
	unedited := printed(between(have, receipt, wanted))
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
					if printed(between(have, receipt, wanted)) == unedited {
						t.Errorf("in %s, %q became %q unseen", chain, line, edited)
					}
				}
			}
			chains[chain] = body
		}
	}
}

func TestAMovedRuleGoesAndComes(t *testing.T) {
	have := []backend.Line{{Text: "a"}, {Text: "c"}, {Text: "b"}, {Text: "x"}}
	want := []backend.Line{{Text: "a"}, {Text: "b"}, {Text: "c"}}
	if got := fmt.Sprint(lineChanges(place{}, have, want)); got != "[- b - x + b]" {
		t.Errorf("got %s", got)
	}
}

func TestTheReceiptTellsAnEditFromDrift(t *testing.T) {
	edited := service(1)
	edited.Ports[0].TargetPort = 8080
	old, now := catalogOf(service(1), service(2)), catalogOf(edited, service(2))
	tampered := rulesFor(old)
	for chain, body := range tampered[render.NAT] {
		if strings.Contains(body, "172.20.0.1:80") {
			tampered[render.NAT][chain] = "-j LOG\n" + body
		}
	}
	for name, c := range map[string]struct {
		kernel          render.RuleSet
		receipt, wanted *services.Catalog
		says, omits     string
	}{
		"an edit":                       {rulesFor(old), old, now, `~  shop/s00001  target_port 80 → 8080`, "DNAT"},
		"drift":                         {tampered, old, old, `~  shop/s00001  - -A \S+ -j LOG`, "target_port"},
		"both in one service":           {tampered, old, now, `8080\n +- -A \S+ -j LOG`, "DNAT"},
		"an edit with no receipt":       {rulesFor(old), nil, now, `(?s)~  shop/s00001 .*\+ -A .*172.20.0.1:8080`, "s00002"},
		"a removal with no receipt":     {rulesFor(old), nil, catalogOf(service(1)), `-  shop/s00002 `, "~  shop"},
		"a sync ahead of its receipt":   {rulesFor(now), old, now, "no difference", "shop"},
		"a receipt and an empty kernel": {render.RuleSet{}, old, old, "2 services to add", "STILL"},
	} {
		got := printed(between(c.kernel, c.receipt, c.wanted))
		if !regexp.MustCompile(c.says).MatchString(got) || strings.Contains(got, c.omits) {
			t.Errorf("%s: got\n%s", name, got)
		}
	}
}
