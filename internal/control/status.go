package control

import (
	"net/netip"
	"time"

	"stillproxy/internal/announce"
	"stillproxy/internal/conditions"
	"stillproxy/internal/source"
	"stillproxy/services"
)

// State sums a daemon up in one word.
type State string

// The states of a daemon.
const (
	Starting State = "starting" // the first sync is not done
	Failing  State = "failing"  // the kernel's rules do not match the active configuration
	Degraded State = "degraded" // there is a problem, and traffic goes on
	OK       State = "ok"
)

// Healthy reports whether the kernel's rules match the active configuration. A rejected file
// does not count, or one typo would pull every node out of a load balancer.
func (s State) Healthy() bool { return s == OK || s == Degraded }

// Node is what anyone on the network may know. It holds no service data.
type Node struct {
	Node     string    `json:"node"`
	Version  string    `json:"version"`
	State    State     `json:"state"`
	Revision string    `json:"revision"`
	LastSync time.Time `json:"last_sync,omitzero"`
	// Announced are the floating addresses that the node holds, which its LAN knows anyway. Nil: it is off.
	Announced []netip.Addr `json:"announced,omitzero"`
	// SourceRevision is that of the published file whose rules are in the kernel.
	SourceRevision int64 `json:"source_revision,omitempty"`
	// Settings holds, by key, those that should be the same on every node.
	Settings map[string]string `json:"settings,omitempty"`
}

// Report is the whole state of a daemon, for root.
type Report struct {
	Node
	ServiceCount  int                        `json:"service_count"`
	EndpointCount int                        `json:"endpoint_count"`
	Problems      []conditions.Condition     `json:"problems"`
	Warnings      []conditions.Condition     `json:"warnings"`
	Sources       []Source                   `json:"sources"`
	Routes        []string                   `json:"routes"`
	Floating      []announce.FloatingAddress `json:"floating,omitzero"`
	Peers         []announce.Peer            `json:"peers,omitzero"`
	// These are filled in only for the status command.
	Unavailable []Unavailable `json:"unavailable,omitzero"`
	Services    []Service     `json:"services,omitzero"`
}

// Source is one file that is read.
type Source = source.Source

// Service sums up one active service.
type Service struct {
	Name          services.Name `json:"name"`
	ClusterIPs    []netip.Addr  `json:"cluster_ips"`
	ExternalIPs   []netip.Addr  `json:"external_ips,omitempty"` // only without cluster IPs
	ExternalName  string        `json:"external_name,omitempty"`
	Ports         []string      `json:"ports"`
	NodePorts     []string      `json:"node_ports,omitempty"`
	EndpointCount int           `json:"endpoint_count"`
	UsableCount   int           `json:"usable_count"`
	FailingCount  int           `json:"failing_count"` // kept out by the health check
	File          string        `json:"file"`
	Line          int           `json:"line"`
	// These four are filled in only when one service is asked for.
	Balance       string     `json:"balance,omitempty"`
	SourceAddress string     `json:"source_address,omitempty"`
	HealthCheck   string     `json:"health_check,omitempty"`
	Endpoints     []Endpoint `json:"endpoints,omitzero"`
	// CountError says why connections could not be counted.
	CountError string `json:"count_error,omitempty"`
}

// Unserved reports whether the service needs an endpoint, and has none to use.
func (s *Service) Unserved() bool { return s.ExternalName == "" && s.UsableCount == 0 }

// Removed is the state of an endpoint of which only connections remain.
const Removed = "removed"

// Endpoint is one endpoint of a service, as this node sees it.
type Endpoint struct {
	Address string     `json:"address"` // with a port, where it has its own
	IP      netip.Addr `json:"ip"`
	Host    string     `json:"host,omitempty"` // the name that gave the address
	Node    string     `json:"node,omitempty"`
	State   string     `json:"state"` // what the source says, or Removed
	Weight  int        `json:"weight"`
	Backup  bool       `json:"backup"`
	InUse   bool       `json:"in_use"` // it takes new connections

	Maintenance bool `json:"maintenance,omitempty"`

	Health    string    `json:"health,omitempty"` // empty without a health check; "unchecked" if the endpoint opts out
	Since     time.Time `json:"since,omitzero"`
	LastError string    `json:"last_error,omitempty"`

	// A count that is not known is null: a script must not take it for zero.
	TotalConnections *uint64 `json:"total_connections"`
	OpenConnections  *int    `json:"open_connections"`
}
