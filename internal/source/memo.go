package source

import (
	"fmt"
	"net/netip"
	"reflect"
	"slices"

	"stillproxy/internal/config"
	"stillproxy/services"
	"stillproxy/services/kube"
)

// memos keep what the last decision worked out, so that the next costs only as
// much as has changed.
type memos struct {
	offers memo[offerKey, *offer]
	rules  memo[rulesKey, *rules]
	joins  memo[string, *joined]
}

type offerKey struct {
	document *services.Document
	rules    *rules
}

type rulesKey struct {
	settings *config.Settings
	ranges   string
}

type joined struct {
	exports   []*kube.Objects // keeps the addresses in the key from being used again
	documents []*services.Document
}

func (m *memos) sweep() {
	m.offers.sweep()
	m.rules.sweep()
	m.joins.sweep()
}

func (m *memos) join(exports []*kube.Objects) []*services.Document {
	if len(exports) == 0 {
		return nil
	}
	var key []byte
	for _, objects := range exports {
		key = fmt.Appendf(key, "%p ", objects)
	}
	j := m.joins.get(string(key))
	if j == nil {
		j = &joined{slices.Clone(exports), kube.Join(exports)}
		m.joins.put(string(key), j)
	}
	return j.documents
}

// rulesFor returns the rules in force if the settings come to the same.
func (l *ledger) rulesFor(s *config.Settings, recorded []netip.Prefix) *rules {
	ranges := s.ServiceCIDRs
	if len(ranges) == 0 {
		ranges = recorded
	}
	key := rulesKey{s, fmt.Sprint(ranges)}
	r := l.memos.rules.get(key)
	if r == nil {
		if r = newRules(s, ranges, l.options.NoOverrides); reflect.DeepEqual(r, l.rules) {
			r = l.rules
		}
		l.memos.rules.put(key, r)
	}
	return r
}

// memo is a cache that forgets what was not used between two sweeps.
type memo[K comparable, V any] struct{ used, unused map[K]V }

func (m *memo[K, V]) get(key K) V {
	if value, ok := m.unused[key]; ok {
		m.put(key, value)
	}
	return m.used[key]
}

func (m *memo[K, V]) put(key K, value V) {
	if m.used == nil {
		m.used = map[K]V{}
	}
	m.used[key] = value
}

func (m *memo[K, V]) sweep() { m.used, m.unused = nil, m.used }
