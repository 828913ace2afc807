package diff

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/services"
)

// lister returns one family's rules in the kernel, and those that a catalog renders to.
type lister func(services.Family, *services.Catalog) (have, want []backend.Listing, err error)

// place is a chain or a set.
type place struct {
	family      services.Family
	table, name string
}

// line is one that a sync would add or remove.
type line struct {
	place
	backend.Line
	action Action
}

func (l line) String() string { return string(l.action) + " " + l.Text }

// comparison is how the kernel's rules differ from those of one catalog.
type comparison struct {
	lines     []line
	byService map[services.Name][]string
	shared    map[string]Change // by subject
	// inKernel and wanted hold the services that have any rule on that side.
	inKernel, wanted map[services.Name]bool
}

func compareLines(list lister, catalog *services.Catalog) (*comparison, error) {
	c := &comparison{
		byService: map[services.Name][]string{}, shared: map[string]Change{},
		inKernel: map[services.Name]bool{}, wanted: map[services.Name]bool{},
	}
	for _, family := range services.Families() {
		have, want, err := list(family, catalog)
		if err != nil {
			return nil, err
		}
		before, after := index(family, have, c.inKernel), index(family, want, c.wanted)
		places := maps.Clone(before)
		maps.Copy(places, after)
		var lines []line
		for at := range places {
			lines = append(lines, lineChanges(at, before[at], after[at])...)
		}
		slices.SortStableFunc(lines, func(a, b line) int {
			return cmp.Or(strings.Compare(a.table, b.table), strings.Compare(a.name, b.name))
		})
		c.add(lines, len(have) == 0)
	}
	return c, nil
}

// index also notes the owners of the lines.
func index(family services.Family, listings []backend.Listing, owners map[services.Name]bool) map[place][]backend.Line {
	all := map[place][]backend.Line{}
	for _, listing := range listings {
		at := place{family, listing.Table, listing.Name}
		all[at] = append(all[at], listing.Lines...)
		for _, l := range listing.Lines {
			owners[l.Owner] = true
		}
	}
	return all
}

// add sorts one family's lines by their service, or else by their chain.
func (c *comparison) add(lines []line, kernelIsEmpty bool) {
	c.lines = append(c.lines, lines...)
	// As services come and go, the rules that dispatch to others move from one
	// shared chain to another. That is no change to those services.
	type rule struct {
		text   string
		action Action
	}
	bare := func(l line) string { return strings.Replace(l.Text, l.name, "", 1) }
	seen := map[rule]bool{}
	for _, l := range lines {
		seen[rule{bare(l), l.action}] = true
	}
	for _, l := range lines {
		moved := strings.Contains(l.Text, "--comment") && seen[rule{bare(l), Add}] && seen[rule{bare(l), Remove}]
		switch {
		case l.Owner.Name != "" && !moved:
			c.byService[l.Owner] = append(c.byService[l.Owner], l.String())
		case kernelIsEmpty:
			subject := l.family.String() + " rules"
			c.shared[subject] = change(Add, subject, "the kernel has none of stillproxy's chains")
		default:
			subject := strings.TrimPrefix(l.family.String()+" "+l.table, "IPv4 ") + " " + l.name
			c.shared[subject] = Change{Alter, subject, append(c.shared[subject].Details, l.String())}
		}
	}
}

// lineChanges lists the lines that go, then those that come. It keeps lines in
// one pass, each where it first can, so a chain of any length takes linear time.
// A line that moves both goes and comes.
func lineChanges(at place, have, want []backend.Line) (lines []line) {
	positions := map[string][]int{}
	for i, l := range want {
		positions[l.Text] = append(positions[l.Text], i)
	}
	kept, next := make([]bool, len(want)), 0
	for _, l := range have {
		i, _ := slices.BinarySearch(positions[l.Text], next)
		if free := positions[l.Text][i:]; len(free) > 0 {
			kept[free[0]], next = true, free[0]+1
		} else {
			lines = append(lines, line{at, l, Remove})
		}
	}
	for i, l := range want {
		if !kept[i] {
			lines = append(lines, line{at, l, Add})
		}
	}
	return lines
}
