package render

import (
	"cmp"
	"maps"
	"slices"
	"strings"
)

// Split turns a change to the renderer's rules into two steps. The filter table
// cannot change together with the rules that translate, so the first step leaves a
// filter table that suits both the old and the new ones. The second takes out what
// only the old ones needed, and is mostly empty.
//
// The result is as good where c starts from a first step that was half written.
// It edits c's maps.
func (r *Renderer) Split(c Change) (first, second Change) {
	have, want := c.Before[Filter], c.After[Filter]
	extra := Chains{}
	if was, now := markOf(have), markOf(want); was != now && was != "" && now != "" {
		for name, body := range want {
			for rule := range strings.Lines(body) {
				old := strings.ReplaceAll(rule, now, was)
				if old != rule && strings.Contains(have[name], old) {
					extra[name] += old
				}
			}
		}
	}
	extra[chainOpenOwn] += lostRules(have, want, " -j ACCEPT\n", chainOpenOwn, prefixOpenOwnTree)
	extra[chainMatch] += lostRules(have, want, toMatched, chainMatch, prefixMatchAddressTree, prefixMatchPortTree)

	second = Change{RuleSet{Filter: {}}, RuleSet{Filter: {}}}
	for name, rules := range extra {
		if rules == "" {
			continue
		}
		final, changes := want[name]
		if !changes {
			final = cmp.Or(r.frame[Filter][name], r.trees[openOwnTree][name])
			have[name] = final
		}
		want[name] = rules + final
		second.Before[Filter][name], second.After[Filter][name] = rules+final, final
	}
	return c, second
}

// markOf returns the first mark that STILL-MATCH tests, or nothing.
func markOf(filter Chains) string {
	_, mark, _ := strings.Cut(filter[chainMatch], "--mark ")
	mark, _, _ = strings.Cut(mark, " ")
	return mark
}

// lostRules returns the rules with an ending that only have holds, in the chains
// whose names start with one of the prefixes.
func lostRules(have, want Chains, ending string, prefixes ...string) string {
	lost := map[string]bool{}
	for side, chains := range []Chains{have, want} {
		for name, body := range chains {
			if !slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) }) {
				continue
			}
			for rule := range strings.Lines(body) {
				if side > 0 {
					delete(lost, rule)
				} else if strings.HasSuffix(rule, ending) {
					lost[rule] = true
				}
			}
		}
	}
	return strings.Join(slices.Sorted(maps.Keys(lost)), "")
}
