package services

import (
	"cmp"
	"maps"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"
)

const (
	maxWeight          = 1000
	maxAffinityTimeout = 24 * time.Hour
	minProbeTime       = 10 * time.Millisecond
	// Each port costs a rule per endpoint and per address, so a short file
	// could otherwise ask for billions.
	maxRulesPerService = 1_000_000
)

// Validate checks a service by itself. A service with problems must not be
// used; warnings are about parts that have no effect.
func (s *Service) Validate() (problems, warnings []Problem) {
	v := validation{Service: s}
	if err := s.Name.check(); err != nil {
		v.fail("", "%v", err)
	}
	v.kind()
	if v.size() {
		v.ports()
		v.endpoints()
	}
	v.outside()
	v.affinity()
	v.healthCheck()
	return v.problems, v.warnings
}

// ValidateIn checks a service against the host's settings.
func (s *Service) ValidateIn(serviceRanges []netip.Prefix, protectedPorts []uint16) (problems, warnings []Problem) {
	v := validation{Service: s}
	for _, ip := range s.ClusterIPs {
		if InRanges(serviceRanges, ip) {
			continue
		}
		if own := FamilyOf(ip).Ranges(serviceRanges); len(own) > 0 {
			v.fail(KeyClusterIP, "cluster IP %s is outside the service range %s: pick an address in it, or widen service_cidr", ip, joinRanges(own))
		}
	}
	for _, p := range s.Ports {
		if p.NodePort != 0 && slices.Contains(protectedPorts, p.NodePort) {
			v.fail(KeyPorts, "node port %d is in protected_ports: pick another, such as one from 30000 to 32767", p.NodePort)
		}
	}
	if port := s.HealthCheckNodePort; port != 0 && slices.Contains(protectedPorts, port) {
		v.fail(KeyHealthCheckNodePort, "node port %d is in protected_ports: pick another, such as one from 30000 to 32767", port)
	}
	for i := range s.Endpoints {
		if e := &s.Endpoints[i]; InRanges(serviceRanges, e.Address) {
			v.warn(KeyEndpoints, "endpoint %s lies in the service range, and a packet is translated only once: list that service's endpoints instead", e)
			break
		}
	}
	return v.problems, v.warnings
}

func joinRanges(ranges []netip.Prefix) string {
	texts := make([]string, len(ranges))
	for i, r := range ranges {
		texts[i] = r.String()
	}
	return strings.Join(texts, ", ")
}

type validation struct {
	*Service
	problems, warnings []Problem
}

func (v *validation) fail(key Key, format string, args ...any) {
	v.problems = append(v.problems, v.Problem(key, format, args...))
}

func (v *validation) warn(key Key, format string, args ...any) {
	v.warnings = append(v.warnings, v.Problem(key, format, args...))
}

func (v *validation) kind() {
	proxied := len(v.ClusterIPs) > 0
	switch {
	case v.ExternalName != "" && (proxied || v.Headless):
		v.fail(KeyExternalName, "a service with external_name is only a DNS alias: remove cluster_ip or external_name")
	case v.ExternalName != "" && !isHostName(v.ExternalName):
		v.fail(KeyExternalName, `external_name %s is not a host name: write one such as "db.example.org"`, quote(v.ExternalName))
	case v.Headless && proxied:
		v.fail(KeyClusterIP, `cluster_ip is "None" and an address at once: keep one`)
	case v.ExternalName == "" && !v.Headless && !proxied:
		v.fail(KeyClusterIP, `cluster_ip is missing: give an address in the service range, or "None" for a headless service`)
	}
	if proxied && len(v.Ports) == 0 {
		v.fail(KeyPorts, "no ports: add one, such as ports = [80]")
	}
	var seen [2]bool
	for _, ip := range v.ClusterIPs {
		v.address(KeyClusterIP, "cluster IP", ip)
		family := FamilyOf(ip)
		if seen[family] {
			v.fail(KeyClusterIP, "more than one %s cluster IP: keep one, and move the others to external_ips", family)
			return
		}
		seen[family] = true
	}
}

func (v *validation) address(key Key, what string, ip netip.Addr) {
	var fault string
	switch {
	case !ip.IsValid():
		v.fail(key, "%s has no address: give one", what)
		return
	case ip.Zone() != "":
		v.fail(key, "%s %s has a zone: remove the %% and what follows it", what, quote(ip.String()))
		return
	case ip.Is4In6():
		v.fail(key, "%s %s is an IPv4 address in IPv6 form: write %s", what, ip, ip.Unmap())
		return
	case ip.IsUnspecified():
		fault = "the unspecified"
	case ip.IsLoopback():
		fault = "a loopback"
	case ip.IsMulticast():
		fault = "a multicast"
	case ip.IsLinkLocalUnicast():
		fault = "a link-local"
	case !ip.IsGlobalUnicast():
		fault = "the broadcast"
	default:
		return
	}
	v.fail(key, "%s %s is %s address: use one that other hosts can reach", what, ip, fault)
}

