package services

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"
)

// HealthCheck says how each node probes a service's endpoints. Equal checks
// compare equal, so services can share a probe.
type HealthCheck struct {
	Type ProbeType
	Port uint16 // zero means the first target port that suits Type
	Path string // for HTTP and HTTPS; empty means "/"
	Host string // for HTTP and HTTPS: the Host header and TLS server name; empty means the address
	// ExpectStatus lists the good HTTP statuses in order, as in "200, 204". Empty means 200 to 399.
	ExpectStatus string
	Send         Secret // written to a TCP or UDP endpoint
	Expect       string // must stand in its reply
	Interval     time.Duration
	Timeout      time.Duration
	Fall         int // failures in a row that take an endpoint out
	Rise         int // successes in a row that bring it back
	WhenAllFail  Fallback
	// CloseConnections ends the open connections of an endpoint that goes down.
	CloseConnections bool
}

// Secret is text that may hold a password.
type Secret string

// String keeps it out of every message.
func (Secret) String() string { return "(hidden)" }

// Fallback says what becomes of new connections while every endpoint fails its check.
type Fallback string

// The fallbacks. Without one, the probes decide: see ProbeSet.MarkTurnedAway.
const (
	FallbackRefuse Fallback = "refuse"
	FallbackUse    Fallback = "use"
)

// ParseFallback reads a fallback in any letter case.
func ParseFallback(text string) (Fallback, error) {
	words := []string{string(FallbackRefuse), string(FallbackUse)}
	i, err := parseWord[uint8](text, words)
	return Fallback(words[i]), err
}

// IsHTTP reports whether the probe is an HTTP request, with or without TLS.
func (t ProbeType) IsHTTP() bool { return t == ProbeHTTP || t == ProbeHTTPS }

// DefaultHealthCheck returns a check of the type with every default filled in.
func DefaultHealthCheck(t ProbeType) HealthCheck {
	return HealthCheck{Type: t, Interval: time.Second, Timeout: time.Second, Fall: 3, Rise: 2}
}

// Summary says what a check looks for, in the words of reports. It is empty for nil.
func (h *HealthCheck) Summary() string {
	if h == nil {
		return ""
	}
	text := strings.TrimSpace(h.Type.String() + " " + h.Path)
	if h.Expect != "" {
		text += fmt.Sprintf(", expect %.60q", h.Expect)
	}
	if h.CloseConnections {
		text += "; closes connections to an endpoint that goes down"
	}
	return text
}

func (h *HealthCheck) suits(p Port) bool {
	if h.Type == ProbeDNS || h.Type == ProbeUDP {
		return p.Protocol == UDP
	}
	return p.Protocol == TCP
}

func (h *HealthCheck) canProbe(ports []Port) bool {
	return h.Port != 0 || slices.ContainsFunc(ports, h.suits)
}

// ProbeAddress returns where the service's health check asks an endpoint. It
// is false where either has none, or when the endpoint serves no port that suits it.
func (s *Service) ProbeAddress(e *Endpoint) (netip.AddrPort, bool) {
	check := s.HealthCheck
	if check == nil || e.HealthCheck == Off || !e.Address.IsValid() {
		return netip.AddrPort{}, false
	}
	if check.Port != 0 {
		return netip.AddrPortFrom(e.Address, check.Port), true
	}
	for _, p := range s.Ports {
		if number, ok := e.Serves(p); ok && check.suits(p) {
			return netip.AddrPortFrom(e.Address, number), true
		}
	}
	return netip.AddrPort{}, false
}

// Switch is a key that is true unless a file says otherwise.
type Switch uint8

// The values of a Switch.
const (
	On Switch = iota
	Off
)

func (s Switch) String() string { return strconv.FormatBool(s == On) }

// ChecksPassively reports whether failed connections can take the service's endpoints out.
// With a health check, that alone decides.
func (s *Service) ChecksPassively() bool { return s.HealthCheck == nil && s.PassiveCheck == On }

// TCPTargets returns where an endpoint serves the service's TCP ports. For a range, that is its first port.
func (s *Service) TCPTargets(e *Endpoint) (targets []netip.AddrPort) {
	for _, p := range s.Ports {
		if number, serves := e.Serves(p); serves && p.Protocol == TCP {
			targets = append(targets, netip.AddrPortFrom(e.Address, number))
		}
	}
	return targets
}

// Fails reports whether an endpoint fails the health check, or the passive check at some port.
func (s *Service) Fails(e *Endpoint, failing ProbeSet) bool {
	if len(failing) == 0 || !s.ChecksPassively() {
		return s.fails(e, failing)
	}
	return slices.ContainsFunc(s.TCPTargets(e), func(t netip.AddrPort) bool { return failing[t] })
}

// ProbeSet is a set of one service's probe addresses. If it ChecksPassively, they are TCPTargets.
type ProbeSet map[netip.AddrPort]bool

// turnedAway is a mark within a set, and no endpoint's address. So it travels
// and compares with the set, and a command of an earlier release ignores it.
var turnedAway netip.AddrPort

// MarkTurnedAway records that the failures are no fault of the check: it has passed before,
// and now an endpoint answers it with a bad status. Or the first replies are still awaited.
func (p ProbeSet) MarkTurnedAway() { p[turnedAway] = true }

// MarkWaiting records that a probe address is in the set only until its first result.
// The mark is its port zero, so it travels with the set too.
func (p ProbeSet) MarkWaiting(address netip.AddrPort) {
	p[netip.AddrPortFrom(address.Addr(), 0)] = true
}

// Closes reports whether the service ends an endpoint's open connections, as it is down.
func (s *Service) Closes(e *Endpoint, failing ProbeSet) bool {
	waiting := failing[netip.AddrPortFrom(e.Address, 0)]
	return s.ClosesConnections() && (e.State == Down || s.fails(e, failing) && !waiting)
}

// ClosesConnections reports whether the service has close_connections.
func (s *Service) ClosesConnections() bool {
	return s.HealthCheck != nil && s.HealthCheck.CloseConnections
}

// Failing holds, by service, the probe addresses that must get no new connections.
// It is never changed once it has been handed on.
type Failing map[Name]ProbeSet
