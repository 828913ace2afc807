package health

import (
	"slices"
	"time"
)

// When every endpoint fails an HTTP check, the servers may mean it, as replicas
// do that answer 503 on /primary. Or the check may have a typo. A check that
// has passed before has no typo, so that fact is kept for each service: through
// changes of its endpoints and of the check's pace, and through restarts.

// question is what a service's HTTP check asks, whichever endpoints it has. It is
// also how that is kept on disk, so later releases must read it.
type question struct {
	Service string `json:"service"`
	Type    string `json:"type"`
	Port    uint16 `json:"port,omitempty"`
	Path    string `json:"path"`
	Host    string `json:"host,omitempty"`
	Expect  string `json:"expect_status,omitempty"`
}

func (r *roster) question() question {
	check := r.service.HealthCheck
	return question{r.service.Name.String(), check.Type.String(), check.Port, pathOf(check), check.Host, check.ExpectStatus}
}

// passedQuestions holds the questions that have passed and that no roster asks
// now, each with the time since when.
type passedQuestions map[question]time.Time

// notePassed reports whether the roster's check has now passed for the first time.
func (r *roster) notePassed() (first bool) {
	first = !r.passed && slices.ContainsFunc(r.members, func(m member) bool { return m.passed })
	r.passed = r.passed || first
	return first
}

// turnedAway reports whether a check that is known to work gets a bad status from some endpoint.
func (r *roster) turnedAway() bool {
	return r.passed && slices.ContainsFunc(r.members, func(m member) bool { return m.State == Down && m.badStatus })
}
