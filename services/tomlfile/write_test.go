package tomlfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"stillproxy/services"
)

func written(t testing.TB, document *services.Document) string {
	t.Helper()
	var out bytes.Buffer
	if err := Write(&out, document.Services, document.Cluster); err != nil {
		t.Fatal(err)
	}
	return out.String()
}

func TestWriteSortsAndLeavesOutDefaults(t *testing.T) {
	got := written(t, mustParse(t, `
services.b = { cluster_ip = "10.0.0.1", ports = { port = 80, target_port = 80 }, endpoints = ["10.1.0.2", { address = "10.1.0.1", weight = 1 }], health_check = { interval = 120 } }
services.a.external_name = "example.org"
cluster.service_cidr = "10.0.0.0/24"`))
	const want = `[cluster]
service_cidr = ["10.0.0.0/24"]

[services."default/a"]
external_name = "example.org"

[services."default/b"]
cluster_ip = "10.0.0.1"
ports = [80]
endpoints = [
  "10.1.0.1",
  "10.1.0.2",
]
health_check = { type = "tcp", interval = "2m" }
`
	if got != want {
		t.Errorf("got:\n%s", got)
	}
}

func TestWriteReturnsTheWritersError(t *testing.T) {
	reader, writer := io.Pipe()
	_ = reader.Close()
	if err := Write(writer, mustParse(t, shop).Services, services.Cluster{}); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("got %v", err)
	}
}

func checkRoundTrip(t *testing.T, document *services.Document) {
	t.Helper()
	text := written(t, document)
	back := mustParse(t, text)
	if revision(back.Services) != revision(document.Services) || !reflect.DeepEqual(back.Cluster, document.Cluster) {
		t.Fatalf("this does not read back the same:\n%s", text)
	}
	if again := written(t, back); again != text {
		t.Fatalf("first:\n%s\nthen:\n%s", text, again)
	}
}

func TestWhatIsWrittenReadsBackTheSame(t *testing.T) {
	r := random{rand.New(rand.NewPCG(1, 2))}
	for _, count := range append(slices.Repeat([]int{0, 1, 3}, 50), 500) {
		document := &services.Document{Cluster: services.Cluster{
			ServiceCIDRs: some(r, r.prefix),
			Nodes: some(r, func() services.Node {
				return services.Node{Name: pick(r, "", "node-a", "\"é\\\x01\n😀"), Address: r.address()}
			}),
		}}
		for len(document.Services) < count {
			s := r.service(len(document.Services))
			if problems, _ := s.Validate(); len(problems) == 0 {
				document.Services = append(document.Services, s)
			}
		}
		checkRoundTrip(t, document)
	}
}

type random struct{ *rand.Rand }

func pick[T any](r random, choices ...T) T { return choices[r.IntN(len(choices))] }

func some[T any](r random, one func() T) (list []T) {
	for range r.IntN(4) {
		list = append(list, one())
	}
	return list
}

func (r random) address() netip.Addr {
	return ip(fmt.Sprintf(pick(r, "10.1.0.%d", "fd00::%d"), r.IntN(20)))
}

func (r random) prefix() netip.Prefix { return netip.PrefixFrom(r.address(), r.IntN(33)).Masked() }

func (r random) port() uint16 { return pick(r, 0, 0, uint16(1+r.IntN(65535))) }

func (r random) service(n int) *services.Service {
	s := &services.Service{
		Name:        services.Name{Namespace: pick(r, "default", "shop"), Name: fmt.Sprint(n)},
		ExternalIPs: some(r, r.address), LoadBalancerIPs: some(r, r.address),
		AllowFrom: some(r, r.prefix), LoadBalancerSourceRanges: some(r, r.prefix),
		ExternalPolicy: services.Policy(r.IntN(2)), InternalPolicy: services.Policy(r.IntN(2)),
		Affinity: services.Affinity(r.IntN(2)), AffinityTimeout: pick(r, 0, 10*time.Second, time.Hour+time.Second, 10*time.Hour, 70*time.Minute),
		HealthCheckNodePort: r.port(),
		Balance:             services.Balance(r.IntN(3)),
		SourceAddress:       pick(r, services.SourceAddress{}, services.SourceAddress{Client: true}, services.SourceAddress{Pool: []netip.Addr{r.address()}}),
	}
	switch r.IntN(12) {
	case 0:
		s.Headless = true
	case 1:
		s.ExternalName = "DB.example.org."
	default:
		s.ClusterIPs = some(r, r.address)
	}
	s.Ports = some(r, func() services.Port {
		p := services.Port{Name: pick(r, "", "", "http", "80", "ports"), Protocol: services.Protocol(r.IntN(3)), Port: uint16(1 + r.IntN(60000)), TargetPort: r.port(), NodePort: r.port()}
		p.EndPort = pick(r, 0, 0, p.Port, p.Port+9)
		return p
	})
	s.Endpoints = some(r, func() services.Endpoint { return r.endpoint(s.Ports) })
	if r.IntN(2) == 0 {
		s.HealthCheck = &services.HealthCheck{
			Type: services.ProbeType(r.IntN(5)), Port: r.port(), Path: pick(r, "", "/", `/é?a="\`),
			Interval: pick(r, time.Second, 10*time.Millisecond+time.Microsecond, time.Minute), Timeout: pick(r, time.Second, 1500*time.Millisecond),
			Send: services.Secret(pick(r, "", "", " PING\r\n", "\x00é")), Expect: pick(r, "", "", "+PONG\n"), CloseConnections: r.IntN(2) == 0,
			Fall: 1 + r.IntN(3), Rise: 1 + r.IntN(3),
			WhenAllFail: []services.Fallback{"", services.FallbackRefuse, services.FallbackUse}[r.IntN(3)],
		}
	}
	return s
}

func (r random) endpoint(ports []services.Port) services.Endpoint {
	e := services.Endpoint{Address: r.address(), Port: r.port()}
	if r.IntN(2) == 0 {
		return e
	}
	e.Node, e.Hostname, e.Weight = pick(r, "", "Node-A.lan"), pick(r, "", "db-0"), pick[uint16](r, 0, 1, 1000)
	e.Backup, e.State = r.IntN(3) == 0, services.State(r.IntN(3))
	e.HealthCheck = services.Switch(r.IntN(2))
	if e.Port == 0 && r.IntN(2) == 0 {
		e.Ports = map[string]uint16{}
		for _, p := range ports[r.IntN(len(ports)+1):] {
			e.Ports[p.Name] = pick(r, p.Port, 8080)
		}
	}
	return e
}

func FuzzParse(f *testing.F) {
	f.Add(shop)
	f.Add(web("[[services.web.endpoints]]\naddress = '10.1.0.1:81'\n[services.web.health_check]\ntype = \"\"\"http\"\"\""))
	f.Add("services.a = { cluster_ip = 'None' }\nservices.b.external_name = 'x'\n[services.c.d]\nports = 1\n[e\n")
	f.Fuzz(func(t *testing.T, text string) {
		document, problems := Parse("a.toml", []byte(text))
		for _, p := range problems {
			if p.Line < 1 || p.Line > strings.Count(text, "\n")+1 || strings.Contains(p.Message, "%!") && !strings.Contains(text, "%") {
				t.Errorf("problem %v", p)
			}
		}
		if len(problems) == 0 {
			checkRoundTrip(t, document)
		}
	})
}
