package services

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// Key is a key of a service's table in a service file.
type Key string

// The keys of a service.
const (
	KeyClusterIP                Key = "cluster_ip"
	KeyExternalName             Key = "external_name"
	KeyPorts                    Key = "ports"
	KeyEndpoints                Key = "endpoints"
	KeyExternalIPs              Key = "external_ips"
	KeyLoadBalancerIPs          Key = "load_balancer_ips"
	KeyLoadBalancerSourceRanges Key = "load_balancer_source_ranges"
	KeyAllowFrom                Key = "allow_from"
	KeyHealthCheckNodePort      Key = "health_check_node_port"
	KeyExternalPolicy           Key = "external_traffic_policy"
	KeyInternalPolicy           Key = "internal_traffic_policy"
	KeyAffinity                 Key = "session_affinity"
	KeyAffinityTimeout          Key = "session_affinity_timeout"
	KeyHealthCheck              Key = "health_check"
)

// Origin says where a service was defined. Lines are zero in formats without them.
type Origin struct {
	File string
	Line int
	// Keys lists the keys that were written out, with their lines.
	Keys []KeyLine
	// Overrides are the origins of the overrides laid over the service, the
	// strongest last.
	Overrides []Origin
}

// KeyLine is the line on which a key stands.
type KeyLine struct {
	Key  Key
	Line int
}

// At returns the file and line that gave the key its value, or else those of
// the service.
func (o Origin) At(key Key) (file string, line int) {
	for _, layer := range slices.Backward(append([]Origin{o}, o.Overrides...)) {
		for _, k := range layer.Keys {
			if k.Key == key {
				return layer.File, k.Line
			}
		}
	}
	return o.File, o.Line
}

// String gives "file:line".
func (o Origin) String() string { return place(o.File, o.Line) }

func place(file string, line int) string {
	if line == 0 {
		return file
	}
	return file + ":" + strconv.Itoa(line)
}

// Problem is an error in the input, or a warning about it. Its message says how
// to fix it.
type Problem struct {
	File    string `json:"file"`
	Line    int    `json:"line"`
	Service string `json:"service,omitempty"`
	Message string `json:"message"`
	// Kind is empty, but for problems that programs treat apart.
	Kind ProblemKind `json:"kind,omitempty"`
}

// ProblemKind tells a problem without reading its message.
type ProblemKind string

// The kinds of problem.
const (
	StaleExport ProblemKind = "stale" // an export is older than stale_after
	HeldChange  ProblemKind = "held"  // max_removal blocks a change
)

// Error gives "file:line: service ns/name: message" on one line, whatever the
// file is called.
func (p Problem) Error() string {
	var parts []string
	if p.File != "" {
		parts = append(parts, place(oneLine(p.File), p.Line))
	}
	if p.Service != "" {
		parts = append(parts, "service "+oneLine(p.Service))
	}
	return strings.Join(append(parts, oneLine(p.Message)), ": ")
}

func oneLine(text string) string {
	if !utf8.ValidString(text) || strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsGraphic(r) }) {
		return strconv.QuoteToGraphic(text)
	}
	return text
}

// Problem returns a problem with the service, placed at the key's line.
func (s *Service) Problem(key Key, format string, args ...any) Problem {
	file, line := s.Origin.At(key)
	return Problem{File: file, Line: line, Service: s.Name.String(), Message: fmt.Sprintf(format, args...)}
}
