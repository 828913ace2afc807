package services

import (
	"fmt"
	"slices"

	"stillproxy/internal/conditions"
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
	KeySourceAddress            Key = "source_address"
	KeyBalance                  Key = "balance"
	KeyAffinity                 Key = "session_affinity"
	KeyAffinityTimeout          Key = "session_affinity_timeout"
	KeyHealthCheck              Key = "health_check"
	KeyPassiveCheck             Key = "passive_check"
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
func (o Origin) String() string { return conditions.Place(o.File, o.Line) }

// Problem returns a problem with the service, placed at the key's line.
func (s *Service) Problem(key Key, format string, args ...any) conditions.Condition {
	return s.Condition(Invalid, key, format, args...)
}

// Condition returns a condition of the service, placed at the key's line.
func (s *Service) Condition(code conditions.Code, key Key, format string, args ...any) conditions.Condition {
	file, line := s.Origin.At(key)
	return conditions.Condition{Code: code, File: file, Line: line, Service: s.Name.String(), Message: fmt.Sprintf(format, args...)}
}
