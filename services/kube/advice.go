package kube

import (
	"strings"

	"stillproxy/services/internal/slip"
)

// fieldNames replaces what validation says in the terms of a service file.
var fieldNames = strings.NewReplacer(
	"add one, such as ports = [80]", "add one to spec.ports",
	"external_name ", "spec.externalName ",
	" to external_ips", " to spec.externalIPs",
	"session_affinity_timeout ", "spec.sessionAffinityConfig.clientIP.timeoutSeconds ",
	"from 1s to 24h", "from 1 to 86400",
	"use a port range, or split", "split",
)

// forObject words an error for whoever edits a Kubernetes object.
func forObject(message string) string {
	// In quotes a placeholder is plain text, and shows only in the field that it breaks.
	if strings.Contains(message, "{{") {
		fault, _, _ := strings.Cut(message, ": ")
		return fault + ": " + slip.Template
	}
	return fieldNames.Replace(message)
}
