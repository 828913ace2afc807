package kube_test

import (
	"context"
	"fmt"
	"io"
	"strings"
	"testing"

	"stillproxy/services"
	"stillproxy/services/kube"
)

func TestServiceFields(t *testing.T) {
	const base = "clusterIP: 10.0.0.1, ports: [{port: 80}], "
	for name, test := range map[string]struct{ yaml, want string }{
		"load balancer": {
			`{kind: Service, metadata: {name: web}, spec: {` + base + `type: LoadBalancer, externalTrafficPolicy: Local, healthCheckNodePort: 32000,
			  loadBalancerIP: 192.0.2.9, loadBalancerSourceRanges: [" 10.9.0.1/16 ", "fd00::/8"]},
			  status: {loadBalancer: {ingress: [{ip: 192.0.2.1}, {ip: 192.0.2.2, ipMode: Proxy}, {hostname: lb.example.org}, {ip: "fd00::1"}]}}}`,
			webTOML + "load_balancer_ips = ['192.0.2.1']\nload_balancer_source_ranges = ['10.9.0.0/16']\nexternal_traffic_policy = 'Local'\nhealth_check_node_port = 32000",
		},
		"source ranges in the annotation": {
			`{kind: Service, metadata: {name: web, annotations: {service.beta.kubernetes.io/load-balancer-source-ranges: "10.8.0.0/16, 10.9.0.0/16"}}, spec: {` + base + `}}`,
			webTOML + "load_balancer_source_ranges = ['10.8.0.0/16', '10.9.0.0/16']",
		},
		"no external policy without a way in": {serviceWith("web", base+"externalTrafficPolicy: Local, healthCheckNodePort: 32000"), webTOML},
		"words in any case": {
			strings.Replace(serviceWith("web", "clusterIp: 10.0.0.1, type: nodeport, externalTrafficPolicy: local, ports: [{port: 80, protocol: tcp, targetPort: '80'}]"), "Service", "service", 1),
			webTOML + "external_traffic_policy = 'Local'",
		},
		"a target port with a point": {
			serviceWith("web", "clusterIP: 10.0.0.1, ports: [{port: 80, targetPort: 8080.0}]"),
			"[services.web]\ncluster_ip = '10.0.0.1'\nports = [{port = 80, target_port = 8080}]",
		},
		"affinity": {
			serviceWith("web", base+"sessionAffinity: ClientIP, sessionAffinityConfig: {clientIP: {timeoutSeconds: 60}}"),
			webTOML + "session_affinity = 'ClientIP'\nsession_affinity_timeout = 60",
		},
		"IPv6 first": {
			serviceWith("web", `clusterIP: "fd00::1", clusterIPs: ["fd00::1", 10.0.0.1], ports: [{port: 80}]`),
			"[services.web]\ncluster_ip = ['fd00::1', '10.0.0.1']\nports = [80]",
		},
		"Kubernetes 1.0": {
			serviceWith("web", "portalIP: 10.0.0.1, deprecatedPublicIPs: [192.0.2.1], ports: [{port: 80, targetPort: 0, nodePort: 0}]"),
			webTOML + "external_ips = ['192.0.2.1']",
		},
		"slips in fields that are not read": {
			`{kind: Service, metadata: {name: web, labels: {version: 1.5, 8080: on}, creationTimestamp: yesterday}, spec: {` + base + `}}`, webTOML,
		},
		"other kinds and other proxies": {
			`{apiVersion: serving.knative.dev/v1, kind: Service, metadata: {name: web}, spec: {ports: 1}}` + "\n---\n" +
				`{apiVersion: v1, kind: Secret, metadata: {name: a}, spec: 3, range: [1]}` + "\n---\n" +
				`{kind: Service, metadata: {name: web, labels: {service.kubernetes.io/service-proxy-name: other}}, spec: {` + base + `}}`,
			"",
		},
		"nodes and ranges": {
			`[{kind: Node, metadata: {name: a}, status: {addresses: [{type: Hostname, address: a}, {type: ExternalIP, address: 192.0.2.1}, {type: InternalIP, address: 10.2.0.1}]}},
			  {kind: Node, metadata: {name: b}, status: {addresses: [{type: LegacyHostIP, address: 10.2.0.2}]}},
			  {kind: Node, metadata: {name: 10.2.0.3}}, {kind: Node, metadata: {name: new}},
			  {kind: RangeAllocation, range: 10.0.0.0/16}, {kind: RangeAllocation, range: 30000-32767},
			  {apiVersion: networking.k8s.io/v1beta1, kind: ServiceCIDR, metadata: {name: k}, spec: {cidrs: [10.0.0.0/16, "fd00::/112"]}}]`,
			`[cluster]
			service_cidr = ["10.0.0.0/16", "fd00::/112"]
			nodes = [{name = "10.2.0.3", address = "10.2.0.3"}, {name = "a", address = "10.2.0.1"}, {name = "b", address = "10.2.0.2"}]`,
		},
		"a typed list, with its kind first": {`{kind: ServiceList, apiVersion: v1, items: [{metadata: {name: web}, spec: {` + base + `}}]}`, webTOML},
		"a typed list, with its kind last":  {`{items: [{metadata: {name: web}, spec: {` + base + `}}], kind: ServiceList, apiVersion: v1}`, webTOML},
		"a typed list of another group":     {`{kind: ServiceList, items: [{metadata: {name: web}, spec: {}}], apiVersion: serving.knative.dev/v1}`, ""},
		"an empty list":                     {`{kind: List, items: null}`, ""},
		"only comments":                     {"# nothing yet\n---\n# nor here\n", ""},
		"the same object twice":             {web + "---\n" + web, webTOML},
		"anchors and merged keys": {
			"kind: List\nshared: &shared {clusterIP: 10.0.0.9, ports: [{port: 0x50}]}\nitems:\n- kind: Service\n  metadata: {name: web}\n  spec:\n    <<: [*shared, *shared]\n    clusterIP: 10.0.0.1\n",
			webTOML,
		},
	} {
		t.Run(name, func(t *testing.T) {
			expect(t, joined(readYAML(t, strings.ReplaceAll(test.yaml, "\t", " "))), test.want)
		})
	}
}

