package exports_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func service(name, spec string) string {
	return fmt.Sprintf("---\n{kind: Service, metadata: {name: %s}, spec: {%s}}\n", name, spec)
}

// slice serves the ports http, https and dns.
func slice(name string, endpoints ...string) string {
	return fmt.Sprintf("---\n{kind: EndpointSlice, metadata: {name: %s, labels: {kubernetes.io/service-name: %[1]s}}, endpoints: [%s], "+
		"ports: [{name: http, port: 8080}, {name: https, port: 8080}, {name: dns, port: 8080, protocol: UDP}]}\n", name, strings.Join(endpoints, ", "))
}

func TestHintsSteerTraffic(t *testing.T) {
	export := func(zone, a1, b1, b2 string) string {
		endpoints := []string{
			"{addresses: [172.20.10.66], nodeName: node-a, hints: {" + a1 + "}}",
			"{addresses: [172.20.10.130], nodeName: node-b, hints: {" + b1 + "}}",
			"{addresses: [172.20.10.131], nodeName: node-b, hints: {" + b2 + "}}",
		}
		return "{kind: Node, metadata: {name: node-a, labels: {topology.kubernetes.io/zone: " + zone + "}}}\n" +
			service("web", "clusterIP: 172.21.1.1, ports: [{name: http, port: 80}, {name: dns, port: 53, protocol: UDP}]") + slice("web", endpoints...) +
			service("local", "clusterIP: 172.21.1.2, internalTrafficPolicy: Local, ports: [{name: http, port: 80}]") + slice("local", endpoints...)
	}
	const east, west, here, there = "forZones: [{name: east}],", "forZones: [{name: west}],", "forNodes: [{name: node-a}]", "forNodes: [{name: node-b}]"
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		web := lab.TCP("172.21.1.1:80")
		save := func(text, want string) {
			t.Helper()
			labtest.Check(t, l.NodeA.WriteSource("export.yaml", text))
			labtest.Await(t, l.A2, web, want)
		}
		labtest.Check(t, l.NodeA.WriteSource("export.yaml", export("east", west, east, west)))
		daemon := labtest.Start(t, l.NodeA)
		labtest.Expect(t, l.A2, web, "b1")
		labtest.Expect(t, l.A2, lab.TCP("172.21.1.2:80"), "a1")

		client := labtest.Hold(t, l.A2, lab.UDP("172.21.1.1:53"))
		answeredBy := func(pod string) {
			t.Helper()
			labtest.Eventually(t, func() error {
				if answer := client.Ask(); answer.Backend != pod {
					return fmt.Errorf("the UDP client got %v, want %s", answer, pod)
				}
				return nil
			})
		}
		answeredBy("b1")
		save(export("east", west, west, east), "b2")
		answeredBy("b2")

		save(export("west", west, west, east), "a1 b1")
		save(export("north", west, west, east), "a1 b1 b2")
		save(export("east", east+there, west+here, east+there), "b1")
		save(export("east", east+there, west+there, east+there), "a1 b2")
		save(export("east", east, "", east), "a1 b1 b2")
		save(export("east", west, east, west), "b1")

		// Only the state directory has the hints and the zone now.
		labtest.Check(t, daemon.Stop())
		labtest.Stillproxy(t, l.NodeA, "cleanup")
		labtest.Check(t, os.WriteFile(l.NodeA.SourceDir()+"/export.yaml", []byte("{"), 0o600))
		labtest.Start(t, l.NodeA)
		labtest.Expect(t, l.A2, web, "b1")

		labtest.Check(t, l.NodeA.WriteSettings(lab.Ranges+"zone = 'west'"))
		labtest.Await(t, l.A2, web, "a1 b2")
	})
}

func TestAnExportIsServedAsFarAsItCanBe(t *testing.T) {
	export := "{kind: ServiceCIDR, metadata: {name: more}, spec: {cidrs: [172.22.0.0/24]}}\n" +
		service("a", "clusterIP: 172.21.1.1, externalIPs: [192.0.2.1], ports: [{name: http, port: 80, nodePort: 30080}]") +
		slice("a", "{addresses: [172.20.10.66]}") +
		service("b", "clusterIP: 172.22.0.1, externalIPs: [192.0.2.1, 127.0.0.1], ports: [{name: http, port: 80, nodePort: 22}, {name: https, port: 443}]") +
		slice("b", "{addresses: [172.20.10.130]}")
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		labtest.Check(t, l.NodeA.WriteSettings(lab.Ranges+"nodeport_addresses = 'primary'"), l.NodeA.WriteSource("export.yaml", export))
		labtest.Start(t, l.NodeA)
		labtest.Expect(t, l.A2, lab.TCP("192.0.2.1:80"), "a1")
		labtest.Expect(t, l.A2, lab.TCP("192.0.2.1:443"), "b1")
		labtest.Expect(t, l.A2, lab.TCP("172.22.0.1:80"), "b1")
		labtest.Stillproxy(t, l.NodeA, "diff")

		uplink, bridge := lab.TCP("10.62.66.223:30080"), lab.TCP("172.20.10.65:30080")
		labtest.Expect(t, l.A2, uplink, "a1")
		labtest.Expect(t, l.A2, bridge, "refused")
		labtest.Check(t, l.NodeA.WriteSource("node.yaml", "{kind: Node, metadata: {name: node-a}, status: {addresses: [{type: InternalIP, address: 172.20.10.65}]}}"))
		labtest.Await(t, l.A2, bridge, "a1")
		labtest.Expect(t, l.A2, uplink, "refused")
	})
}

