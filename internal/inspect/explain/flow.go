package explain

import (
	"net/netip"
	"slices"
)

// Outcome is how a packet's way ends. Scripts read these words.
type Outcome string

// The outcomes.
const (
	// Delivered packets leave for an endpoint, or reach a socket of this host.
	Delivered Outcome = "delivered"
	// Refused packets get a TCP reset or ICMP port unreachable.
	Refused Outcome = "refused"
	// Dropped packets get nothing.
	Dropped Outcome = "dropped"
	// Unreachable packets have no route, or are rejected as if they had none.
	Unreachable Outcome = "unreachable"
	// Unanswered packets leave, in a way that no answer is to be expected of.
	Unanswered Outcome = "unanswered"
	// Untranslated packets are for a service, and leave with its address.
	Untranslated Outcome = "untranslated"
	// Bypassed packets never meet this host's rules.
	Bypassed Outcome = "bypassed"
	// Unknown packets meet a target that cannot be judged.
	Unknown Outcome = "unknown"
)

// Flow says what new flows from one client to one address meet.
type Flow struct {
	Destination netip.AddrPort `json:"destination"`
	Protocol    string         `json:"protocol"`
	Client      string         `json:"client"`
	// Source and Route are those before any translation.
	Source netip.Addr `json:"source,omitzero"`
	Route  Route      `json:"route"`

	// Service is "namespace/name", and Port the name of its port.
	Service string `json:"service,omitempty"`
	Port    string `json:"port,omitempty"`
	File    string `json:"file,omitempty"`
	Line    int    `json:"line,omitempty"`

	Hooks    []Hook   `json:"hooks"`
	Paths    []Path   `json:"paths"`
	Unused   []Unused `json:"unused_endpoints,omitempty"`
	Unjudged []string `json:"unjudged_rules,omitempty"`
	Warnings []string `json:"warnings,omitempty"`
	Verdict  string   `json:"verdict"`
	Probe    *Probe   `json:"probe,omitempty"`

	target Target
	// endpoints are those to probe: the rules' or, where they have none, the files'.
	endpoints []netip.AddrPort
}

func (f *Flow) isTranslated() bool {
	return slices.ContainsFunc(f.Paths, func(p Path) bool { return p.Endpoint.IsValid() })
}

// Route is a packet's first hop.
type Route struct {
	// Interface is the client's own, where that can be seen.
	Interface string     `json:"interface,omitempty"`
	Via       netip.Addr `json:"via,omitzero"`
	// Arrives is this host's interface, for a packet from elsewhere.
	Arrives string `json:"arrives_on,omitempty"`
}

// Hook is a built-in chain, and the chains that are entered from it.
type Hook struct {
	Table  string   `json:"table"`
	Chains []string `json:"chains"`
}

// Path is what a share of the flows meets.
type Path struct {
	Share   float64 `json:"share"`
	Outcome Outcome `json:"outcome"`
	Cause   string  `json:"cause,omitempty"`
	// Endpoint is the destination after translation, if there is one.
	Endpoint netip.AddrPort `json:"endpoint,omitzero"`
	// Affinity means that the client is bound to the endpoint.
	Affinity bool `json:"affinity,omitempty"`
	// Interface is the one it leaves by: "lo" for this host.
	Interface   string     `json:"interface,omitempty"`
	Via         netip.Addr `json:"via,omitzero"`
	Masqueraded bool       `json:"masqueraded"`
	// Source is what the endpoint sees, and Why the reason for it.
	Source netip.Addr `json:"source,omitzero"`
	Why    string     `json:"why,omitempty"`
}

// Unused is an endpoint of the files that the rules send nothing to.
type Unused struct {
	Endpoint netip.AddrPort `json:"endpoint"`
	Cause    string         `json:"cause"`
}
