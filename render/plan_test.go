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

func nodeA() Host {
	return Host{
		Locality: services.Locality{
			NodeName:      "node-a",
			Addresses:     []netip.Addr{netip.MustParseAddr("10.62.66.223"), netip.MustParseAddr("172.20.10.65")},
			BridgeSubnets: prefixes("172.20.10.64/26", "fd00:20:64::/64"),
		},
		ServiceRanges:  prefixes("172.21.0.0/16", "fd00:21::/112"),
		PodRanges:      prefixes("172.20.0.0/16", "fd00:20::/32"),
		ProtectedPorts: []uint16{22},
		MarkBit:        14,
		RandomFully:    true,
		OpenBridge:     "docker0",
	}
}

func catalogOf(t *testing.T, text string) *services.Catalog {
	t.Helper()
	document, problems := tomlfile.Parse("test.toml", []byte(text))
	if len(problems) > 0 {
		t.Fatal(problems)
	}
	return services.NewCatalog(document.Services, services.Cluster{}, nil)
}

func TestRulesMatchTheGoldenFiles(t *testing.T) {
	text, err := os.ReadFile("testdata/services.toml")
	if err != nil {
		t.Fatal(err)
	}
	host := nodeA()
	host.DNSAddresses, host.DNSPort = []netip.Addr{netip.MustParseAddr("172.21.0.10")}, 10053
	for _, family := range services.Families() {
		got := Render(family, catalogOf(t, string(text)), nil, host, nil).Rules.Text()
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

func TestPreviousPlanNeverChangesTheResult(t *testing.T) {
	for seed := range uint64(10) {
		r := rand.New(rand.NewPCG(seed, 2))
		world, host := churn.NewWorld(r, 60), nodeA()
		var plans [2]*Plan
		for step := range 30 {
			catalog := world.Step()
			if r.IntN(8) == 0 {
				host.MasqueradeAll, host.NodeName = !host.MasqueradeAll, []string{"node-a", "node-b"}[r.IntN(2)]
			}
			for _, family := range services.Families() {
				plans[family] = Render(family, catalog, nil, host, plans[family])
				if fresh := Render(family, catalog, nil, host, nil); !reflect.DeepEqual(plans[family].Rules, fresh.Rules) {
					t.Fatalf("seed %d, step %d: a fresh render differs by\n%s", seed, step, fresh.Rules.Since(plans[family].Rules).Text(false))
				}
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
	want := Render(services.IPv4, catalog, nil, nodeA(), nil).Rules
	got := Render(services.IPv4, services.NewCatalog(reversed, services.Cluster{}, nil), nil, nodeA(), nil).Rules
	if difference := got.Since(want); difference.Size() > 0 || len(reversed) == 0 {
		t.Errorf("%d services differ by\n%s", len(reversed), difference.Text(false))
	}
}

func TestChangeOfARemoteEndpointWritesOneChain(t *testing.T) {
	const head = "[services.other]\ncluster_ip = '172.21.0.2'\nports = 80\n[services.nc-service]\ncluster_ip = '172.21.145.28'\nports = 5000\n"
	before := Render(services.IPv4, catalogOf(t, head+"endpoints = '172.20.10.130'"), nil, nodeA(), nil)
	for _, endpoints := range []string{"endpoints = '172.20.10.131'", ""} {
		u := Render(services.IPv4, catalogOf(t, head+endpoints), nil, nodeA(), before).Rules.Since(before.Rules)
		if got := slices.Collect(maps.Keys(u[NAT].Write)); u.Size() != 1 || got[0] != "STILL-SVC-362XK5X6TGXLXGID" {
			t.Errorf("%q writes\n%s", endpoints, u.Text(false))
		}
	}
}

func TestVerdictReachesAnUnchangedService(t *testing.T) {
	catalog := catalogOf(t, "[services.web]\ncluster_ip = '172.21.0.2'\nports = 80\nendpoints = ['10.0.0.1', '10.0.0.2']\nhealth_check = { type = 'tcp' }")
	healthy := Render(services.IPv4, catalog, nil, nodeA(), nil)
	failing := services.Failing{catalog.Services()[0].Name: {netip.MustParseAddrPort("10.0.0.1:80"): true}}
	text := string(Render(services.IPv4, catalog, failing, nodeA(), healthy).Rules.Text())
	if strings.Contains(text, "10.0.0.1:80") || !strings.Contains(text, "10.0.0.2:80") {
		t.Errorf("the dead endpoint is in use, or the live one is not:\n%s", text)
	}
}
