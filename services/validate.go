package services

import (
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/conditions"
)

const (
	maxAffinityTimeout = 24 * time.Hour
	maxProbeText       = 1024
	minProbeTime       = 10 * time.Millisecond
)

// Validate checks a service by itself, once a reader has checked each value's form and range.
// A service with problems must not be
// used; warnings are about parts that have no effect.
func (s *Service) Validate() (problems, warnings []conditions.Condition) {
	v := validation{Service: s}
	if err := s.Name.check(); err != nil {
		v.fail("", "%v", err)
	}
	v.kind()
	if v.size() {
		v.ports()
		v.endpoints()
	}
	v.outsideAddresses(KeyExternalIPs, "external IP", v.ExternalIPs)
	v.outsideAddresses(KeyLoadBalancerIPs, "load balancer IP", v.LoadBalancerIPs)
	v.sourceAddress()
	v.affinity()
	v.healthCheck()
	return v.problems, v.warnings
}

// ValidateIn checks a service against the host's settings.
func (s *Service) ValidateIn(serviceRanges []netip.Prefix, protectedPorts []uint16) (problems, warnings []conditions.Condition) {
	v := validation{Service: s}
	for _, ip := range s.ClusterIPs {
		if InRanges(serviceRanges, ip) {
			continue
		}
		if own := FamilyOf(ip).Ranges(serviceRanges); len(own) > 0 {
			v.fail(KeyClusterIP, "cluster IP %s is outside the service range %s: pick an address in it, or widen service_cidr", ip, strings.ReplaceAll(strings.Trim(fmt.Sprint(own), "[]"), " ", ", "))
		}
	}
	checkNodePort := func(key Key, port uint16) {
		if port != 0 && slices.Contains(protectedPorts, port) {
			v.fail(key, "node port %d is in protected_ports: pick another, such as one from 30000 to 32767", port)
		}
	}
	for _, p := range s.Ports {
		checkNodePort(KeyPorts, p.NodePort)
	}
	checkNodePort(KeyHealthCheckNodePort, s.HealthCheckNodePort)
	for i := range s.Endpoints {
		if e := &s.Endpoints[i]; InRanges(serviceRanges, e.Address) {
			v.warn(KeyEndpoints, "endpoint %s lies in the service range, and a packet is translated only once: list that service's endpoints instead", e)
			break
		}
	}
	return v.problems, v.warnings
}

type validation struct {
	*Service
	problems, warnings []conditions.Condition
}

func (v *validation) fail(key Key, format string, args ...any) {
	v.problems = append(v.problems, v.Problem(key, format, args...))
}

func (v *validation) warn(key Key, format string, args ...any) {
	v.warnings = append(v.warnings, v.Condition(Suspicious, key, format, args...))
}

func (v *validation) kind() {
	proxied := v.Proxied()
	switch {
	case v.ExternalName != "" && (proxied || v.Headless):
		v.fail(KeyExternalName, "a service with external_name is only a DNS alias: remove cluster_ip or external_name")
	case v.ExternalName != "" && !IsHostName(v.ExternalName):
		v.fail(KeyExternalName, `external_name %s is not a host name: write one such as "db.example.org"`, quote(v.ExternalName))
	case v.Headless && proxied:
		v.fail(KeyClusterIP, `cluster_ip is "None" and an address at once: keep one`)
	case v.ExternalName == "" && !v.Headless && !proxied:
		v.fail(KeyClusterIP, `cluster_ip is missing: give an address in the service range, or "None" for a headless service, or give the service external_ips or a node_port`)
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
	if rules := v.Rules(); rules > maxRulesPerService {
		v.fail(KeyPorts, "it counts as %d rules (ports times endpoints and addresses), past the limit of %d for one service: "+
			"use a port range, or split the service", rules, maxRulesPerService)
		return false
	}
	return true
}

func (v *validation) outsideAddresses(key Key, what string, ips []netip.Addr) {
	for _, ip := range ips {
		v.address(key, what, ip)
		if !v.ProxiedIn(FamilyOf(ip)) && !v.awaitsNames() {
			v.warn(key, "%s %s is not served, as the service has no %s %s: add one, or remove the address", what, ip, FamilyOf(ip), v.familyFrom("endpoint"))
		}
	}
}

// awaitsNames reports whether the service's families depend on a lookup.
func (v *validation) awaitsNames() bool {
	return v.Proxied() && len(v.ClusterIPs) == 0 && slices.ContainsFunc(v.Endpoints, func(e Endpoint) bool { return !e.Address.IsValid() })
}

// familyFrom says what would give the service another family.
func (v *validation) familyFrom(withoutClusterIP string) string {
	if v.Proxied() && len(v.ClusterIPs) == 0 {
		return withoutClusterIP
	}
	return "cluster IP"
}

func (v *validation) sourceAddress() {
	for _, ip := range v.SourceAddress.Pool {
		v.address(KeySourceAddress, "source address", ip)
	}
	if count := len(v.SourceAddress.Pool); count > MaxSourcePool {
		v.fail(KeySourceAddress, "source_address has %d addresses: list at most %d", count, MaxSourcePool)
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
	switch {
	case (h.Send != "" || h.Expect != "") && h.Type != ProbeTCP && h.Type != ProbeUDP:
		v.fail(KeyHealthCheck, `a %s health check has no send or expect: set type = "tcp" or "udp", or for HTTP use expect_status`, h.Type)
	case max(len(h.Send), len(h.Expect)) > maxProbeText:
		v.fail(KeyHealthCheck, "the health check's send or expect is too long: use at most %d bytes", maxProbeText)
	}
	if !h.Type.IsHTTP() {
		for _, key := range [...][2]string{{"path", h.Path}, {"host", h.Host}, {"expect_status", h.ExpectStatus}} {
			if key[1] != "" {
				v.fail(KeyHealthCheck, `a %s health check has no %s: remove it, or set type = "http"`, h.Type, key[0])
			}
		}
		return
	}
	if h.Host != "" && !isAuthority(h.Host) {
		v.fail(KeyHealthCheck, `the health check's host %s is not valid: write one such as "api.example.org"`, quote(h.Host))
	}
	if _, err := url.ParseRequestURI(h.Path); h.Path != "" && (err != nil || h.Path[0] != '/' || strings.Contains(h.Path, " ")) {
		v.fail(KeyHealthCheck, `the health check's path %s is not valid: write one such as "/healthz", with %%20 for a space`, quote(h.Path))
	}
}

// isAuthority reports whether text is a host name or address, with or without a port.
func isAuthority(text string) bool {
	u, err := url.Parse("//" + text)
	return err == nil && u.Host == text && (text[0] == '[' || IsHostName(u.Hostname()))
}
