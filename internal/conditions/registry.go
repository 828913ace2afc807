package conditions

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"
)

// Registry holds the conditions of all parts of a daemon. Any goroutine may use it.
type Registry struct {
	changed func()

	mu      sync.Mutex
	byOwner map[string][]Condition // as they were given
	since   map[subject]time.Time
	all     []Condition
}

// subject is what makes a condition the same one, while its words change.
type subject struct {
	code          Code
	file, service string
}

// NewRegistry returns an empty registry. It calls changed, which must not block, after each change.
func NewRegistry(changed func()) *Registry {
	return &Registry{changed: changed, byOwner: map[string][]Condition{}}
}

// Set replaces all conditions of one owner.
func (r *Registry) Set(owner string, list ...Condition) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if slices.Equal(r.byOwner[owner], list) {
		return
	}
	r.byOwner[owner] = slices.Clone(list)

	var all []Condition
	since, now := map[subject]time.Time{}, time.Now()
	for _, owner := range slices.Sorted(maps.Keys(r.byOwner)) {
		for _, c := range r.byOwner[owner] {
			about := subject{c.Code, c.File, c.Service}
			c.Since = cmp.Or(r.since[about], now)
			since[about] = c.Since
			all = append(all, c)
		}
	}
	slices.SortStableFunc(all, func(a, b Condition) int { return cmp.Compare(b.Code.Effect(), a.Code.Effect()) })
	r.all, r.since = all, since
	r.changed()
}

// Reporter replaces all conditions of one part. With none, that part is well.
type Reporter func(all ...Condition)

// Reporter returns the Set of one owner, to hand to a part that runs beside the loop.
func (r *Registry) Reporter(owner string) Reporter {
	return func(all ...Condition) { r.Set(owner, all...) }
}

// All returns every condition, the gravest first. The caller must not change the list.
func (r *Registry) All() []Condition {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.all
}
