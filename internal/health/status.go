package health

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"stillproxy/services"
)

// State is what the probes say of an endpoint.
type State uint8

// The states of an endpoint.
const (
	Unknown State = iota // no status yet; it counts as up
	Up
	Down
	Waiting // new in its service, and left out until its first good probe
)

var stateWords = [...]string{"unknown", "up", "down", "waiting"}

func (s State) String() string { return stateWords[s] }

// Status is an endpoint's state, and how it came about.
type Status struct {
	State State
	Since time.Time
	// LastError is why the latest failed probe failed. It outlasts a recovery.
	LastError string
}

// Totals counts what is probed, by state, and the probes since the start.
// Waiting endpoints are among the unknown ones.
type Totals struct {
	Up, Down, Unknown int
	Probes, Failures  uint64
	TakenOut          uint64 // by passive checks
}

// subject is what a status is about, whatever the pace of the probes.
type subject struct {
	kind    services.ProbeType
	address netip.AddrPort
	// These are as in services.HealthCheck.
	path, host, expect string
}

// pace is how often a subject is asked, and how its answers are weighed.
type pace struct {
	interval, timeout time.Duration
	fall, rise        int
}

// plan is all that two services must agree on to share a probe.
type plan struct {
	subject
	pace
	send services.Secret
	want string // the check's Expect
}

func planOf(check *services.HealthCheck, address netip.AddrPort) plan {
	about := subject{check.Type, address, pathOf(check), check.Host, check.ExpectStatus}
	return plan{about, pace{check.Interval, check.Timeout, check.Fall, check.Rise}, check.Send, check.Expect}
}

// pathOf tells one request from another. It is saved, so a password must not stand in it.
func pathOf(check *services.HealthCheck) string {
	switch {
	case check.Send != "" || check.Expect != "":
		return fmt.Sprintf("%x %s", sha256.Sum256([]byte(check.Send)), check.Expect)
	case check.Path == "" && check.Type.IsHTTP():
		return "/"
	}
	return check.Path
}

// standing is a status in the making. Its state is never Waiting, which
// depends on the service.
type standing struct {
	Status
	cause  string // the error that made it Down
	streak int    // results in a row that speak against the state
	// badStatus means that the endpoint answers, with a bad status or a wrong reply. It takes
	// fall other results in a row to end that, so one lost probe changes nothing.
	badStatus bool
	others    int
}

// record weighs the result of one probe, and reports whether the state changed,
// or the way in which a dead endpoint fails.
func (s *standing) record(err error, p pace, now time.Time) bool {
	hadBadStatus := s.badStatus
	s.others++
	if errors.Is(err, errStatus) || errors.Is(err, errReply) {
		s.badStatus, s.others = true, 0
	} else if err != nil && s.others >= p.fall {
		s.badStatus = false
	}
	result, needed := Up, p.rise
	if err != nil {
		result, needed = Down, p.fall
		s.LastError = err.Error()
	}
	if s.State == Unknown && (err == nil || errors.Is(err, errReply)) {
		needed = 1
	}
	if result == s.State {
		s.streak = 0
		return s.State == Down && s.badStatus != hadBadStatus
	}
	s.streak++
	if s.streak < needed {
		return false
	}
	s.State, s.Since, s.streak, s.cause = result, now, 0, ""
	if result == Down {
		s.cause = s.LastError
	}
	return true
}