func TestOneBadServiceGetsAWarningAndTheRestCounts(t *testing.T) {
	for spec, want := range map[string]string{
		"ports: [{port: 80}]":                                           "skipped, as it has no cluster IP",
		"clusterIP: 10.0.0.2":                                           "no ports",
		"clusterIP: 10.0.0.2, ports: [{port: 65616}]":                   "port 65616 is out of range",
		"clusterIP: 10.0.0.2, ports: [{port: 80, targetPort: [1]}]":     "spec.ports.targetPort has a value of the wrong type",
		"clusterIP: 10.0.0.2, ports: [{port: 80, protocol: HTTP}]":      `protocol "HTTP" is not known`,
		"clusterIP: 10.0.0.2, ports: [{port: 80}, {port: 81}]":          "a port has no name",
		"clusterIP: 10.0.0.2, clusterIPs: [10.0.0.3]":                   "spec.clusterIP is not the first of spec.clusterIPs",
		"clusterIP: 10.0.0.2, type: Balancer":                           `spec.type "Balancer" is not known`,
		"clusterIP: 10.0.0.2, externalIPs: [host]":                      `spec.externalIPs has "host"`,
		"clusterIP: 10.0.0.2, loadBalancerSourceRanges: [10.0.0.0/40]":  `spec.loadBalancerSourceRanges has "10.0.0.0/40"`,
		"clusterIP: 10.0.0.2, ports: [{port: 80}], sessionAffinity: IP": `spec.sessionAffinity "IP" is not known`,
	} {
		expect(t, joined(readYAML(t, web+serviceWith("bad", spec))), webTOML, "a.yaml:4: service default/bad: "+want)
	}
	expect(t, joined(readYAML(t, serviceWith("web", "clusterIP: None")+web)), webTOML, "service default/web: it stands twice")
}