func (v *validation) size() bool {
	each := len(v.Endpoints) + len(v.ExternalIPs) + len(v.LoadBalancerIPs) + len(v.AllowFrom) + len(v.LoadBalancerSourceRanges)
	if rules := len(v.Ports) * each; rules > maxRulesPerService {
		v.fail(KeyPorts, "%d ports times %d endpoints and addresses is past the limit of %d for one service: use a port range, or split the service", len(v.Ports), each, maxRulesPerService)
		return false
	}
	return true
}

func (v *validation) ports() {
	for _, p := range v.Ports {
		switch {
		case p.Port == 0:
			v.fail(KeyPorts, "a port has no number: give one from 1 to 65535")
		case p.EndPort != 0 && p.EndPort < p.Port:
			v.fail(KeyPorts, "port range %d-%d runs backwards: write the lower port first", p.Port, p.EndPort)
		case p.IsRange() && (p.Target() != p.Port || p.NodePort != 0):
			v.fail(KeyPorts, "port range %s is never remapped: remove its target_port and node_port", p)
		case p.NodePort != 0 && len(v.ClusterIPs) == 0 && v.Headless:
			v.fail(KeyPorts, "a headless service has no node ports: remove node_port, or give a cluster_ip")
		}
		if p.Name != "" && !isLabel(p.Name) {
			v.fail(KeyPorts, "port name %s is not valid: %s", quote(p.Name), labelRule)
		}
	}
	if len(v.Ports) > 1 {
		v.repeatedPorts()
	}
	for _, p := range v.Ports {
		if p.Protocol == TCP && p.NodePort != 0 && p.NodePort == v.HealthCheckNodePort {
			v.fail(KeyHealthCheckNodePort, "%d is also the node port of %s: pick another", p.NodePort, p)
		}
	}
}

func (v *validation) repeatedPorts() {
	sorted := slices.SortedFunc(slices.Values(v.Ports), comparePorts)
	overlap := false
	for i, p := range sorted[1:] {
		if before := sorted[i]; before.Protocol == p.Protocol && p.Port <= before.Last() {
			v.fail(KeyPorts, "ports %s and %s overlap: list each port once", before, p)
			overlap = true
		}
	}
	names, nodePorts := map[string]bool{}, map[Port]bool{}
	for _, p := range v.Ports {
		if p.Name != "" && names[p.Name] {
			v.fail(KeyPorts, "two ports are named %s: rename one", quote(p.Name))
		}
		nodePort := Port{Protocol: p.Protocol, Port: p.NodePort}
		if p.NodePort != 0 && nodePorts[nodePort] {
			v.fail(KeyPorts, "node port %s is given twice: pick another for one of the ports", nodePort)
		}
		names[p.Name], nodePorts[nodePort] = true, true
	}
	for i, label := range v.PortLabels() {
		if !overlap && label != v.Ports[i].Name && names[label] {
			v.fail(KeyPorts, "one port is named %s, which is the number of an unnamed one: rename it", quote(label))
		}
	}
}

func comparePorts(a, b Port) int {
	return cmp.Or(cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.Port, b.Port))
}

func (v *validation) endpoints() {
	byName := make(map[string]Port, len(v.Ports))
	for _, p := range v.Ports {
		byName[p.Name] = p
	}
	addresses := make(map[netip.Addr]bool, len(v.Endpoints))
	var stray *Endpoint
	for i := range v.Endpoints {
		e := &v.Endpoints[i]
		v.address(KeyEndpoints, "endpoint", e.Address)
		v.endpointPorts(e, byName)
		if e.Weight > maxWeight {
			v.fail(KeyEndpoints, "endpoint %s has weight %d: use 1 to %d", e, e.Weight, maxWeight)
		}
		if e.Hostname != "" && !isLabel(e.Hostname) {
			v.fail(KeyEndpoints, "endpoint %s has hostname %s: %s", e, quote(e.Hostname), labelRule)
		}
		if e.Node != "" && !isHostName(e.Node) {
			v.fail(KeyEndpoints, "endpoint %s has node %s: give the node's host name", e, quote(e.Node))
		}
		if stray == nil && !v.inFamily(e.Address) {
			stray = e
		}
		addresses[e.Address] = true
	}
	if stray != nil {
		v.warn(KeyEndpoints, "endpoint %s gets no traffic, as the service has no %s cluster IP: add one, or remove the endpoint", stray, FamilyOf(stray.Address))
	}
	if len(addresses) < len(v.Endpoints) {
		v.repeatedEndpoints()
	}
}

func (v *validation) inFamily(ip netip.Addr) bool {
	_, ok := v.ClusterIP(FamilyOf(ip))
	return ok || len(v.ClusterIPs) == 0 || !ip.IsValid()
}

