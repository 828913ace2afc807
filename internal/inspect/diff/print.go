package diff

import (
	"fmt"
	"slices"

	"stillproxy/internal/screen"
)

// PrintOptions say how much to print.
type PrintOptions struct {
	Rules bool // every rule, in place of services and chains
	All   bool // every change, and not the first of each kind
}

const shownChanges, shownDetails = 12, 8

var styles = map[Action]screen.Style{Add: screen.Good, Remove: screen.Bad, Alter: screen.Warn}

// Print writes the difference for people, and ends with the summary.
func (d *Difference) Print(s *screen.Screen, options PrintOptions) {
	groups := [][]Change{d.Routes}
	if options.Rules {
		heading := ""
		for _, l := range d.lines {
			if next := "# " + l.family.String() + " " + l.table; next != heading {
				heading = next
				s.Line("%s", screen.Bold.Of(heading))
			}
			s.Line("%s", styles[l.action].Of(l))
		}
	} else {
		groups = [][]Change{d.services(Add), d.services(Alter), d.services(Remove), d.Shared, d.Routes}
	}
	table := s.Table()
	for _, group := range groups {
		changes, more := shorten(group, shownChanges, options.All)
		for _, c := range changes {
			details, more := shorten(c.Details, shownDetails, options.All)
			for i, detail := range details {
				if i == 0 {
					table.Row(styles[c.Action].Of(c.Action), screen.Bold.Of(c.Subject), detail)
				} else {
					table.Row("", "", detail)
				}
			}
			if more != "" {
				table.Row("", "", screen.Dim.Of(more))
			}
		}
		if more != "" {
			table.Row("", "...", screen.Dim.Of(more))
		}
	}
	table.Print()
	s.Line("%s", d.Summary())
}

func (d *Difference) services(action Action) []Change {
	return slices.DeleteFunc(slices.Clone(d.Services), func(c Change) bool { return c.Action != action })
}

func shorten[T any](items []T, shown int, all bool) (first []T, more string) {
	if all || len(items) <= shown+1 {
		return items, ""
	}
	return items[:shown], fmt.Sprintf("and %d more; --all lists them", len(items)-shown)
}