func TestSyntaxErrorsGiveTheLineAndQuoteNothing(t *testing.T) {
	bomb := "a0: &a0 [x, x, x, x, x, x, x, x, x]\n"
	merges := "a0: &a0 {x: 1}\n"
	for i := 1; i < 12; i++ {
		aliases := strings.Repeat(fmt.Sprintf("*a%d, ", i-1), 9)
		bomb += fmt.Sprintf("a%d: &a%[1]d [%s]\n", i, aliases)
		merges += fmt.Sprintf("a%d: &a%[1]d {<<: [%s]}\n", i, aliases)
	}
	for _, test := range []struct{ file, text, want string }{
		{"a.json", "{\"kind\": \"List\",\n\"items\": [\n{\"kind\": \"Secret\"},\n{\"a\":\n\n Zebra}\n]}", "a.json:6: this is not valid JSON"},
		{"a.json", "{\"kind\": \"List\",\n\"items\": [\n{\"kind\": \"Secret\"}\n{\"a\":\n1},\n{}]}", "a.json:4: this is not valid JSON"},
		{"a.json", "{\"kind\": \"List\",\n\"items\": [],\n}", "a.json:3: this is not valid JSON"},
		{"a.json", "{\"kind\": \"List\"}\n]", "a.json:2: this is not valid JSON"},
		{"a.json", "{\"kind\": \"List\",\n\"items\": [\n{\"a\":\n\"Zebra\"}]}", "a.json:3: this item has no kind"},
		{"a.json", "{\"items\": [\n{\"a\": \"Zebra\"}], \"kind\": \"List\"}", "a.json:2: this item has no kind"},
		{"a.json", `{"kind": "List", "items": [{"kind": "List"}]}`, "a list stands within a list"},
		{"a.yaml", "kind: Secret\ndata:\n\ta: Zebra\n", "a.yaml:3: this is not valid YAML"},
		{"a.yaml", "kind: Secret\na: *Zebra\n", "names no anchor"},
		{"a.yaml", "kind: Secret\nZebra: 1\nZebra: 2\n", "a.yaml:3: this key is given twice"},
		{"a.yaml", "kind: Secret\n---\n\nZebra\n", "a.yaml:4: expected an object"},
		{"a.yaml", "kind: Secret\n<<: Zebra\n", "a.yaml:2: << merges"},
		{"a.yaml", "a: &a [*a]\n", "limit of 100 levels"},
		{"a.yaml", "a: &a {<<: *a}\n", "limit of 100 levels"},
		{"a.yaml", bomb, "aliases expand the YAML past the limit"},
		{"a.yaml", merges, "aliases expand the YAML past the limit"},
		{"a.yaml", "a: &a " + strings.Repeat("x", 1<<12) + "\nb: [" + strings.Repeat("*a,", 1<<12) + "]", "aliases expand the YAML past the limit"},
		{"a.yaml", "a: [" + strings.Repeat(",", 2_500_000) + "]", "export JSON instead"},
	} {
		read := kube.ReadJSON
		if test.file == "a.yaml" {
			read = kube.ReadYAML
		}
		_, err := read(t.Context(), test.file, strings.NewReader(test.text))
		if err == nil || !strings.Contains(err.Error(), test.want) || strings.Contains(err.Error(), "Z") {
			t.Errorf("%.60q: got %v, want %q", test.text, err, test.want)
		}
	}
}

func TestNestingUpToTheLimitIsRead(t *testing.T) {
	nested := func(depth int) string {
		return `{"kind": "Thing", "a": "[[[\"[", "b": ` + strings.Repeat("[", depth-1) + "1" + strings.Repeat("]", depth-1) + "}"
	}
	for name, read := range map[string]func(context.Context, string, io.Reader) (*kube.Objects, error){"JSON": kube.ReadJSON, "YAML": kube.ReadYAML} {
		_, within := read(t.Context(), name, strings.NewReader(nested(services.MaxNesting)))
		_, past := read(t.Context(), name, strings.NewReader(nested(services.MaxNesting+1)))
		if within != nil || past == nil {
			t.Errorf("%s: at the limit %v, past it %v", name, within, past)
		}
	}
}
