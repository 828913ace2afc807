// Package services says what should exist: the model of a service, its
// validation, overrides, the revision of a set of services, and which
// endpoints are usable. Each input format is read by a subpackage.
//
// A Service is never changed once it has been handed on, so a pointer stands
// for its content and later stages cache by it.
package services

import (
	"net/netip"
	"slices"
	"strconv"
	"time"
)

// Service is one set of addresses and ports, and the endpoints behind them.
type Service struct {
	Name Name

	// A service has cluster IPs (one per family), or is headless, or has an
	// external name. Only the first kind gets rules.
	ClusterIPs   []netip.Addr
	Headless     bool
	ExternalName string

	Ports     []Port
	Endpoints []Endpoint

	ExternalIPs              []netip.Addr
	LoadBalancerIPs          []netip.Addr
	LoadBalancerSourceRanges []netip.Prefix
	AllowFrom                []netip.Prefix
	HealthCheckNodePort      uint16

	ExternalPolicy Policy
	InternalPolicy Policy

	Affinity        Affinity
	AffinityTimeout time.Duration // zero means DefaultAffinityTimeout

	HealthCheck *HealthCheck

	// Origin is no part of the definition.
	Origin Origin
}

// DefaultAffinityTimeout is Kubernetes' default.
const DefaultAffinityTimeout = 3 * time.Hour

// Port is a port, or a range of ports, of a service.
type Port struct {
	Name       string
	Protocol   Protocol
	Port       uint16
	EndPort    uint16 // the last port of a range; zero for a single port
	TargetPort uint16 // zero means the same as Port
	NodePort   uint16
	// NotAt holds the external and load balancer IPs at which the port is not served.
	NotAt AddressSet
}

// Endpoint is one server behind a service.
type Endpoint struct {
	Address netip.Addr
	// Ports, when not nil, lists the only ports served, by name.
	Ports    map[string]uint16
	Node     string
	Hostname string
	// Port, when not zero, replaces the target port of a one-port service.
	Port   uint16
	Weight uint16 // zero means 1
	Backup bool
	State  State
	Hints  *Hints // may be nil
}

// ClusterIP returns the service's cluster IP in the family.
func (s *Service) ClusterIP(family Family) (netip.Addr, bool) {
	i := slices.IndexFunc(s.ClusterIPs, family.Has)
	if i < 0 {
		return netip.Addr{}, false
	}
	return s.ClusterIPs[i], true
}

// ProxiedIn reports whether the service gets rules in the family.
func (s *Service) ProxiedIn(family Family) bool { return slices.ContainsFunc(s.ClusterIPs, family.Has) }

// StickyFor returns how long a client keeps its endpoint; zero without affinity.
func (s *Service) StickyFor() time.Duration {
	switch {
	case s.Affinity == AffinityNone:
		return 0
	case s.AffinityTimeout == 0:
		return DefaultAffinityTimeout
	}
	return s.AffinityTimeout
}

// PortLabels returns what tells each port from the service's others of the
// same protocol: its name, or its number where unnamed ports share a protocol.
func (s *Service) PortLabels() []string {
	var unnamed [SCTP + 1]int
	for _, p := range s.Ports {
		if p.Name == "" {
			unnamed[p.Protocol]++
		}
	}
	labels := make([]string, len(s.Ports))
	for i, p := range s.Ports {
		labels[i] = p.Name
		if p.Name == "" && unnamed[p.Protocol] > 1 {
			labels[i] = strconv.Itoa(int(p.Port))
		}
	}
	return labels
}

// Last returns the last port of a range, or the port itself.
func (p Port) Last() uint16 { return max(p.Port, p.EndPort) }

// IsRange reports whether p covers more than one port.
func (p Port) IsRange() bool { return p.EndPort > p.Port }

// Target returns the port that endpoints serve unless they name another.
func (p Port) Target() uint16 {
	if p.TargetPort == 0 {
		return p.Port
	}
	return p.TargetPort
}

// String gives the short form of a service file, such as "53/udp".
func (p Port) String() string {
	text := strconv.Itoa(int(p.Port))
	if p.IsRange() {
		text += "-" + strconv.Itoa(int(p.EndPort))
	}
	return text + "/" + p.Protocol.String()
}

// Serves returns the number at which the endpoint serves a port of its service.
func (e *Endpoint) Serves(p Port) (uint16, bool) {
	switch {
	case e.Ports != nil:
		number, ok := e.Ports[p.Name]
		return number, ok
	case e.Port != 0:
		return e.Port, true
	}
	return p.Target(), true
}

// Share returns the endpoint's weight, with the default filled in.
func (e *Endpoint) Share() int { return max(1, int(e.Weight)) }

// String gives the endpoint's address, and its port where it has its own.
func (e *Endpoint) String() string {
	if e.Port != 0 {
		return netip.AddrPortFrom(e.Address, e.Port).String()
	}
	return e.Address.String()
}
