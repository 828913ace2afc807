package resolve

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"stillproxy/internal/conditions"
	"stillproxy/internal/config"
	"stillproxy/internal/plan"
	"stillproxy/internal/testing/fixtures/churn"
	"stillproxy/services"
)

func addresses(text string) (list []netip.Addr) {
	for field := range strings.FieldsSeq(text) {
		list = append(list, netip.MustParseAddr(field))
	}
	return list
}

func inputOf(t *testing.T, text string, answers Answers) Input {
	t.Helper()
	settings, document, problems := config.Parse("a.toml", []byte(text), nil)
	if len(problems) > 0 {
		t.Fatal(problems)
	}
	return Input{
		Catalog: services.NewCatalog(document.Services, document.Cluster), Memory: Memory{Answers: answers}, Maintenance: settings.Maintenance, ServiceRanges: settings.ServiceCIDRs,
		Here: &services.Locality{NodeName: "node-a", BridgeSubnets: []netip.Prefix{netip.MustParsePrefix("10.1.0.0/24")}},
	}
}

func TestWhatIsServed(t *testing.T) {
	answers := Answers{
		"dual": {Addresses: addresses("10.0.0.1 fd00::1")}, "two": {Addresses: addresses("10.0.0.1 10.0.0.2")}, "six": {Addresses: addresses("fd00::1")},
		"vip": {Addresses: addresses("172.21.0.9")}, "gone": {Error: "no such host"},
	}
	const (
		settings = "service_cidr = '172.21.0.0/16'\ncluster.nodes = { name = 'node-b', address = '10.0.0.2' }\nservices.a.ports = { port = 80 %s }\n"
		internal = "services.a.cluster_ip = '172.21.0.1'\nservices.a.endpoints = "
	)
	for _, c := range []struct{ nodePort, text, used, fault string }{
		{"", internal + "'dual'", "10.0.0.1", ""},
		{", node_port = 30080", "services.a.endpoints = 'dual'", "10.0.0.1 fd00::1", ""},
		{"", "services.a.external_ips = '192.0.2.1'\nservices.a.endpoints = 'dual'", "10.0.0.1", ""},
		{"", "services.a.external_ips = ['192.0.2.1', 'fd00:9::1']\nservices.a.endpoints = 'two'", "10.0.0.1 10.0.0.2", "warning: external IP fd00:9::1 is not served"},
		{"", internal + "['two', { address = '10.0.0.1', state = 'down' }]", "10.0.0.2", ""},
		{"", internal + "[{ address = 'dual', backup = true }, 'two']", "10.0.0.2", ""},
		{"", internal + "'six'", "", "problem: endpoint six gets no traffic, as it has only IPv6"},
		{"", internal + "['gone', 'dual']", "10.0.0.1", "warning: endpoint gone gets no traffic"},
		{"", internal + "'vip'", "172.21.0.9", "warning: endpoint 172.21.0.9 lies in the service range"},
		{"", internal + "'two'\nmaintenance = '10.0.0.1'", "10.0.0.2", ""},
		{"", internal + "'two'\nmaintenance = 'node-b'", "10.0.0.1", ""},
		{"", internal + "['dual', '10.0.0.3']\nmaintenance = 'dual'", "10.0.0.3", ""},
		{"", internal + "['10.1.0.5', '10.0.0.3']\nmaintenance = 'node-a'", "10.0.0.3", ""},
		{"", internal + "['10.0.0.1', { address = '10.0.0.3', backup = true }]\nmaintenance = '10.0.0.1'", "10.0.0.3", ""},
		{"", internal + "['10.0.0.1', { address = '10.0.0.3', backup = true }]\nmaintenance = '10.0.0.0/8'", "10.0.0.1", "warning: its endpoints in maintenance still"},
		{"", internal + "'two'\nmaintenance = 'nodeb'", "10.0.0.1 10.0.0.2", "warning: maintenance: nodeb matches no"},
	} {
		var stage Stage
		var used, faults []string
		for _, e := range plan.InUse(stage.Update(inputOf(t, fmt.Sprintf(settings, c.nodePort)+c.text, answers)).Services()[0], nil, nil) {
			used = append(used, e.String())
		}
		problems, warnings := conditions.Split(stage.Conditions(nil))
		for kind, list := range map[string][]conditions.Condition{"problem: ": problems, "warning: ": warnings} {
			for _, p := range list {
				faults = append(faults, kind+p.Message)
			}
		}
		if strings.Join(used, " ") != c.used || len(faults) != min(1, len(c.fault)) || !strings.HasPrefix(strings.Join(faults, ""), c.fault) {
			t.Errorf("%s: uses %v with %q, want %q with %q", c.text, used, faults, c.used, c.fault)
		}
	}
}

