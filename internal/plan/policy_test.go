package plan

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"stillproxy/services"
	"stillproxy/services/tomlfile"
)

func prefixes(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

// nodeA has its pods in 172.20.1.0/24. Those in 172.20.2.0/24 are on another node.
func nodeA() Host {
	return Host{
		Locality: services.Locality{
			NodeName:      "node-a",
			Addresses:     []netip.Addr{ip("10.62.66.223"), ip("172.20.1.1"), ip("127.0.0.1")},
			BridgeSubnets: prefixes("172.20.1.0/24"),
		},
		ServiceRanges:  prefixes("172.21.0.0/16", "fd00:21::/112"),
		PodRanges:      prefixes("172.20.0.0/16", "fd00:20::/32"),
		ProtectedPorts: []uint16{22},
		MarkBit:        14,
	}
}

func planFrom(t *testing.T, host Host, failing services.Failing, text string) *Plan {
	t.Helper()
	document, problems := tomlfile.Parse("test.toml", []byte(text))
	if len(problems) > 0 {
		t.Fatal(problems)
	}
	return New(services.IPv4, services.NewCatalog(document.Services, services.Cluster{}), failing, host)
}

var web = services.Name{Namespace: "default", Name: "web"}

// planWeb plans one service, whose keys are parted by semicolons.
func planWeb(t *testing.T, host Host, keys string, failing ...string) *Service {
	t.Helper()
	if !strings.Contains(keys, "cluster_ip") {
		keys += ";cluster_ip = '172.21.0.2'"
	}
	if !strings.Contains(keys, "ports") {
		keys += ";ports = 80"
	}
	probes := services.ProbeSet{}
	for _, address := range failing {
		probes[netip.MustParseAddrPort(address)] = true
	}
	p := planFrom(t, host, services.Failing{web: probes}, "[services.web]\n"+strings.ReplaceAll(keys, ";", "\n"))
	return p.Service(p.Catalog.Find(web))
}

func words[T any](list []T, word func(T) string) string {
	var all []string
	for _, item := range list {
		all = append(all, word(item))
	}
	return strings.ReplaceAll(strings.Join(all, " "), "172.20.", "")
}

func targetWords(list []Target) string {
	return words(list, func(t Target) string { return fmt.Sprintf("%s*%d", t.Address.Addr(), t.Weight) })
}

func TestWhichEndpointsTakeNewConnections(t *testing.T) {
	const (
		local   = "internal_traffic_policy = 'Local';"
		checked = "health_check = { type = 'tcp' };"
	)
	for _, c := range []struct {
		name, keys string
		failing    []string
		want       string
	}{
		{"ready ones share by weight", "endpoints = [{ address = '172.20.2.2', weight = 3 }, '172.20.1.2']", nil, "1.2*1 2.2*3"},
		{"a backup waits", "endpoints = ['172.20.1.2', { address = '172.20.2.2', backup = true }]", nil, "1.2*1"},
		{
			"a backup takes over from a failing one", checked + "endpoints = ['172.20.1.2', { address = '172.20.2.2', backup = true }]",
			[]string{"172.20.1.2:80"}, "2.2*1",
		},
		{"all stay when all fail", checked + "endpoints = '172.20.1.2'", []string{"172.20.1.2:80"}, "1.2*1"},
		{
			"a draining one keeps only its open connections", "endpoints = ['172.20.1.2', { address = '172.20.2.2', state = 'draining' }]",
			nil, "1.2*1, draining 2.2:80",
		},
		{"a draining one is the last resort", "endpoints = [{ address = '172.20.2.2', state = 'draining' }]", nil, "2.2*1, draining 2.2:80"},
		{"one that is down takes none", "endpoints = [{ address = '172.20.2.2', state = 'down' }]", nil, ""},
		{"one of the other family takes none", "cluster_ip = ['172.21.0.2', 'fd00:21::2'];endpoints = ['172.20.1.2', 'fd00:20::2']", nil, "1.2*1"},
		{"Local keeps to this node", local + "endpoints = ['172.20.1.2', '172.20.2.2']", nil, "1.2*1 2.2*1, local 1.2*1"},
		{"Local goes by a node's name first", local + "endpoints = [{ address = '172.20.2.2', node = 'node-a' }]", nil, "2.2*1, local 2.2*1"},
		{"Local drops where only other nodes have one", local + "endpoints = '172.20.2.2'", nil, "2.2*1, local drops"},
		{"Local refuses where no node has one", local, nil, ", local refuses"},
		{
			"Local leaves out a failing one", local + checked + "endpoints = ['172.20.1.2', '172.20.2.2']",
			[]string{"172.20.1.2:80"}, "2.2*1, local drops",
		},
		{
			"an external Local policy applies at a node port",
			"external_traffic_policy = 'Local';ports = [{ port = 80, node_port = 30080 }];endpoints = '172.20.1.2'", nil, "1.2*1, local 1.2*1",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			port := planWeb(t, nodeA(), c.keys, c.failing...).Ports[0]
			got := targetWords(port.Cluster)
			switch l := port.Local; {
			case l == nil:
			case len(l.Targets) > 0:
				got += ", local " + targetWords(l.Targets)
			case l.Drop:
				got += ", local drops"
			default:
				got += ", local refuses"
			}
			if len(port.Draining) > 0 {
				got += ", draining " + words(port.Draining, netip.AddrPort.String)
			}
			if got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}

func socketWord(at Socket) string {
	return strings.TrimPrefix(fmt.Sprintf("%s:%d-%d", at.Address, at.First, at.Last), "invalid IP")
}

func TestWhichFrontendsAPortHas(t *testing.T) {
	for _, c := range []struct{ name, keys, want string }{
		{"only the family's cluster IP", "cluster_ip = ['172.21.0.2', 'fd00:21::2']", "cluster@172.21.0.2:80-80"},
		{"a range is one frontend", "ports = '7000-7100'", "cluster@172.21.0.2:7000-7100"},
		{"a node port has no address", "ports = [{ port = 80, node_port = 30080 }]", "cluster@172.21.0.2:80-80 node@:30080-30080"},
		{
			"an address in both lists is the load balancer's", "external_ips = ['192.0.2.2', '192.0.2.1'];load_balancer_ips = '192.0.2.1'",
			"cluster@172.21.0.2:80-80 balancer@192.0.2.1:80-80 external@192.0.2.2:80-80",
		},
		{
			"the external policy leaves the cluster IP alone", "external_ips = '192.0.2.1';external_traffic_policy = 'Local'",
			"cluster@172.21.0.2:80-80 external@192.0.2.1:80-80/local",
		},
		{
			"the internal policy leaves the others alone", "external_ips = '192.0.2.1';internal_traffic_policy = 'Local'",
			"cluster@172.21.0.2:80-80/local external@192.0.2.1:80-80",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			got := words(planWeb(t, nodeA(), c.keys).Ports[0].Frontends, func(f Frontend) string {
				word := []string{"cluster", "balancer", "external", "node"}[f.Kind] + "@" + socketWord(f.Socket)
				if f.Policy == services.PolicyLocal {
					word += "/local"
				}
				return word
			})
			if got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}

func TestWhatTheFirewallMustLetBy(t *testing.T) {
	const atHost = "external_ips = '10.62.66.223';endpoints = '10.62.66.223';"
	for _, c := range []struct{ name, keys, want string }{
		{"nothing more for a cluster IP in the range", "endpoints = '172.20.1.2'", ""},
		{"a cluster IP outside the range", "cluster_ip = '10.9.9.9'", "dialled@10.9.9.9:80-80"},
		{
			"a node port and its health check", "ports = [{ port = 80, node_port = 30080 }];external_traffic_policy = 'Local';health_check_node_port = 31000",
			"health@:31000-31000 node@:30080-30080",
		},
		{"an endpoint that clients dial at the host", atHost, "dialled@10.62.66.223:80-80 own@10.62.66.223:80-80"},
		{"never a protected port of the host", atHost + "ports = 22", "dialled@10.62.66.223:22-22"},
		{"not such an endpoint on another host", "external_ips = '10.62.66.224';endpoints = '10.62.66.224'", "dialled@10.62.66.224:80-80"},
	} {
		t.Run(c.name, func(t *testing.T) {
			got := words(planWeb(t, nodeA(), c.keys).Openings(), func(o Opening) string {
				return []string{"dialled", "node", "health", "own"}[o.Kind] + "@" + socketWord(o.Socket)
			})
			if got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}

func TestWhoMayDialALoadBalancerIP(t *testing.T) {
	for _, c := range []struct{ name, ranges, want string }{
		{"everyone without ranges", "[]", "all"},
		{"only the listed ranges", "['198.51.100.0/24']", "198.51.100.0/24"},
		{"nobody if all are of the other family", "['2001:db8::/32']", ""},
		{"the address itself if the host is listed", "['10.62.66.0/24']", "10.62.66.0/24 192.0.2.1/32"},
	} {
		t.Run(c.name, func(t *testing.T) {
			got := "all"
			s := planWeb(t, nodeA(), "load_balancer_ips = '192.0.2.1';load_balancer_source_ranges = "+c.ranges)
			if allowed := s.Ports[0].External.Balancer; allowed != nil {
				got = words(*allowed, netip.Prefix.String)
			}
			if got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}

func TestWhichEndpointsMayBeTheirOwnClient(t *testing.T) {
	const endpoints = "endpoints = ['172.20.1.2', '172.20.2.2', '172.20.3.2'];"
	host := nodeA()
	host.Attached = prefixes("172.20.3.2/32")
	for _, c := range []struct{ name, keys, want string }{
		{"those on the bridge or on a link of their own", endpoints, "1.2 3.2"},
		{"any where a Local policy keeps the source", endpoints + "external_ips = '192.0.2.1';external_traffic_policy = 'Local'", "1.2 2.2 3.2"},
	} {
		t.Run(c.name, func(t *testing.T) {
			hairpins := addressesIn(services.IPv4, planWeb(t, host, c.keys).Ports[0].Hairpins)
			if got := words(hairpins, netip.Addr.String); got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}

func TestWhereNodePortsAnswer(t *testing.T) {
	for _, c := range []struct {
		name, address string
		ranges        []string
		want          bool
	}{
		{"at any address of the host", "172.20.1.1", nil, true},
		{"not at another host's", "10.62.66.224", []string{"10.62.66.0/24"}, false},
		{"never at loopback", "127.0.0.1", []string{"127.0.0.0/8"}, false},
		{"inside the ranges", "10.62.66.223", []string{"10.62.66.0/24"}, true},
		{"not outside the ranges", "172.20.1.1", []string{"10.62.66.0/24"}, false},
		{"anywhere if the ranges are of the other family", "172.20.1.1", []string{"fd00::/8"}, true},
	} {
		host := nodeA()
		host.NodePortRanges = prefixes(c.ranges...)
		if got := host.AnswersNodePortsAt(ip(c.address)); got != c.want {
			t.Errorf("%s: got %v", c.name, got)
		}
	}
}

func TestHealthResultChangesAServiceWhoseFileDidNot(t *testing.T) {
	healthy := planFrom(t, nodeA(), nil, `[services.web]
		cluster_ip = '172.21.0.2'
		ports = 80
		endpoints = ['172.20.1.2', '172.20.2.2']
		health_check = { type = 'tcp' }`)
	failing := New(services.IPv4, healthy.Catalog, services.Failing{web: {netip.MustParseAddrPort("172.20.1.2:80"): true}}, nodeA())
	for want, d := range map[string]Delta{"2.2*1": failing.Since(healthy), "1.2*1 2.2*1": healthy.Since(failing)} {
		if len(d.Services) != 1 || targetWords(d.Services[0].After.Ports[0].Cluster) != want {
			t.Errorf("the way to %s is %+v", want, d.Services)
		}
	}
}

func TestEndpointAtTheServicesAddressIsMarkedToPassBetweenLANs(t *testing.T) {
	for _, c := range []struct {
		name, service, endpoint string
		lans                    []string
		want                    uint32
	}{
		{"on another machine", "192.0.2.1", "192.0.2.1", []string{"eth0", "eth1"}, 1 << 14},
		{"not on a host that routes", "192.0.2.1", "192.0.2.1", nil, 0},
		{"not on this host", "10.62.66.223", "10.62.66.223", []string{"eth0", "eth1"}, 0},
		{"not one that is translated", "192.0.2.1", "192.0.2.2", []string{"eth0", "eth1"}, 0},
	} {
		host := nodeA()
		host.SeparateLANs = c.lans
		s := planWeb(t, host, fmt.Sprintf("external_ips = '%s';endpoints = '%s'", c.service, c.endpoint))
		if got := s.Ports[0].Cluster[0].Mark; got != c.want {
			t.Errorf("%s: the mark is %#x", c.name, got)
		}
	}
}
