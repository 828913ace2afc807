package kube_test

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"stillproxy/internal/conditions"
	"stillproxy/services"
	"stillproxy/services/kube"
	"stillproxy/services/tomlfile"
)

func TestMain(m *testing.M) {
	// A flag on the command line still wins.
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

func readYAML(t failer, text string) *kube.Objects {
	t.Helper()
	objects, err := kube.ReadYAML(context.Background(), "a.yaml", strings.NewReader(text))
	if err != nil {
		t.Fatalf("%v", err)
	}
	return objects
}

func joined(objects *kube.Objects) *services.Document { return kube.Join([]*kube.Objects{objects})[0] }

func asTOML(t failer, d *services.Document) string {
	t.Helper()
	var text strings.Builder
	if err := tomlfile.Write(&text, d.Services, d.Cluster); err != nil {
		t.Fatalf("%v", err)
	}
	return text.String()
}

// expect compares the document with a service file, down to how each port is given.
func expect(t *testing.T, got *services.Document, want string, warnings ...string) {
	t.Helper()
	expected, problems := tomlfile.Parse("want.toml", []byte("# want\n"+want))
	if len(problems) > 0 {
		t.Fatal(problems)
	}
	if asTOML(t, got) != asTOML(t, expected) {
		t.Errorf("got:\n%s\nwant:\n%s", asTOML(t, got), asTOML(t, expected))
	}
	if !slices.EqualFunc(got.Warnings, warnings, func(p conditions.Condition, w string) bool { return strings.Contains(p.Error(), w) }) {
		t.Errorf("warnings %q, want %q", got.Warnings, warnings)
	}
}

func serviceWith(name, spec string) string {
	return fmt.Sprintf("---\n{apiVersion: v1, kind: Service, metadata: {name: %s}, spec: {%s}}\n", name, spec)
}

func sliceWith(name, fields string) string {
	return fmt.Sprintf("---\n{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: %s, labels: {kubernetes.io/service-name: web}}, %s}\n", name, fields)
}

func endpointsWith(subsets string) string {
	return "---\n{apiVersion: v1, kind: Endpoints, metadata: {name: web}, subsets: [" + subsets + "]}\n"
}

var (
	web      = serviceWith("web", "clusterIP: 10.0.0.1, ports: [{port: 80}]")
	twoPorts = serviceWith("web", "clusterIP: 10.0.0.1, ports: [{name: a, port: 80}, {name: b, port: 53, protocol: UDP}]")
)

const (
	headlessLabel = "labels: {service.kubernetes.io/headless: '', "

	webTOML      = "[services.web]\ncluster_ip = '10.0.0.1'\nports = [80]\n"
	twoPortsTOML = "[services.web]\ncluster_ip = '10.0.0.1'\nports = [{name = 'a', port = 80}, {name = 'b', port = 53, protocol = 'udp'}]\n"
)

func TestEndpointsFollowKubernetesRules(t *testing.T) {
	for name, test := range map[string]struct{ yaml, want string }{
		"conditions": {
			web + sliceWith("x", `ports: [{port: 80}], endpoints: [
				{addresses: [10.1.0.1]},
				{addresses: [10.1.0.2], conditions: {ready: true, serving: false, terminating: true}},
				{addresses: [10.1.0.3], conditions: {ready: false, terminating: true}},
				{addresses: [10.1.0.4], conditions: {ready: false, serving: false, terminating: true}},
				{addresses: [10.1.0.5], conditions: {ready: no, serving: yes}}]`),
			webTOML + `endpoints = ["10.1.0.1", "10.1.0.2", {address = "10.1.0.3", state = "draining"},
				{address = "10.1.0.4", state = "down"}, {address = "10.1.0.5", state = "down"}]`,
		},
		"only the first address, in a family of the service": {
			web + sliceWith("x", `ports: [{port: 80}], endpoints: [{addresses: [10.1.0.1, 10.1.0.2]}, {addresses: []}, {addresses: [010.001.0.3]}]`) +
				sliceWith("y", `addressType: IPv6, ports: [{port: 80}], endpoints: [{addresses: ["fd00::1"]}]`),
			webTOML + `endpoints = ["10.1.0.1", "10.1.0.3"]`,
		},
		"ports match by name and protocol": {
			twoPorts + sliceWith("x", `ports: [{name: a, port: 80}, {name: b, port: 53}], endpoints: [{addresses: [10.1.0.1]}]`),
			twoPortsTOML + `endpoints = [{address = "10.1.0.1", ports = {a = 80}}]`,
		},
		"an address with a port in each of two slices is one endpoint": {
			twoPorts + sliceWith("x", `ports: [{name: a, port: 80}], endpoints: [{addresses: [10.1.0.1]}]`) +
				sliceWith("y", `ports: [{name: b, port: 53, protocol: UDP}], endpoints: [{addresses: [10.1.0.1]}]`),
			twoPortsTOML + `endpoints = ["10.1.0.1"]`,
		},
		"of two entries that disagree, the readier counts": {
			web + sliceWith("x", `ports: [{port: 80}], endpoints: [{addresses: [10.1.0.1], nodeName: old, conditions: {ready: false}}]`) +
				sliceWith("y", `ports: [{port: 80}], endpoints: [{addresses: [10.1.0.1], nodeName: new}]`),
			webTOML + `endpoints = [{address = "10.1.0.1", node = "new"}]`,
		},
		"one address at two numbers is two endpoints": {
			web + sliceWith("x", `ports: [{port: 80}], endpoints: [{addresses: [10.1.0.1]}]`) +
				sliceWith("y", `ports: [{port: 81}], endpoints: [{addresses: [10.1.0.1]}]`),
			webTOML + `endpoints = ["10.1.0.1", "10.1.0.1:81"]`,
		},
		"a named target port becomes the commonest number": {
			serviceWith("web", "clusterIP: 10.0.0.1, ports: [{port: 80, targetPort: http}]") +
				sliceWith("x", `ports: [{port: 81}], endpoints: [{addresses: [10.1.0.1]}]`) +
				sliceWith("y", `ports: [{port: 82}], endpoints: [{addresses: [10.1.0.2]}, {addresses: [10.1.0.3]}]`),
			"[services.web]\ncluster_ip = '10.0.0.1'\nports = [{port = 80, target_port = 82}]\nendpoints = ['10.1.0.1:81', '10.1.0.2', '10.1.0.3']",
		},
		"v1beta1 names the node in its topology": {
			web + strings.Replace(sliceWith("x", `ports: [{port: 80}], endpoints: [{addresses: [10.1.0.1], topology: {kubernetes.io/hostname: a}}]`), "/v1", "/v1beta1", 1),
			webTOML + `endpoints = [{address = "10.1.0.1", node = "a"}]`,
		},
		"an empty slice beats the Endpoints object": {
			web + endpointsWith(`{addresses: [{ip: 10.1.0.9}], ports: [{port: 80}]}`) + sliceWith("x", `endpoints: null`),
			webTOML,
		},
		"an FQDN slice does not": {
			web + sliceWith("x", `addressType: FQDN, ports: [{port: 80}], endpoints: [{addresses: [example.org]}]`) +
				endpointsWith(`{addresses: [{ip: 10.1.0.1, nodeName: a}], notReadyAddresses: [{ip: 10.1.0.2}], ports: [{port: 80}]}`),
			webTOML + `endpoints = [{address = "10.1.0.1", node = "a"}, {address = "10.1.0.2", state = "down"}]`,
		},
		"slices of another namespace, another proxy or a headless service": {
			web + strings.Replace(sliceWith("x", `ports: [{port: 80}], endpoints: [{addresses: [10.1.0.1]}]`), "name: x", "name: x, namespace: b", 1) +
				strings.Replace(sliceWith("y", `ports: [{port: 80}], endpoints: [{addresses: [10.1.0.2]}]`), "labels: {", "labels: {service.kubernetes.io/service-proxy-name: '', ", 1) +
				strings.Replace(sliceWith("z", `ports: [{port: 80}], endpoints: [{addresses: [10.1.0.3]}]`), "labels: {", headlessLabel, 1),
			webTOML,
		},
		"headless without ports": {
			serviceWith("web", "clusterIP: None") + sliceWith("x", `ports: [{port: 80}], endpoints: [{addresses: [10.1.0.1], hostname: web-0}]`) +
				strings.Replace(sliceWith("y", `endpoints: [{addresses: ["fd00::1"]}]`), "labels: {", headlessLabel, 1),
			"[services.web]\ncluster_ip = 'None'\nendpoints = [{address = '10.1.0.1', hostname = 'web-0'}, 'fd00::1']",
		},
		"headless keeps an address that serves no port": {
			serviceWith("web", "clusterIP: None, ports: [{name: a, port: 80}]") +
				sliceWith("x", `ports: [{name: a, port: 80}], endpoints: [{addresses: [10.1.0.1]}]`) +
				sliceWith("y", `endpoints: [{addresses: [10.1.0.1]}, {addresses: [10.1.0.2]}]`),
			"[services.web]\ncluster_ip = 'None'\nports = [{name = 'a', port = 80}]\nendpoints = ['10.1.0.1', {address = '10.1.0.2', ports = {}}]",
		},
		"an external name has none": {
			serviceWith("web", "type: ExternalName, externalName: example.org., clusterIP: 10.0.0.1") + endpointsWith(`{addresses: [{ip: 10.1.0.1}]}`),
			"[services.web]\nexternal_name = 'example.org.'",
		},
	} {
		t.Run(name, func(t *testing.T) { expect(t, joined(readYAML(t, test.yaml)), test.want) })
	}
}

func TestObjectsJoinAcrossExports(t *testing.T) {
	at := func(name, address string) string {
		return sliceWith(name, "ports: [{port: 80}], endpoints: [{addresses: ["+address+"]}]")
	}
	documents := kube.Join([]*kube.Objects{
		readYAML(t, at("own", "10.1.0.9")+at("foreign", "10.1.0.2")),
		readYAML(t, web+at("own", "10.1.0.1")),
		readYAML(t, at("foreign", "10.1.0.8")+endpointsWith(`{addresses: [{ip: 10.1.0.7}], ports: [{port: 80}]}`)),
	})
	expect(t, documents[0], "")
	expect(t, documents[1], webTOML+`endpoints = ["10.1.0.1", "10.1.0.2"]`)
	expect(t, documents[2], "")
	if got := documents[1].Services[0].Origin.String(); got != "a.yaml:2" {
		t.Errorf("origin %s", got)
	}
}

func TestAContestedAddressCostsNoClusterIP(t *testing.T) {
	objects := readYAML(t, serviceWith("b", "clusterIP: 10.0.0.2, ports: [{port: 80}], externalIPs: [192.0.2.1, 192.0.2.2, 10.0.0.3]")+
		serviceWith("a", "clusterIP: 10.0.0.1, ports: [{port: 80}], externalIPs: [192.0.2.1]")+
		serviceWith("c", "clusterIP: 10.0.0.3, ports: [{port: 80}]")+
		serviceWith("d", "clusterIP: 10.0.0.4, ports: [{port: 81}], externalIPs: [192.0.2.1]"))
	for range 2 {
		expect(t, joined(objects), `[services]
			a = { cluster_ip = "10.0.0.1", ports = [80], external_ips = ["192.0.2.1"] }
			b = { cluster_ip = "10.0.0.2", ports = [80], external_ips = ["192.0.2.2"] }
			c = { cluster_ip = "10.0.0.3", ports = [80] }
			d = { cluster_ip = "10.0.0.4", ports = [81], external_ips = ["192.0.2.1"] }`,
			"default/b: 10.0.0.3 port 80/tcp is already used by default/c", "default/b: 192.0.2.1 port 80/tcp is already used by default/a")
	}
}

func TestAnInvalidObjectKeepsItsLastGoodDefinition(t *testing.T) {
	slice := func(address string) string {
		return sliceWith("x", "ports: [{port: 80}], endpoints: [{addresses: ["+address+"]}]")
	}
	good := readYAML(t, web+slice("10.1.0.1")+serviceWith("gone", "clusterIP: None"))
	broken := serviceWith("web", "clusterIP: 10.0.0.300") + slice("127.0.0.1") + serviceWith("new", "clusterIP: None")
	warnings := []string{`a.yaml:2: service default/web: spec.clusterIP has "10.0.0.300"`, "a.yaml:4: EndpointSlice default/x: endpoint 127.0.0.1 is a loopback"}

	first := readYAML(t, broken)
	first.KeepLastGood(nil)
	expect(t, joined(first), "services.new.cluster_ip = 'None'", warnings...)

	// It lasts through further exports and through a restart.
	previous := good
	for range 3 {
		objects := readYAML(t, broken)
		objects.KeepLastGood(previous)
		objects.KeepLastGood(previous)
		expect(t, joined(objects), "services.new.cluster_ip = 'None'\n"+webTOML+"endpoints = ['10.1.0.1']", warnings...)
		stored, err := json.Marshal(objects)
		previous = new(kube.Objects)
		if err != nil || json.Unmarshal(stored, previous) != nil {
			t.Fatalf("error %v, stored %s", err, stored)
		}
	}
}

// What an earlier release stored must stay readable.
func TestStoredForm(t *testing.T) {
	const stored = `{"file":"a.db","services":[{"name":"default/web","cluster_ips":["10.0.0.1"],` +
		`"ports":[{"name":"a","protocol":"udp","port":53,"target":54,"node_port":30053}],"external_ips":["192.0.2.1"],` +
		`"load_balancer_ips":["192.0.2.2"],"source_ranges":["10.0.0.0/8"],"sticky_seconds":60,"health_node_port":32000,"external_local":true,"internal_local":true}],` +
		`"slices":[{"service":"default/web","slice":"x","subsets":[{"ports":[{"name":"a","protocol":"udp","port":54}],` +
		`"endpoints":[{"address":"10.1.0.1","node":"n","hostname":"h","state":"draining"}]}]}],` +
		`"nodes":[{"name":"n","address":"10.2.0.1"}],"ranges":[{"kind":"ServiceCIDR","name":"k","cidrs":["10.0.0.0/16"]}],` +
		`"service_files":[{"key":"/a.toml","text":"c2VydmljZXMuZGIuY2x1c3Rlcl9pcD0nTm9uZSc="}]}`
	var objects kube.Objects
	if err := json.Unmarshal([]byte(stored), &objects); err != nil {
		t.Fatal(err)
	}
	expect(t, joined(&objects), `cluster = { service_cidr = "10.0.0.0/16", nodes = [{ name = "n", address = "10.2.0.1" }] }
		services.db.cluster_ip = "None"
		[services.web]
		cluster_ip = "10.0.0.1"
		ports = [{ name = "a", protocol = "udp", port = 53, target_port = 54, node_port = 30053 }]
		endpoints = [{ address = "10.1.0.1", node = "n", hostname = "h", state = "draining" }]
		external_ips = ["192.0.2.1"]
		load_balancer_ips = ["192.0.2.2"]
		load_balancer_source_ranges = ["10.0.0.0/8"]
		session_affinity = "ClientIP"
		session_affinity_timeout = 60
		health_check_node_port = 32000
		external_traffic_policy = "Local"
		internal_traffic_policy = "Local"`)
	if again, err := json.Marshal(&objects); err != nil || string(again) != stored {
		t.Errorf("stored again as %s (%v)", again, err)
	}
	if json.Unmarshal([]byte(`{"services":[null]}`), &objects) == nil {
		t.Error("a null service was accepted")
	}
}

// The plain rule: each port has the targets that any slice lists for it, each in its readiest state.
func TestMergingKeepsEveryTargetInAnyOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		want := map[string]services.State{}
		var parts []string
		for i := range rapid.IntRange(0, 5).Draw(t, "slices") {
			numbers := rapid.MapOf(rapid.SampledFrom([]string{"a", "b", "c"}), rapid.IntRange(80, 82)).Draw(t, "ports")
			var ports, endpoints []string
			for _, name := range slices.Sorted(maps.Keys(numbers)) {
				ports = append(ports, fmt.Sprintf("{name: %s, port: %d}", name, numbers[name]))
			}
			for range rapid.IntRange(0, 4).Draw(t, "endpoints") {
				address := netip.AddrFrom4([4]byte{10, 1, 0, rapid.ByteRange(1, 3).Draw(t, "address")})
				state := services.State(rapid.IntRange(0, 2).Draw(t, "state"))
				endpoints = append(endpoints, fmt.Sprintf("{addresses: [%s], nodeName: n%d, conditions: {ready: %t, terminating: %t}}",
					address, rapid.IntRange(1, 2).Draw(t, "node"), state == services.Ready, state == services.Draining))
				for name, number := range numbers {
					key := fmt.Sprint(name, " ", address, " ", number)
					if before, seen := want[key]; name != "c" && (!seen || state < before) {
						want[key] = state
					}
				}
			}
			parts = append(parts, sliceWith(fmt.Sprint("x", i), "ports: ["+strings.Join(ports, ",")+"], endpoints: ["+strings.Join(endpoints, ",")+"]"))
		}
		parts = append(parts, serviceWith("web", "clusterIP: 10.0.0.1, ports: [{name: a, port: 80}, {name: b, port: 81}]"))
		d := joined(readYAML(t, strings.Join(parts, "")))
		if slices.ContainsFunc(d.Warnings, func(p conditions.Condition) bool { return !strings.Contains(p.Message, "get no traffic") }) {
			t.Fatalf("%v", d.Warnings)
		}
		got := map[string]services.State{}
		for _, e := range d.Services[0].Endpoints {
			for _, p := range d.Services[0].Ports {
				if number, ok := e.Serves(p); ok {
					got[fmt.Sprint(p.Name, " ", e.Address, " ", number)] = e.State
				}
			}
		}
		shuffled := joined(readYAML(t, strings.Join(rapid.Permutation(parts).Draw(t, "order"), "")))
		if !maps.Equal(got, want) || asTOML(t, shuffled) != asTOML(t, d) {
			t.Fatalf("want %v, got:\n%s\nin another order:\n%s", want, asTOML(t, d), asTOML(t, shuffled))
		}
	})
}
