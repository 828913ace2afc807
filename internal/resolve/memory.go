package resolve

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/netip"
	"sync"

	"stillproxy/internal/source/store"
	"stillproxy/services"
)

// memory is what outlives a restart.
type memory struct {
	addresses map[string][]netip.Addr
	// FullNames are where the search list found the host names.
	FullNames map[string]string `json:"full_names,omitempty"`
	Earlier   Earlier           `json:"endpoints,omitempty"`
}

func memoryOf(answers Answers, earlier Earlier) memory {
	m := memory{map[string][]netip.Addr{}, map[string]string{}, Earlier{}}
	maps.Copy(m.Earlier, earlier)
	for host, answer := range answers {
		if len(answer.Addresses) > 0 {
			m.addresses[host], m.FullNames[host] = answer.Addresses, answer.Name
		}
	}
	return m
}

func (m memory) save(stateDir string) error {
	// Nothing in it can fail to encode.
	addresses, _ := json.Marshal(m.addresses)
	rest, _ := json.Marshal(m)
	return errors.Join(store.Names.Save(stateDir, addresses), store.Lookups.Save(stateDir, rest))
}

// recall does without a file that is missing or damaged: the names are looked up anyway.
func recall(stateDir string) (Answers, Earlier) {
	var m memory
	if json.Unmarshal(store.Lookups.Load(stateDir), &m) != nil {
		m = memory{}
	}
	if json.Unmarshal(store.Names.Load(stateDir), &m.addresses) != nil {
		m.addresses = nil
	}
	answers := Answers{}
	for host, addresses := range m.addresses {
		answers[host] = Answer{Addresses: addresses, Name: m.FullNames[host]}
	}
	return answers, m.Earlier
}

// Once serves a catalog for a command. It looks up the names that in.Answers
// lacks, and falls back on what the state directory remembers.
func (st *Stage) Once(ctx context.Context, in Input, stateDir string) *services.Catalog {
	remembered, earlier := recall(stateDir)
	if in.Earlier == nil {
		in.Earlier = earlier
	}
	// The first pass finds the names, with those of earlier endpoints that may have to stay.
	known := in.Answers
	in.Answers = Answers{}
	maps.Copy(in.Answers, remembered)
	maps.Copy(in.Answers, known)
	st.Update(in)

	var lookups sync.WaitGroup
	var mu sync.Mutex
	answers, lane := Answers{}, newLane()
	for _, host := range st.Hosts() {
		lookups.Go(func() {
			answer, found := known[host]
			if !found {
				lane.run(ctx, func() { answer, _ = System.lookup(ctx, host, remembered[host]) })
			}
			mu.Lock()
			defer mu.Unlock()
			answers[host] = answer
		})
	}
	lookups.Wait()
	in.Answers = answers
	return st.Update(in)
}

// Remember stores what the catalog was last served with.
func (st *Stage) Remember(stateDir string) error {
	if _, earlier := recall(stateDir); len(earlier)+len(st.in.Answers) == 0 {
		return nil
	}
	return memoryOf(st.in.Answers, st.Earlier()).save(stateDir)
}
