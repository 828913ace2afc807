package services

import (
	"cmp"
	"fmt"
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

// Overrides finds those that match a name, in a time that does not grow with
// the number of the others. It is a trie of the patterns' characters, whose
// nodes are numbered from the root, 0.
type Overrides struct {
	next   map[edge]int
	ending map[int][]*Override
}

type edge struct {
	from int
	char byte
}

// IndexOverrides keeps the list, which must not change afterwards.
func IndexOverrides(list []Override) Overrides {
	all := Overrides{map[edge]int{}, map[int][]*Override{}}
	for i := range list {
		node := 0
		for _, char := range []byte(list[i].Pattern) {
			e := edge{node, char}
			node = cmp.Or(all.next[e], len(all.next)+1)
			all.next[e] = node
		}
		all.ending[node] = append(all.ending[node], &list[i])
	}
	return all
}

// matching needs no rule that keeps a * from the slash, as a name and a pattern have one each.
func (all Overrides) matching(name Name) (found []*Override) {
	if len(all.next) == 0 {
		return nil
	}
	// A * is first reached with the longest rest of the name, so a second visit would find nothing new.
	visited := map[int]bool{}
	var walk func(node int, rest string)
	walk = func(node int, rest string) {
		if star := all.next[edge{node, '*'}]; star != 0 && !visited[star] {
			visited[star] = true
			for i := range len(rest) + 1 {
				walk(star, rest[i:])
			}
		}
		if rest == "" {
			found = append(found, all.ending[node]...)
		} else if next := all.next[edge{node, rest[0]}]; next != 0 {
			walk(next, rest[1:])
		}
	}
	walk(0, name.String())
	return found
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
func (s *Service) WithOverrides(overrides Overrides) *Service {
	matching := overrides.matching(s.Name)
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
