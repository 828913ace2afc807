package diff

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/screen"
	"stillproxy/services"
)

func compareServices(families []*backend.Comparison) (changes []backend.Change) {
	var names []services.Name
	for _, c := range families {
		names = slices.AppendSeq(names, maps.Keys(c.Changed))
	}
	slices.SortFunc(names, services.Name.Compare)
	for _, name := range slices.Compact(names) {
		before, after := newFacts(), newFacts()
		var foreign, rules []string
		for _, c := range families {
			before.add(c.Family, c.Have.Service(name))
			after.add(c.Family, c.Want.Service(name))
			foreign, rules = append(foreign, c.Foreign[name]...), append(rules, c.Changed[name]...)
		}
		switch {
		case after.exists && !before.exists:
			changes = append(changes, change(backend.Add, name.String(), after.outline()))
		case before.exists && !after.exists:
			changes = append(changes, change(backend.Remove, name.String(), before.outline()))
		default:
			details := differences(before, after)
			for _, rule := range foreign {
				details = append(details, "foreign rule: "+rule)
			}
			if len(details) == 0 {
				details = rules
			}
			changes = append(changes, change(backend.Alter, name.String(), details...))
		}
	}
	return changes
}

func (f *facts) outline() string {
	return brief(f.values[clusterIPs].sorted()) + " " + brief(f.values[ports].sorted()) + ", " + screen.Count(len(f.hosts), "endpoint")
}

func differences(before, after *facts) (details []string) {
	for a := range aspects {
		was, is := before.values[a], after.values[a]
		switch {
		case maps.Equal(was, is):
		case a < internalPolicy:
			details = append(details, signed(aspectNames[a], without(is, was), without(was, is))...)
		case len(was) > 0 && len(is) > 0:
			details = append(details, aspectNames[a]+" "+strings.Join(was.sorted(), ", ")+" -> "+strings.Join(is.sorted(), ", "))
		}
	}
	return append(details, endpointDifferences(before, after)...)
}

// endpointDifferences looks at ports that both sides have, or that take the
// place of others: a further port's endpoints are no news.
func endpointDifferences(before, after *facts) (details []string) {
	var all, local struct{ added, removed set }
	all.added, all.removed, local.added, local.removed = set{}, set{}, set{}, set{}
	shares := set{}
	for at, is := range after.shares {
		was, both := before.shares[at]
		if !both {
			continue
		}
		moved := &all
		if at.local {
			moved = &local
		}
		maps.Copy(moved.added, without(is, was))
		maps.Copy(moved.removed, without(was, is))
		if moved == &all && (!isEven(was) || !isEven(is)) {
			for endpoint, share := range is {
				if old, kept := was[endpoint]; kept && math.Abs(old-share) > tolerance {
					shares[fmt.Sprintf("%s %s -> %s", endpoint, percent(old), percent(share))] = true
				}
			}
		}
	}
	// A port goes by its label, so a new name is a new port.
	if was, is := before.ownEndpoints(after), after.ownEndpoints(before); was != nil && is != nil {
		maps.Copy(all.added, without(is, was))
		maps.Copy(all.removed, without(was, is))
	}
	details = slices.Concat(
		signed("endpoints", all.added, all.removed),
		signed("local endpoints", without(local.added, all.added), without(local.removed, all.removed)))
	for _, line := range shares.sorted() {
		details = append(details, "share of "+line)
	}
	return details
}

// ownEndpoints pools the ports that the other side lacks. It is nil with no such port.
func (f *facts) ownEndpoints(other *facts) (pool map[string]float64) {
	for at, shares := range f.shares {
		if _, both := other.shares[at]; both || at.local {
			continue
		}
		if pool == nil {
			pool = map[string]float64{}
		}
		maps.Copy(pool, shares)
	}
	return pool
}

// tolerance is well above the rounding of a share.
const tolerance = 1e-7

func isEven(shares map[string]float64) bool {
	for _, share := range shares {
		if math.Abs(share-1/float64(len(shares))) > tolerance {
			return false
		}
	}
	return true
}

func percent(share float64) string { return fmt.Sprintf("%.3g%%", 100*share) }

func without[V any](these, those map[string]V) set {
	rest := set{}
	for key := range these {
		if _, both := those[key]; !both {
			rest[key] = true
		}
	}
	return rest
}

// signed gives a line for every few values that come or go.
func signed(label string, added, removed set) (lines []string) {
	const perLine = 2
	var words []string
	for _, value := range added.sorted() {
		words = append(words, "+"+value)
	}
	for _, value := range removed.sorted() {
		words = append(words, "-"+value)
	}
	for some := range slices.Chunk(words, perLine) {
		lines = append(lines, label+" "+strings.Join(some, " "))
	}
	return lines
}

func brief(words []string) string {
	const shown = 4
	if len(words) > shown+1 {
		return fmt.Sprintf("%s (and %d more)", strings.Join(words[:shown], " "), len(words)-shown)
	}
	return strings.Join(words, " ")
}