func TestAStageThatFollowsChangesEqualsAFreshOne(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	in := inputOf(t, "", Answers{"name": {}})
	var stage Stage
	for step := range 2000 {
		before, defined := stage.served, in.Catalog
		pod := netip.AddrFrom4([4]byte{172, 20, 10, byte(66 + r.IntN(120))})
		s := churn.Service(r, r.IntN(20))
		switch r.IntN(8) {
		case 0:
			in.Maintenance = []config.Machine{{Name: "node-b"}, {Range: netip.PrefixFrom(pod, 28).Masked()}}[:r.IntN(3)]
		case 1:
			in.Answers = Answers{"name": {Addresses: []netip.Addr{pod}}}
		case 2:
			in.Catalog = in.Catalog.With(nil, []services.Name{s.Name})
		case 3:
			if old := in.Catalog.Find(s.Name); old != nil {
				s = new(*old)
				s.Origin.Line++
			}
			in.Catalog = in.Catalog.With([]*services.Service{s}, nil)
		case 4:
			s.Endpoints = append(s.Endpoints, services.Endpoint{Host: "name"})
			fallthrough
		default:
			in.Catalog = in.Catalog.With([]*services.Service{s}, nil)
		}
		served := stage.Update(in)
		if got, want := served.Services(), new(Stage).Update(in).Services(); len(got)+len(want) > 0 && !reflect.DeepEqual(got, want) {
			t.Fatalf("step %d differs", step)
		}
		if touched := served.TouchedSince(before); step > 0 && in.Catalog != defined && len(touched) > 1 || stage.Update(in) != served {
			t.Fatalf("step %d touched %v", step, touched)
		}
	}
}

func TestAnEndpointIsComparedWithItsOwnEntriesOfMaintenanceAlone(t *testing.T) {
	var machines []config.Machine
	var cluster services.Cluster
	at := func(net, i int) netip.Addr { return netip.AddrFrom4([4]byte{10, byte(net), byte(i), 1}) }
	for i := range 200 {
		name := fmt.Sprint("node-", i)
		cluster.Nodes = append(cluster.Nodes, services.Node{Name: strings.ToUpper(name) + ".lan", SecondAddress: at(1, i)})
		machines = append(machines, config.Machine{Name: name},
			config.Machine{Range: netip.PrefixFrom(at(1, i), 32)}, config.Machine{Range: netip.PrefixFrom(at(2, i), 24+i%8).Masked()})
	}
	here := &services.Locality{NodeName: "node-7", BridgeSubnets: []netip.Prefix{netip.PrefixFrom(at(3, 7), 24)}}
	var stage Stage
	stage.Update(Input{Catalog: services.NewCatalog(nil, cluster), Maintenance: machines, Here: here})
	for i, m := range machines {
		if want := TargetOf(m, cluster, here); !reflect.DeepEqual(stage.targets[i], want) {
			t.Fatalf("%s: %#v, want %#v", m, stage.targets[i], want)
		}
	}
	for _, e := range []services.Endpoint{
		{Address: at(1, 5)}, {Address: at(1, 5), Node: "other"}, {Address: at(2, 9)}, {Address: at(3, 7)}, {Address: at(4, 1)},
		{Address: at(4, 1), Node: "Node-3.lan."}, {Host: "node-4.example.org"},
	} {
		var want []int
		for i, target := range stage.targets {
			if target.Has(&e) {
				want = append(want, i)
			}
		}
		if got := slices.Sorted(slices.Values(stage.entriesOf(&e))); !slices.Equal(got, want) {
			t.Errorf("%+v is on %v, want %v", e, got, want)
		}
		if n := len(stage.index.candidates(e.Node, e.Address)); n > 2 {
			t.Errorf("%+v is compared with %d entries", e, n)
		}
	}
}
