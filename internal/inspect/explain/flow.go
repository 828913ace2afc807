package explain

import (
	"net/netip"
	"slices"

	"stillproxy/internal/conditions"
	"stillproxy/internal/inspect/tracer"
)

// The codes of a flow's warnings.
const (
	rulesDiffer    conditions.Code = "rules-differ"
	unserved       conditions.Code = "unserved"
	foreignRule    conditions.Code = "foreign-rule"
	notMasqueraded conditions.Code = "not-masqueraded"
	otherNode      conditions.Code = "other-node"
	unjudgedRules  conditions.Code = "unjudged"
)

// Flow says what new connections from one client to one address meet.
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
	// HealthCheck sums up the service's, if it has one.
	HealthCheck string `json:"health_check,omitempty"`

	Hooks    []Hook   `json:"hooks"`
	Paths    []Path   `json:"paths"`
	Unused   []Unused `json:"unused_endpoints,omitempty"`
	Unjudged []string `json:"unjudged_rules,omitempty"`
	Warnings []string `json:"warnings,omitempty"`
	// WarningCodes has the code of each warning, in the same order.
	WarningCodes []conditions.Code `json:"warning_codes,omitempty"`

	Summary string `json:"verdict"`
	Probe   *Probe `json:"probe,omitempty"`

	target tracer.Target
	// endpoints are those to probe: the rules' or, where they have none, the files'.
	endpoints []netip.AddrPort
	// leaks names the link by which a pod's address goes to an endpoint outside the pod network.
	leaks map[netip.AddrPort]string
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

// Path is what a share of the connections meets.
type Path struct {
	Share   float64        `json:"share"`
	Outcome tracer.Outcome `json:"outcome"`
	Cause   string         `json:"cause,omitempty"`
	// Endpoint is the destination after translation, if there is one.
	Endpoint netip.AddrPort `json:"endpoint,omitzero"`
	// Affinity means that the client is bound to the endpoint.
	Affinity bool `json:"affinity,omitempty"`
	// Hashed means that balance = "source" gives this client the endpoint.
	Hashed bool `json:"hashed,omitempty"`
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
