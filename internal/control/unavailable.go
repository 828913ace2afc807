package control

import (
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/screen"
	"stillproxy/services"
)

// The reasons why a service cannot answer.
var (
	NoEndpoints     = conditions.Define("no_endpoints", conditions.Unavailable)
	AllFailing      = conditions.Define("all_failing", conditions.Unavailable)
	NoLocalEndpoint = conditions.Define("no_local_endpoint", conditions.Unavailable)
	// These two are what real connections meet.
	NoAnswer     = conditions.Define("no_answer", conditions.Unavailable)
	OnlyRefusals = conditions.Define("only_refusals", conditions.Unavailable)
)

// Unavailable is a service that cannot answer on this node.
type Unavailable struct {
	Service services.Name   `json:"service"`
	Reason  conditions.Code `json:"reason"`
	// At lists where it cannot, if it can elsewhere.
	At    []string  `json:"at,omitempty"`
	Since time.Time `json:"since"` // the daemon's start, at the earliest
}

// Why puts the reason in words.
func (u Unavailable) Why() string {
	why := map[conditions.Code]string{
		NoEndpoints:     "no usable endpoint",
		AllFailing:      "all endpoints are failing their health check",
		NoLocalEndpoint: "a Local policy, and no local endpoint on this node",
		NoAnswer:        "its connections get no answer",
		OnlyRefusals:    "its endpoints refuse every connection",
	}[u.Reason]
	if len(u.At) > 0 {
		return why + ", for " + screen.Some(u.At, 3)
	}
	return why
}