func TestAnExportLosesOnlyTheContestedPortToAnotherFile(t *testing.T) {
	a := service("a", "clusterIP: 172.21.1.1, externalIPs: [192.0.2.1], ports: [{name: http, port: 80}]") + slice("a", "{addresses: [172.20.10.66]}")
	b := service("b", "clusterIP: 172.21.1.2, externalIPs: [192.0.2.1], ports: [{name: http, port: 80}, {name: https, port: 443}]") + slice("b", "{addresses: [172.20.10.130]}")
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		labtest.Check(t, l.NodeA.WriteSource("a.yaml", a), l.NodeA.WriteSource("b.yaml", b))
		labtest.Start(t, l.NodeA)
		labtest.Expect(t, l.A2, lab.TCP("192.0.2.1:80"), "a1")
		labtest.Expect(t, l.A2, lab.TCP("192.0.2.1:443"), "b1")
		labtest.Expect(t, l.A2, lab.TCP("172.21.1.2:80"), "b1")
		labtest.Check(t, l.NodeA.RemoveSource("a.yaml"))
		labtest.Await(t, l.A2, lab.TCP("192.0.2.1:80"), "b1")
	})
}

func TestTheScriptDoesWithoutServiceCIDRsOnlyWhereThereAreNone(t *testing.T) {
	t.Parallel()
	labtest.NeedTools(t, "flock", "timeout")
	h := labtest.NewHost(t, lab.NFT)
	labtest.Check(t, os.MkdirAll(h.SourceDir(), 0o755))
	for i, test := range []struct {
		said   string
		status int
	}{
		{`error: the server does not have a resource type "servicecidrs"`, 0},
		{`servicecidrs.networking.k8s.io is forbidden: User "a" cannot list`, 0},
		{`Get "/apis/networking.k8s.io/v1/servicecidrs": unexpected EOF`, 1},
	} {
		kubectl := h.Path(fmt.Sprint("kubectl", i))
		labtest.Check(t, lab.WriteProgram(kubectl, fmt.Appendf(nil,
			"#!/bin/sh\ncase $2 in *servicecidrs) echo '{'; echo '%s' >&2; exit 1;; esac\necho '{\"kind\":\"List\",\"items\":[]}'\n", test.said)))
		if r := exporter(t, h, "STILLPROXY_EXPORT_FROM=kubectl", "STILLPROXY_EXPORT_COMMAND="+kubectl).Result(); r.Code != test.status {
			t.Errorf("%s: status %d, %s", test.said, r.Code, r.Stderr)
		}
	}
}

func TestTheScriptSetsTheAPIVersionOnlyForAnOldEtcdctl(t *testing.T) {
	t.Parallel()
	h := labtest.NewHost(t, lab.NFT)
	labtest.Check(t, os.MkdirAll(h.SourceDir(), 0o755))
	_, endpoints := startEtcd(t, h)
	etcdctl(t, h, endpoints, "put", "/stillproxy/web.toml", webAt("172.20.10.66"))
	for name, habit := range map[string]string{
		"3.3": "export ETCDCTL_API=${ETCDCTL_API:-2}",
		"3.6": `[ -z "$ETCDCTL_API" ] || echo unrecognized environment variable >&2`,
	} {
		labtest.Check(t, lab.WriteProgram(h.Path(name), []byte("#!/bin/sh\n"+habit+"\nexec etcdctl \"$@\"\n")))
		if r := exporter(t, h, "ETCDCTL_ENDPOINTS="+endpoints, "STILLPROXY_EXPORT_COMMAND="+h.Path(name)).Result(); r.Code != 0 || r.Stderr != "" {
			t.Errorf("etcdctl %s: status %d, %s", name, r.Code, r.Stderr)
		}
	}
}
