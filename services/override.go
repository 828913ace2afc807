package services

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"
)

// Override lays some keys over every service whose name matches.
type Override struct {
	// Pattern is "namespace/name", where * stands for any run of characters.
	Pattern string
	// Values holds the new values. Values.Origin.Keys says which were given.
	Values Service
}

// ParsePattern checks an override's pattern and fills in the namespace. A lone
// "*" means every service.
func ParsePattern(text string) (string, error) {
	if text == "*" {
		return "*/*", nil
	}
	if _, err := ParseName(strings.ReplaceAll(text, "*", "x")); err != nil {
		return "", fmt.Errorf(`%s is not a service name or pattern: write one such as "shop/web", "shop/*" or "*/*"`, quote(text))
	}
	if !strings.Contains(text, "/") {
		text = DefaultNamespace + "/" + text
	}
	return text, nil
}

// covers reports whether the override is for the named service.
func (o *Override) covers(name Name) bool {
	namespace, rest, _ := strings.Cut(o.Pattern, "/")
	return matches(namespace, name.Namespace) && matches(rest, name.Name)
}

func matches(pattern, text string) bool {
	if !strings.Contains(pattern, "*") {
		return pattern == text
	}
	matched, _ := path.Match(pattern, text)
	return matched
}

func (o *Override) isPattern() bool { return strings.Contains(o.Pattern, "*") }

// strength ranks an exact name above any pattern, and a pattern by how much it
// spells out.
func (o *Override) strength() int {
	if !o.isPattern() {
		return 1 << 10
	}
	return len(o.Pattern) - strings.Count(o.Pattern, "*")
}

// WithOverrides returns the service with the matching overrides laid over it
// key by key, or s itself when none matches. The result needs validating.
func (s *Service) WithOverrides(overrides []Override) *Service {
	var matching []*Override
	for i := range overrides {
		if overrides[i].covers(s.Name) {
			matching = append(matching, &overrides[i])
		}
	}
	if len(matching) == 0 {
		return s
	}
	slices.SortFunc(matching, func(a, b *Override) int {
		return cmp.Or(cmp.Compare(a.strength(), b.strength()), cmp.Compare(a.Pattern, b.Pattern))
	})
	laid := *s
	laid.Origin.Overrides = nil
	ports := s.Ports
	for _, o := range matching {
		if slices.ContainsFunc(o.Values.Origin.Keys, func(k KeyLine) bool { return k.Key == KeyPorts }) {
			ports = o.Values.Ports
		}
	}
	for _, o := range matching {
		origin := o.Values.Origin
		// A pattern's check is for the services that it can probe, so that
		// "*/*" can cover a whole cluster.
		if check := o.Values.HealthCheck; check != nil && o.isPattern() && !check.canProbe(ports) {
			origin.Keys = slices.DeleteFunc(slices.Clone(origin.Keys), func(k KeyLine) bool { return k.Key == KeyHealthCheck })
		}
		for _, k := range origin.Keys {
			laid.take(k.Key, &o.Values)
		}
		laid.Origin.Overrides = append(laid.Origin.Overrides, origin)
	}
	return &laid
}

func (s *Service) take(key Key, from *Service) {
	switch key {
	case KeyClusterIP:
		s.ClusterIPs, s.Headless = from.ClusterIPs, from.Headless
	case KeyExternalName:
		s.ExternalName = from.ExternalName
	case KeyPorts:
		s.Ports = from.Ports
	case KeyEndpoints:
		s.Endpoints = from.Endpoints
	case KeyExternalIPs:
		s.ExternalIPs = from.ExternalIPs
	case KeyLoadBalancerIPs:
		s.LoadBalancerIPs = from.LoadBalancerIPs
	case KeyLoadBalancerSourceRanges:
		s.LoadBalancerSourceRanges = from.LoadBalancerSourceRanges
	case KeyAllowFrom:
		s.AllowFrom = from.AllowFrom
	case KeyHealthCheckNodePort:
		s.HealthCheckNodePort = from.HealthCheckNodePort
	case KeyExternalPolicy:
		s.ExternalPolicy = from.ExternalPolicy
	case KeyInternalPolicy:
		s.InternalPolicy = from.InternalPolicy
	case KeySourceAddress:
		s.SourceAddress = from.SourceAddress
	case KeyBalance:
		s.Balance = from.Balance
	case KeyAffinity:
		s.Affinity = from.Affinity
	case KeyAffinityTimeout:
		s.AffinityTimeout = from.AffinityTimeout
	case KeyHealthCheck:
		s.HealthCheck = from.HealthCheck
	case KeyPassiveCheck:
		s.PassiveCheck = from.PassiveCheck
	}
}
