package diff

import (
	"fmt"
	"slices"

	"stillproxy/internal/cli/screen"
)

// PrintOptions say how much to print.
type PrintOptions struct {
	Rules bool // every rule, in place of services and chains
	All   bool // every change, and not the first of each kind
}

const shownChanges, shownDetails = 12, 8

var marks = [...]screen.Span{Add: screen.Good.Of("+"), Remove: screen.Bad.Of("-"), Alter: screen.Warn.Of("~")}

// Print writes the difference for people, and ends with the summary.
func (d *Difference) Print(s *screen.Screen, options PrintOptions) {
	groups := [][]Change{d.Routes}
	if options.Rules {
		for _, line := range d.rules() {
			style := map[byte]screen.Style{'+': screen.Good, '-': screen.Bad, '#': screen.Bold}[line[0]]
			s.Line("%s", style.Of(line))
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
					table.Row(marks[c.Action], screen.Bold.Of(c.Subject), detail)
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
