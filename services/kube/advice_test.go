package kube_test

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
)

func TestAdviceForAnObjectIsNeverTOML(t *testing.T) {
	const base = "clusterIP: 10.0.0.2, ports: [{port: 80}], "
	var ports, addresses strings.Builder
	for i := range 1001 {
		fmt.Fprintf(&ports, "{name: p%d, port: %d}, ", i, i+1)
		fmt.Fprintf(&addresses, "10.9.%d.%d, ", i/250, i%250+1)
	}
	toml := regexp.MustCompile(`\w_\w| = |port range`)
	for spec, want := range map[string]string{
		"clusterIP: 10.0.0.2":                                   "add one to spec.ports",
		"type: ExternalName, externalName: 'http://a'":          `spec.externalName "http://a" is not a host name`,
		"clusterIPs: [10.0.0.2, 10.0.0.3], ports: [{port: 80}]": "move the others to spec.externalIPs",
		base + "sessionAffinity: ClientIP, sessionAffinityConfig: {clientIP: {timeoutSeconds: 90000}}":    "timeoutSeconds is 25h0m0s: use whole seconds, from 1 to 86400",
		"clusterIP: 10.0.0.2, ports: [" + ports.String() + "], externalIPs: [" + addresses.String() + "]": "for one service: split the service",
		"clusterIP: 10.0.0.2/24, ports: [{port: 80}]":                                                     `"10.0.0.2/24", which is a range (CIDR), not an IP address`,
		base + "externalIPs: ['fd00::1/64']":                                                              "without the prefix length /64",
		"clusterIP: '{{ .Values.ip }}', ports: [{port: 80}]":                                              "unrendered Helm",
		"clusterIP: 10.0.0.2, ports: [{name: 'a-{{ name }}', port: 80}]":                                  "unrendered Helm",
	} {
		warnings := joined(readYAML(t, serviceWith("bad", spec))).Warnings
		if len(warnings) != 1 || !strings.Contains(warnings[0].Message, want) || toml.MatchString(warnings[0].Message) {
			t.Errorf("%.80s: got %v, want %q", spec, warnings, want)
		}
	}
}

func TestAPlaceholderInANameIsNamed(t *testing.T) {
	warnings := joined(readYAML(t, serviceWith("'{{ .Release.Name }}'", "ports: [{port: 80}]"))).Warnings
	if len(warnings) != 1 || !strings.Contains(warnings[0].Message, "unrendered Helm") {
		t.Errorf("got %v", warnings)
	}
}
