package kube_test

import (
	"strings"
	"testing"

	"stillproxy/services"
)

func TestASlipCostsOnlyItself(t *testing.T) {
	const (
		base  = "clusterIP: 10.0.0.1, ports: [{port: 80}], "
		named = "[services.web]\ncluster_ip = '10.0.0.1'\nports = [{name = 'a', port = 80}]\n"
	)
	ports := func(second string) string {
		return serviceWith("web", "clusterIP: 10.0.0.1, ports: [{name: a, port: 80}, "+second+"]")
	}
	slice := func(second string) string {
		return web + sliceWith("x", "ports: [{port: 80}], endpoints: [{addresses: [10.1.0.1]}, "+second+"]")
	}
	balanced := func(spec, ingress string) string {
		return "{kind: Service, metadata: {name: web}, spec: {" + base + spec + "}, status: {loadBalancer: {ingress: [" + ingress + "]}}}"
	}
	for _, test := range []struct{ yaml, want, warnings string }{
		{balanced("", "{ip: 127.0.0.1}, {ip: 192.0.2.1}, {ip: 169.254.20.10}"), webTOML + "load_balancer_ips = '192.0.2.1'", "127.0.0.1|169.254.20.10"},
		{balanced("loadBalancerSourceRanges: [10.0.0.0/40]", "{ip: 192.0.2.1}"), webTOML, "10.0.0.0/40|192.0.2.1 has no valid source range"},
		{serviceWith("web", base+"externalIPs: [host, 192.0.2.1]"), webTOML + "external_ips = '192.0.2.1'", `"host"`},
		{serviceWith("web", base+"clusterIPs: [10.0.0.1, 'fe80::1']"), webTOML, "fe80::1"},
		{ports("{name: b, port: 70000}"), named, "70000"},
		{ports("{name: b, port: http}"), named, "not a whole number"},
		{ports("{name: b}"), named, "no number"},
		{ports("{name: b, port: 81, protocol: HTTP}"), named, "HTTP"},
		{ports("{name: b, port: 80}"), named, "second time"},
		{ports("{name: a, port: 81}"), named, "second port"},
		{ports("{name: B_, port: 81}"), named, "B_"},
		{serviceWith("web", "clusterIP: 10.0.0.1, ports: [{port: 80, nodePort: 70000, targetPort: -1}]"), webTOML, "targetPort -1|nodePort 70000"},
		{slice("{addresses: [127.0.0.1]}, {addresses: [pod]}"), webTOML + "endpoints = '10.1.0.1'", `"pod"|127.0.0.1`},
		{slice("{addresses: [10.1.0.2], hostname: A_}"), webTOML + "endpoints = ['10.1.0.1', '10.1.0.2']", "A_"},
		{web + endpointsWith("{addresses: [{ip: 10.1.0.1}, {ip: 0.0.0.0}], ports: [{port: 80}]}"), webTOML + "endpoints = '10.1.0.1'", "Endpoints default/web: endpoint 0.0.0.0"},
		{twoPorts + sliceWith("x", "ports: [{port: 80}], endpoints: [{addresses: [10.1.0.1]}]"), twoPortsTOML, "EndpointSlice default/x get no traffic"},
		{strings.Replace(web, "Service", "Serivce", 1), "", `service default/web: kind "Serivce"`},
		{strings.Replace(web, "v1", "apps/v1", 1), "", "write kind: Service and apiVersion: v1"},
		{web + strings.Replace(endpointsWith(""), "Endpoints", "Endpoint", 1), webTOML, "write kind: Endpoints"},
		{web + strings.Replace(sliceWith("x", "ports: []"), "Slice", "Slices", 1), webTOML, "write kind: EndpointSlice"},
		{web + "---\n{apiVersion: example.org/v1, kind: Device}", webTOML, ""},
		{
			serviceWith("web", `clusterIP: 10.0.0.1, externalIPs: 192.0.2.1, ports: [{name: 80, port: "80", nodePort: " 30080"}]`) +
				sliceWith("x", `ports: [{name: 80, port: "80"}], endpoints: [{addresses: 10.1.0.1, conditions: {ready: "false"}}]`),
			"[services.web]\ncluster_ip = '10.0.0.1'\nexternal_ips = '192.0.2.1'\nports = [{name = '80', port = 80, node_port = 30080}]\nendpoints = [{address = '10.1.0.1', state = 'down'}]", "",
		},
	} {
		expect(t, joined(readYAML(t, test.yaml)), test.want, strings.FieldsFunc(test.warnings, func(r rune) bool { return r == '|' })...)
	}
}

func TestConflictsAreSettledPortByPort(t *testing.T) {
	expect(t, joined(readYAML(t,
		serviceWith("b", "clusterIP: 10.0.0.2, externalIPs: [192.0.2.1], ports: [{name: a, port: 80, nodePort: 30080}, {name: b, port: 443, nodePort: 30443}]")+
			serviceWith("a", "clusterIP: 10.0.0.1, externalIPs: [192.0.2.1], ports: [{port: 80, nodePort: 30080}]"))), `[services]
		a = { cluster_ip = "10.0.0.1", external_ips = "192.0.2.1", ports = [{ port = 80, node_port = 30080 }] }
		b = { cluster_ip = "10.0.0.2", external_ips = "192.0.2.1", ports = [{ name = "a", port = 80, not_at = "192.0.2.1" }, { name = "b", port = 443, node_port = 30443 }] }`,
		"default/b: 192.0.2.1 port 80/tcp is already used by default/a", "default/b: node port 30080/tcp")
}

func TestServiceCIDRsReplaceTheAllocation(t *testing.T) {
	expect(t, joined(readYAML(t, `[{kind: RangeAllocation, range: 10.9.0.0/16}, {kind: ServiceCIDR, metadata: {name: kubernetes}, spec: {cidrs: [10.0.0.0/16]}}]`)),
		"cluster.service_cidr = '10.0.0.0/16'")
}

func TestHintsAreOutsideTheRevisionAndWrittenOnlyWhereTheySteer(t *testing.T) {
	hinted := func(first, second string) *services.Document {
		return joined(readYAML(t, web+sliceWith("x", "ports: [{port: 80}], endpoints: [{addresses: [10.1.0.1], hints: {"+first+"}}, {addresses: [10.1.0.2], hints: {"+second+"}}]")))
	}
	const east, west = "forZones: [{name: east}]", "forZones: [{name: west}]"
	expect(t, hinted(east, east), webTOML+"endpoints = ['10.1.0.1', '10.1.0.2']")
	expect(t, hinted(east, ""), webTOML+"endpoints = ['10.1.0.1', '10.1.0.2']")
	if text := asTOML(t, hinted(east+", forNodes: [{name: a}]", west)); !strings.Contains(text, `for_zones = ["west"]`) || strings.Contains(text, "for_nodes") {
		t.Error(text)
	}
	before := services.NewCatalog(hinted("", "").Services, services.Cluster{})
	after := services.NewCatalog(hinted(east, west).Services, services.Cluster{})
	if changes := after.ChangesSince(before); before.Revision() != after.Revision() || len(changes) != 1 || !strings.Contains(changes[0].Differences()[0].Key, "hints") {
		t.Errorf("revisions %s and %s, changes %v", before.Revision(), after.Revision(), changes)
	}
}
