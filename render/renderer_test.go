package render

import (
	"flag"
	"maps"
	"math/rand/v2"
	"net/netip"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"stillproxy/internal/plan"
	"stillproxy/internal/testing/fixtures/churn"
	"stillproxy/services"
	"stillproxy/services/tomlfile"
)

var update = flag.Bool("update", false, "rewrite the golden files")

func prefixes(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

func nodeA() plan.Host {
	return plan.Host{
		Locality: services.Locality{
			NodeName:      "node-a",
			Addresses:     []netip.Addr{netip.MustParseAddr("10.62.66.223"), netip.MustParseAddr("172.20.10.65")},
			BridgeSubnets: prefixes("172.20.10.64/26", "fd00:20:64::/64"),
		},
		ServiceRanges:  prefixes("172.21.0.0/16", "fd00:21::/112"),
		PodRanges:      prefixes("172.20.0.0/16", "fd00:20::/32"),
		ProtectedPorts: []uint16{22},
		MarkBit:        14,
		OpenBridge:     "docker0",
	}
}

func catalogOf(t *testing.T, text string) *services.Catalog {
	t.Helper()
	document, problems := tomlfile.Parse("test.toml", []byte(text))
	if len(problems) > 0 {
		t.Fatal(problems)
	}
	return services.NewCatalog(document.Services, services.Cluster{})
}

func TestRulesMatchTheGoldenFiles(t *testing.T) {
	text, err := os.ReadFile("testdata/services.toml")
	if err != nil {
		t.Fatal(err)
	}
	host := nodeA()
	host.DNSAddresses, host.DNSPort = []netip.Addr{netip.MustParseAddr("172.21.0.10")}, 10053
	for _, family := range services.Families() {
		got := rendererOf(family, catalogOf(t, string(text)), host).Rules().Text()
		golden := "testdata/" + strings.ToLower(family.String()) + ".rules"
		if *update {
			if err := os.WriteFile(golden, got, 0o644); err != nil {
				t.Fatal(err)
			}
		}
		if want, _ := os.ReadFile(golden); string(got) != string(want) {
			t.Errorf("%s differs; run with -update and read the change:\n%s", golden, got)
		}
	}
}

func rendererOf(family services.Family, catalog *services.Catalog, host plan.Host) *Renderer {
	return New(plan.New(family, catalog, nil, host), Options{})
}

// apply does to rules what a kernel would, and fails if the change does not start from them.
func apply(t *testing.T, rules RuleSet, c Change) {
	t.Helper()
	for table := range rules {
		for name, body := range c.Before[table] {
			if had, exists := rules[table][name]; !exists || had != body {
				t.Fatalf("the change starts from another %s:\n%s", name, body)
			}
			delete(rules[table], name)
		}
		for name, body := range c.After[table] {
			if _, exists := rules[table][name]; exists {
				t.Fatalf("the change takes %s for new", name)
			}
			rules[table][name] = body
		}
	}
}

func TestChangesAddUpToAFreshRender(t *testing.T) {
	for seed := range uint64(12) {
		r := rand.New(rand.NewPCG(seed, 2))
		family, options := services.Family(seed%2), Options{OpeningsOnly: seed%3 == 0}
		world, host := churn.NewWorld(r, 60), nodeA()
		from := plan.New(family, nil, nil, host)
		renderer := New(from, options)
		kernel := renderer.Rules()
		for step := range 30 {
			if r.IntN(5) == 0 {
				host.MasqueradeAll, host.NodeName = !host.MasqueradeAll, []string{"node-a", "node-b"}[r.IntN(2)]
				host.MarkBit, host.SeparateLANs = uint8(r.IntN(32)), []string{"eth0", "eth1"}[:2*r.IntN(2)]
			}
			to := plan.New(family, world.Step(), nil, host)
			first, second := renderer.Split(renderer.Apply(to.Since(from)))
			apply(t, kernel, first)
			apply(t, kernel, second)
			from = to
			if fresh := New(to, options).Rules(); !reflect.DeepEqual(kernel, fresh) || !reflect.DeepEqual(renderer.Rules(), fresh) {
				t.Fatalf("seed %d, step %d: a fresh render differs", seed, step)
			}
		}
	}
}

func TestOrderInTheFilesDoesNotShowInTheRules(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 3))
	catalog := churn.NewWorld(r, 100).Step()
	var reversed []*services.Service
	for _, s := range catalog.Services() {
		twin := *s
		twin.Ports, twin.Endpoints, twin.AllowFrom = slices.Clone(s.Ports), slices.Clone(s.Endpoints), slices.Clone(s.AllowFrom)
		slices.Reverse(twin.Ports)
		slices.Reverse(twin.Endpoints)
		slices.Reverse(twin.AllowFrom)
		reversed = append(reversed, &twin)
	}
	want := rendererOf(services.IPv4, catalog, nodeA()).Rules()
	got := rendererOf(services.IPv4, services.NewCatalog(reversed, services.Cluster{}), nodeA()).Rules()
	if !reflect.DeepEqual(got, want) || len(reversed) == 0 {
		t.Errorf("%d services give\n%s", len(reversed), got.Text())
	}
}

func TestChangeOfARemoteEndpointChangesOneChain(t *testing.T) {
	const head = "[services.other]\ncluster_ip = '172.21.0.2'\nports = 80\n[services.nc-service]\ncluster_ip = '172.21.145.28'\nports = 5000\n"
	before := plan.New(services.IPv4, catalogOf(t, head+"endpoints = '172.20.10.130'"), nil, nodeA())
	for _, endpoints := range []string{"endpoints = '172.20.10.131'", ""} {
		c := New(before, Options{}).Apply(plan.New(services.IPv4, catalogOf(t, head+endpoints), nil, nodeA()).Since(before))
		const chain = "STILL-SVC-362XK5X6TGXLXGID"
		if c.Before[NAT][chain] == c.After[NAT][chain] {
			t.Errorf("%q leaves the service's chain as it is", endpoints)
		}
		if c.Before[NAT][chain] = c.After[NAT][chain]; !reflect.DeepEqual(c.Before, c.After) {
			t.Errorf("%q changes more:\n%s", endpoints, c.After.Text())
		}
	}
}

func TestOpeningsAloneAreThoseOfIPTablesMode(t *testing.T) {
	p := plan.New(services.IPv4, churn.NewWorld(rand.New(rand.NewPCG(4, 4)), 100).Step(), nil, nodeA())
	all, openings := New(p, Options{}).Rules(), New(p, Options{OpeningsOnly: true}).Rules()
	all[Filter][chainMatched] = lines(translated + "-j ACCEPT")
	reached, _ := all[Filter].Walk([]string{chainInput, chainForward, chainDocker, chainDockerTo})
	want := Chains{}
	for _, name := range reached {
		want[name] = all[Filter][name]
	}
	if !maps.Equal(openings[Filter], want) || len(openings[NAT]) > 0 || want[chainMatchPorts] == "" {
		t.Errorf("got\n%s", openings.Text())
	}
}
