package control

import (
	"fmt"
	"time"

	"stillproxy/internal/screen"
	"stillproxy/services"
)

// Reason says why a service cannot answer. Metrics use these words too.
type Reason string

// The reasons.
const (
	NoEndpoints     Reason = "no_endpoints"
	AllFailing      Reason = "all_failing"
	NoLocalEndpoint Reason = "no_local_endpoint"
)

// Unavailable is a service that cannot answer on this node.
type Unavailable struct {
	Service services.Name `json:"service"`
	Reason  Reason        `json:"reason"`
	// At lists where it cannot, if it can elsewhere.
	At    []string  `json:"at,omitempty"`
	Since time.Time `json:"since"` // the daemon's start, at the earliest
}

// Why puts the reason in words.
func (u Unavailable) Why() string {
	why := map[Reason]string{
		NoEndpoints:     "no usable endpoint",
		AllFailing:      "all endpoints are failing their health check",
		NoLocalEndpoint: "a Local policy, and no local endpoint on this node",
	}[u.Reason]
	if len(u.At) > 0 {
		return fmt.Sprintf("%s, for %s", why, screen.Some(u.At, 3))
	}
	return why
}
