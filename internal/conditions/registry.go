package conditions

import (
	"maps"
	"slices"
	"sync"
)

// Registry holds the conditions of all parts of a daemon. Any goroutine may use it.
type Registry struct {
	changed func()

	mu      sync.Mutex
	byOwner map[string][]Condition
}

// NewRegistry returns an empty registry. It calls changed, which must not block, after each change.
func NewRegistry(changed func()) *Registry {
	return &Registry{changed: changed, byOwner: map[string][]Condition{}}
}

// Set replaces all conditions of one owner.
func (r *Registry) Set(owner string, all ...Condition) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !slices.Equal(r.byOwner[owner], all) {
		r.byOwner[owner] = slices.Clone(all)
		r.changed()
	}
}

// Reporter replaces all conditions of one part. With none, that part is well.
type Reporter func(all ...Condition)

// Reporter returns the Set of one owner, to hand to a part that runs beside the loop.
func (r *Registry) Reporter(owner string) Reporter {
	return func(all ...Condition) { r.Set(owner, all...) }
}

// All returns every condition, by owner.
func (r *Registry) All() (all []Condition) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, owner := range slices.Sorted(maps.Keys(r.byOwner)) {
		all = append(all, r.byOwner[owner]...)
	}
	return all
}
