package health

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"stillproxy/services"
)

// memorySpan is how long a verdict outlives its last service, so that a file
// which goes and comes back does not bring back the dead.
const memorySpan = 10 * time.Minute

// memory holds verdicts on subjects that are not being probed.
type memory map[subject]recollection

type recollection struct {
	standing
	stored time.Time
}

func (m memory) forgetOld(now time.Time) {
	maps.DeleteFunc(m, func(_ subject, r recollection) bool { return now.Sub(r.stored) > memorySpan })
}

// savedVerdict is how a verdict is kept on disk. Later releases must read it.
type savedVerdict struct {
	Type    string         `json:"type"`
	Address netip.AddrPort `json:"address"`
	Path    string         `json:"path,omitempty"`
	State   string         `json:"state"`
	Since   time.Time      `json:"since"`
	Error   string         `json:"error,omitempty"`
}

type savedVerdicts struct {
	Verdicts []savedVerdict `json:"verdicts"`
}

// Export returns the verdicts as JSON for Restore. The bytes stay the same
// while no verdict changes.
func (c *Checker) Export() []byte {
	saved := savedVerdicts{[]savedVerdict{}}
	for about, s := range c.standings() {
		saved.Verdicts = append(saved.Verdicts, savedVerdict{about.kind.String(), about.address, about.path, s.State.String(), s.Since.UTC(), s.cause})
	}
	slices.SortFunc(saved.Verdicts, func(a, b savedVerdict) int {
		return cmp.Or(a.Address.Compare(b.Address), cmp.Compare(a.Type, b.Type), cmp.Compare(a.Path, b.Path))
	})
	data, _ := json.Marshal(saved) // nothing in it can fail to encode
	return data
}

// standings returns one verdict for each subject. Where checks of different
// pace disagree, the one that keeps the endpoint out wins.
func (c *Checker) standings() map[subject]standing {
	c.mu.Lock()
	defer c.mu.Unlock()
	all := make(map[subject]standing, len(c.targets)+len(c.memory))
	for about, r := range c.memory {
		all[about] = r.standing
	}
	gravity := [...]int{Unknown: 0, Up: 1, Waiting: 2, Down: 3}
	for _, t := range c.targets {
		s := t.standing
		for r := range t.rosters {
			if s.State == Unknown && c.failing[r.service.Name][t.address] {
				s.State = Waiting
			}
		}
		other := all[t.subject]
		if s.State != Unknown && cmp.Or(cmp.Compare(gravity[s.State], gravity[other.State]), other.Since.Compare(s.Since)) > 0 {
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
	var saved savedVerdicts
	if err := json.Unmarshal(data, &saved); err != nil {
		return fmt.Errorf("reading the saved health verdicts: %w", err)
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
		s := standing{Verdict: Verdict{State(state), v.Since, v.Error}, cause: v.Error}
		c.memory[subject{kind, v.Address, v.Path}] = recollection{s, now}
	}
	return nil
}
