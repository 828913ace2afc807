package render

import (
	"maps"
	"slices"
	"strings"
)

// Interim returns r with a filter table that also suits the nat table of have,
// if its own does not. The two tables cannot change in one step, so write that
// first, and then r. The result is as good where have is a half-written interim.
func (r RuleSet) Interim(have RuleSet) (interim RuleSet, needed bool) {
	extra := Chains{}
	if was, now := have.bitSet(), r.bitSet(); was != now && was != "" && now != "" {
		for name, body := range r[Filter] {
			for rule := range strings.Lines(body) {
				// Only rules that are there stay: a bit edited in by hand may be another program's.
				if old := strings.ReplaceAll(rule, now, was); old != rule && strings.Contains(have[Filter][name], old) {
					extra[name] += old
				}
			}
		}
	}
	if lost := lostRules(have[Filter], r[Filter], " -j ACCEPT\n", chainOpenOwn, prefixOpenOwnTree); lost != "" {
		extra[chainOpenOwn] += lost
	}
	if lost := lostRules(have[Filter], r[Filter], toMatched, chainMatch, prefixMatchAddressTree, prefixMatchPortTree); lost != "" {
		extra[chainMatch] += lost
	}
	if len(extra) == 0 {
		return r, false
	}
	r[Filter] = maps.Clone(r[Filter])
	for name, rules := range extra {
		r[Filter][name] = rules + r[Filter][name]
	}
	return r, true
}

// bitSet returns the mark that the nat table sets, as Host.bitSet spells it, or nothing.
func (r RuleSet) bitSet() string {
	for bit := range uint8(32) {
		if mark := (&Host{MarkBit: bit}).bitSet(); strings.Contains(r[NAT][chainMasq], " "+mark+"\n") {
			return mark
		}
	}
	return ""
}

// lostRules returns the rules with an ending that only have holds, in the chains
// whose names start with one of the prefixes.
func lostRules(have, want Chains, ending string, prefixes ...string) string {
	accepts := func(in, other Chains) map[string]bool {
		found := map[string]bool{}
		for name, body := range in {
			if !slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) }) || other[name] == body {
				continue
			}
			for rule := range strings.Lines(body) {
				if strings.HasSuffix(rule, ending) {
					found[rule] = true
				}
			}
		}
		return found
	}
	closing := accepts(have, want)
	for rule := range accepts(want, have) {
		delete(closing, rule)
	}
	return strings.Join(slices.Sorted(maps.Keys(closing)), "")
}
