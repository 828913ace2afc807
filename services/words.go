package services

import (
	"fmt"
	"net/netip"
	"strings"
)

// Family is an IP version.
type Family uint8

// The address families.
const (
	IPv4 Family = iota
	IPv6
)

// Families returns both families, IPv4 first.
func Families() [2]Family { return [2]Family{IPv4, IPv6} }

// FamilyOf returns the family of an address.
func FamilyOf(addr netip.Addr) Family {
	if addr.Is4() {
		return IPv4
	}
	return IPv6
}

// Has reports whether the address is of this family.
func (f Family) Has(addr netip.Addr) bool { return addr.IsValid() && FamilyOf(addr) == f }

// Ranges returns those of the ranges that are of this family.
func (f Family) Ranges(ranges []netip.Prefix) []netip.Prefix {
	var own []netip.Prefix
	for _, r := range ranges {
		if f.Has(r.Addr()) {
			own = append(own, r)
		}
	}
	return own
}

func (f Family) String() string { return [...]string{"IPv4", "IPv6"}[f] }

// Protocol is a transport protocol.
type Protocol uint8

// The protocols.
const (
	TCP Protocol = iota
	UDP
	SCTP
)

var protocolWords = []string{"tcp", "udp", "sctp"}

// ParseProtocol reads a protocol in any letter case.
func ParseProtocol(text string) (Protocol, error) { return parseWord[Protocol](text, protocolWords) }

// String gives the lower-case name, as iptables spells it.
func (p Protocol) String() string { return protocolWords[p] }

// Policy says which endpoints traffic may go to.
type Policy uint8

// The traffic policies.
const (
	PolicyCluster Policy = iota
	PolicyLocal
)

var policyWords = []string{"Cluster", "Local"}

// ParsePolicy reads a traffic policy in any letter case.
func ParsePolicy(text string) (Policy, error) { return parseWord[Policy](text, policyWords) }

func (p Policy) String() string { return policyWords[p] }

// Affinity says whether a client keeps its endpoint.
type Affinity uint8

// The kinds of session affinity.
const (
	AffinityNone Affinity = iota
	AffinityClientIP
)

var affinityWords = []string{"None", "ClientIP"}

// ParseAffinity reads a session affinity in any letter case.
func ParseAffinity(text string) (Affinity, error) { return parseWord[Affinity](text, affinityWords) }

func (a Affinity) String() string { return affinityWords[a] }

// State is what a source says of an endpoint.
type State uint8

// The states of an endpoint.
const (
	Ready State = iota
	Draining
	Down
)

var stateWords = []string{"ready", "draining", "down"}

// ParseState reads an endpoint's state in any letter case.
func ParseState(text string) (State, error) { return parseWord[State](text, stateWords) }

func (s State) String() string { return stateWords[s] }

// ProbeType is the way in which a health check asks.
type ProbeType uint8

// The types of health check.
const (
	ProbeTCP ProbeType = iota
	ProbeHTTP
	ProbeHTTPS
	ProbeDNS
	ProbeUDP
)

var probeWords = []string{"tcp", "http", "https", "dns", "udp"}

// ParseProbeType reads a health check's type in any letter case.
func ParseProbeType(text string) (ProbeType, error) { return parseWord[ProbeType](text, probeWords) }

func (t ProbeType) String() string { return probeWords[t] }

func parseWord[T ~uint8](text string, words []string) (T, error) {
	for i, word := range words {
		if strings.EqualFold(strings.TrimSpace(text), word) {
			return T(i), nil
		}
	}
	last := len(words) - 1
	return 0, fmt.Errorf(`%s is not known: use "%s" or "%s"`, quote(text), strings.Join(words[:last], `", "`), words[last])
}
