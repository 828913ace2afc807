package resolve

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/netip"
	"path/filepath"
	"sync"

	"stillproxy/internal/source/store"
	"stillproxy/services"
)

// Memory is what a run knows of host names, and leaves to the next.
type Memory struct {
	Answers Answers `json:"answers"`
	// Earlier holds, for each service with host names, the endpoints that it keeps if an edit gives
	// it names that do not resolve. They are definitions, so a name among them is still followed.
	Earlier map[services.Name][]services.Endpoint `json:"earlier"`
}

// Memory returns what the catalog was last served with.
func (st *Stage) Memory() Memory {
	m := Memory{st.in.Answers, map[services.Name][]services.Endpoint{}}
	for name, a := range st.altered {
		if len(a.hosts) > 0 {
			m.Earlier[name] = a.earlier
		}
	}
	return m
}

// In the state directory, addressesFile maps each name to its addresses, and lookupsFile has the rest.
const addressesFile, lookupsFile = "names.json", "lookups.json"

type savedLookups struct {
	FullNames map[string]string                     `json:"full_names"`
	Earlier   map[services.Name][]services.Endpoint `json:"endpoints"`
}

// Save writes the memory to the state directory. With no host names, it leaves no files.
func (m Memory) Save(stateDir string) error {
	var addresses, lookups []byte
	if len(m.Earlier) > 0 {
		fullNames := map[string]string{}
		for host, answer := range m.Answers {
			fullNames[host] = answer.Name
		}
		// These types always encode.
		addresses, _ = json.Marshal(m.Answers.Addresses())
		lookups, _ = json.Marshal(savedLookups{fullNames, m.Earlier})
	}
	return errors.Join(
		store.WriteFile(filepath.Join(stateDir, addressesFile), addresses),
		store.WriteFile(filepath.Join(stateDir, lookupsFile), lookups),
	)
}

// Recall reads what Save wrote.
func Recall(stateDir string) Memory {
	lookups := readJSON[savedLookups](stateDir, lookupsFile)
	m := Memory{Answers{}, lookups.Earlier}
	for host, addresses := range readJSON[map[string][]netip.Addr](stateDir, addressesFile) {
		if len(addresses) > 0 {
			m.Answers[host] = Answer{Addresses: addresses, Name: lookups.FullNames[host]}
		}
	}
	return m
}

// readJSON does without a file that is missing or damaged, as the names are looked up anyway.
func readJSON[T any](dir, name string) (none T) {
	var value T
	data, _ := store.ReadFile(filepath.Join(dir, name))
	if json.Unmarshal(data, &value) != nil {
		return none
	}
	return value
}

// Once serves a catalog for a command. It looks up the names that in.Answers
// lacks, and falls back on what is remembered.
func (st *Stage) Once(ctx context.Context, in Input, remembered Memory) *services.Catalog {
	if in.Earlier == nil {
		in.Earlier = remembered.Earlier
	}
	// The first pass finds the names, with those of earlier endpoints that may have to stay.
	known := in.Answers
	in.Answers = Answers{}
	maps.Copy(in.Answers, remembered.Answers)
	maps.Copy(in.Answers, known)
	st.Update(in)

	var lookups sync.WaitGroup
	var mu sync.Mutex
	queue := newQueue()
	in.Answers = Answers{}
	for _, host := range st.Hosts() {
		lookups.Go(func() {
			answer, found := known[host]
			if !found {
				queue.run(ctx, func() { answer, _ = System.lookup(ctx, host, remembered.Answers[host]) })
			}
			mu.Lock()
			defer mu.Unlock()
			in.Answers[host] = answer
		})
	}
	lookups.Wait()
	return st.Update(in)
}
