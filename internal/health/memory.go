package health

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"stillproxy/services"
)

// memorySpan is how long a status outlives its last service, so that a file
// which goes and comes back does not bring back the dead.
const memorySpan = 10 * time.Minute

// memory holds the statuses of subjects that are not being probed.
type memory map[subject]remembered

type remembered struct {
	standing
	stored time.Time
}

func (c *Checker) forgetOld(now time.Time) {
	maps.DeleteFunc(c.memory, func(_ subject, r remembered) bool { return now.Sub(r.stored) > memorySpan })
	maps.DeleteFunc(c.passed, func(_ question, since time.Time) bool { return now.Sub(since) > memorySpan })
}

// savedStatus is how a status is kept on disk. Later releases must read it.
type savedStatus struct {
	Type    string         `json:"type"`
	Address netip.AddrPort `json:"address"`
	Path    string         `json:"path,omitempty"`
	Host    string         `json:"host,omitempty"`
	Expect  string         `json:"expect_status,omitempty"`
	State   string         `json:"state"`
	Since   time.Time      `json:"since"`
	Error   string         `json:"error,omitempty"`
	// BadStatus is set only for an endpoint that is down.
	BadStatus bool `json:"bad_status,omitempty"`
}

// Export returns the statuses as JSON for Restore. The bytes stay the same
// while no status changes, and are nil if there is nothing to keep.
func (c *Checker) Export() []byte {
	c.mu.Lock()
	standings := c.standings()
	passed := slices.Collect(maps.Keys(c.passed))
	for _, r := range c.rosters {
		if r.passed {
			passed = append(passed, r.question())
		}
	}
	c.mu.Unlock()

	if len(standings)+len(passed) == 0 {
		return nil
	}
	var statuses []savedStatus
	for about, s := range standings {
		statuses = append(statuses, savedStatus{
			about.kind.String(), about.address, about.path, about.host, about.expect,
			s.State.String(), s.Since.UTC(), s.cause, s.State == Down && s.badStatus,
		})
	}
	return fmt.Appendf(nil, `{"verdicts":[%s],"passed":[%s]}`, sortedJSON(statuses), sortedJSON(passed))
}

// sortedJSON returns the elements of a JSON list, in a fixed order.
func sortedJSON[T any](list []T) string {
	var elements []string
	for _, element := range list {
		data, _ := json.Marshal(element) // These types always encode.
		elements = append(elements, string(data))
	}
	slices.Sort(elements)
	return strings.Join(elements, ",")
}

// standings returns one status for each subject. Where checks of different
// pace disagree, the one that keeps the endpoint out wins. It needs mu.
func (c *Checker) standings() map[subject]standing {
	all := make(map[subject]standing, len(c.targets)+len(c.memory))
	for about, r := range c.memory {
		all[about] = r.standing
	}
	severity := [...]int{Unknown: 0, Up: 1, Waiting: 2, Down: 3}
	for _, t := range c.targets {
		s := t.standing
		for r := range t.rosters {
			if s.State == Unknown && c.failing[r.service.Name][t.address] {
				s.State = Waiting
			}
		}
		other := all[t.subject]
		order := cmp.Or(severity[s.State]-severity[other.State], other.Since.Compare(s.Since))
		if s.State != Unknown && order > 0 {
			all[t.subject] = s
		}
	}
	return all
}

// Restore takes up what Export returned in an earlier run. It must come before
// the first Set. After an error, nothing has been taken up.
func (c *Checker) Restore(data []byte) error {
	if len(data) == 0 {
		return nil
	}
	var saved struct {
		Verdicts []savedStatus
		Passed   []question
	}
	if err := json.Unmarshal(data, &saved); err != nil {
		return fmt.Errorf("reading the saved health status: %w", err)
	}
	now := time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, v := range saved.Verdicts {
		kind, err := services.ParseProbeType(v.Type)
		state := slices.Index(stateWords[:], v.State)
		if err != nil || state < 0 {
			continue // from a later release
		}
		s := standing{Status: Status{State(state), v.Since, v.Error}, cause: v.Error, badStatus: v.BadStatus}
		c.memory[subject{kind, v.Address, v.Path, v.Host, v.Expect}] = remembered{s, now}
	}
	for _, q := range saved.Passed {
		c.passed[q] = now
	}
	return nil
}
