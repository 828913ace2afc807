// Package services says what should exist: the model of a service, its
// validation, overrides, the revision of a set of services, and which
// endpoints are usable. Each input format is read by a subpackage.
//
// A Service is never changed once it has been handed on, so a pointer stands
// for its content and later stages cache by it.
package services

import (
	"net"
	"net/netip"
	"slices"
	"strconv"
	"time"
)

// Service is one set of addresses and ports, and the endpoints behind them.
type Service struct {
	Name Name

	// A service that is headless or has an external name gets no rules. Any other
	// has cluster IPs (one per family), or else an external IP or a node port.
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

	SourceAddress SourceAddress

	Balance         Balance
	Affinity        Affinity
	AffinityTimeout time.Duration // zero means DefaultAffinityTimeout

	HealthCheck  *HealthCheck
	PassiveCheck Switch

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
	// Host is a name that stands for all its addresses. A definition then has no
	// Address, and the service that is served has an endpoint for each.
	Host string
	// Ports, when not nil, lists the only ports served, by name.
	Ports    map[string]uint16
	Node     string
	Hostname string
	// Port, when not zero, replaces the target port of a one-port service.
	Port   uint16
	Weight uint16 // zero means 1
	Backup bool
	State  State
	// HealthCheck is Off for an endpoint that is never probed, and never fails.
	HealthCheck Switch
	// Maintenance is set by the setting of that name, and never by a definition.
	Maintenance bool
	Hints       *Hints // may be nil
}

// ClusterIP returns the service's cluster IP in the family.
func (s *Service) ClusterIP(family Family) (netip.Addr, bool) {
	i := slices.IndexFunc(s.ClusterIPs, family.Has)
	if i < 0 {
		return netip.Addr{}, false
	}
	return s.ClusterIPs[i], true
}

// Proxied reports whether the service is of the kind that gets rules.
func (s *Service) Proxied() bool {
	return len(s.ClusterIPs) > 0 || !s.Headless && s.ExternalName == "" && (len(s.ExternalIPs)+len(s.LoadBalancerIPs) > 0 || s.hasNodePort())
}

func (s *Service) hasNodePort() bool {
	return slices.ContainsFunc(s.Ports, func(p Port) bool { return p.NodePort != 0 })
}

// ProxiedIn reports whether the service gets rules in the family: one of its
// cluster IPs, or without those one of its endpoints in which it can be dialled.
func (s *Service) ProxiedIn(family Family) bool {
	if len(s.ClusterIPs) > 0 || !s.Proxied() {
		return slices.ContainsFunc(s.ClusterIPs, family.Has)
	}
	external := func(f Family) bool {
		return slices.ContainsFunc(s.ExternalIPs, f.Has) || slices.ContainsFunc(s.LoadBalancerIPs, f.Has)
	}
	answers := func(f Family) bool {
		return (external(f) || s.hasNodePort()) && slices.ContainsFunc(s.Endpoints, func(e Endpoint) bool { return f.Has(e.Address) })
	}
	// The clients of one that answers in no family must still be refused.
	return answers(family) || !answers(IPv4+IPv6-family) && (external(family) || family == IPv4 && s.hasNodePort())
}

// MainAddresses returns what the service's name stands for: its cluster IPs, or
// without those the external and load balancer IPs that it is served at.
func (s *Service) MainAddresses() []netip.Addr {
	if len(s.ClusterIPs) > 0 {
		return s.ClusterIPs
	}
	all := slices.Concat(s.ExternalIPs, s.LoadBalancerIPs)
	slices.SortFunc(all, netip.Addr.Compare)
	return slices.DeleteFunc(slices.Compact(all), func(a netip.Addr) bool { return !s.ProxiedIn(FamilyOf(a)) })
}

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

// String gives the endpoint's address, or else its host name, and its port where it has its own.
func (e *Endpoint) String() string {
	host := e.Host
	if host == "" || e.Address.IsValid() {
		host = e.Address.String()
	}
	if e.Port != 0 {
		return net.JoinHostPort(host, strconv.Itoa(int(e.Port)))
	}
	return host
}