func (v *validation) endpointPorts(e *Endpoint, byName map[string]Port) {
	switch {
	case e.Port == 0:
	case e.Ports != nil:
		v.fail(KeyEndpoints, "endpoint %s has both port and ports: keep one", e)
	case len(v.Ports) > 1:
		v.fail(KeyEndpoints, "endpoint %s has a port of its own, but the service has %d ports: name them, and write ports = { name = number } in the endpoint", e, len(v.Ports))
	case len(v.Ports) == 1 && v.Ports[0].IsRange():
		v.fail(KeyEndpoints, "endpoint %s has a port of its own, but the range %s is never remapped: give the address alone", e, v.Ports[0])
	case len(v.Ports) == 0 && len(v.ClusterIPs) == 0:
		v.fail(KeyEndpoints, "endpoint %s has a port, but the service has none: add ports, or give the address alone", e)
	}
	if len(e.Ports) == 0 {
		return
	}
	for _, name := range slices.Sorted(maps.Keys(e.Ports)) {
		p, known := byName[name]
		switch number := e.Ports[name]; {
		case !known:
			v.fail(KeyEndpoints, "endpoint %s serves port %s, but the service has no port of that name: use a name from its ports", e, quote(name))
		case number == 0:
			v.fail(KeyEndpoints, "endpoint %s gives port %s no number: give one from 1 to 65535", e, quote(name))
		case p.IsRange() && number != p.Port:
			v.fail(KeyEndpoints, "endpoint %s moves the range %s, which is never remapped: write %d", e, p, p.Port)
		}
	}
}

// repeatedEndpoints lets a line that was pasted twice pass, but not two that
// disagree about one target.
func (v *validation) repeatedEndpoints() {
	for _, p := range v.Ports {
		first := make(map[netip.AddrPort]*Endpoint, len(v.Endpoints))
		for i := range v.Endpoints {
			e := &v.Endpoints[i]
			number, serves := e.Serves(p)
			if !serves {
				continue
			}
			target := netip.AddrPortFrom(e.Address, number)
			other, repeated := first[target]
			if !repeated {
				first[target] = e
			} else if other.Share() != e.Share() || other.Backup != e.Backup || other.State != e.State || !strings.EqualFold(other.Node, e.Node) {
				v.fail(KeyEndpoints, "endpoint %s is listed twice, with different settings: keep one entry", target)
				return
			}
		}
	}
}

func (v *validation) outside() {
	v.outsideAddresses(KeyExternalIPs, "external IP", v.ExternalIPs)
	v.outsideAddresses(KeyLoadBalancerIPs, "load balancer IP", v.LoadBalancerIPs)
	v.ranges(KeyAllowFrom, v.AllowFrom)
	v.ranges(KeyLoadBalancerSourceRanges, v.LoadBalancerSourceRanges)
}

func (v *validation) outsideAddresses(key Key, what string, ips []netip.Addr) {
	for _, ip := range ips {
		v.address(key, what, ip)
		if _, ok := v.ClusterIP(FamilyOf(ip)); !ok && ip.IsValid() {
			v.warn(key, "%s %s is not served, as the service has no %s cluster IP: add one, or remove the address", what, ip, FamilyOf(ip))
		}
	}
}

func (v *validation) ranges(key Key, ranges []netip.Prefix) {
	for _, r := range ranges {
		if !r.IsValid() || r.Addr().Is4In6() {
			v.fail(key, `%s is not a range: write one such as "10.0.0.0/8"`, r)
		}
	}
}

func (v *validation) affinity() {
	if t := v.AffinityTimeout; t < 0 || t > maxAffinityTimeout || t%time.Second != 0 {
		v.fail(KeyAffinityTimeout, "session_affinity_timeout is %s: use whole seconds, from 1s to 24h", t)
	}
}

func (v *validation) healthCheck() {
	h := v.HealthCheck
	if h == nil {
		return
	}
	if !h.canProbe(v.Ports) {
		v.fail(KeyHealthCheck, "no port of the service suits a %s health check: give the check a port", h.Type)
	}
	if h.Interval < minProbeTime || h.Timeout < minProbeTime {
		v.fail(KeyHealthCheck, "the health check's interval and timeout are %s and %s: use at least %s", h.Interval, h.Timeout, minProbeTime)
	}
	if h.Fall < 1 || h.Rise < 1 {
		v.fail(KeyHealthCheck, "the health check's fall and rise are %d and %d: use at least 1", h.Fall, h.Rise)
	}
	if h.Path == "" {
		return
	}
	if h.Type != ProbeHTTP && h.Type != ProbeHTTPS {
		v.fail(KeyHealthCheck, `a %s health check has no path: remove it, or set type = "http"`, h.Type)
	} else if _, err := url.ParseRequestURI(h.Path); err != nil || h.Path[0] != '/' || strings.Contains(h.Path, " ") {
		v.fail(KeyHealthCheck, `the health check's path %s is not valid: write one such as "/healthz", with %%20 for a space`, quote(h.Path))
	}
}
