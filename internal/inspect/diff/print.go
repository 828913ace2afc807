package diff

import (
	"fmt"
	"slices"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/screen"
)

// PrintOptions say how much to print.
type PrintOptions struct {
	Rules bool // every rule, in place of services and chains
	All   bool // every change, and not the first of each kind
}

const shownChanges, shownDetails = 12, 8

var marks = [...]screen.Span{backend.Add: screen.Good.Of("+"), backend.Remove: screen.Bad.Of("-"), backend.Alter: screen.Warn.Of("~")}

// Print writes the difference for people, and ends with the summary.
func (d *Difference) Print(s *screen.Screen, options PrintOptions) {
	groups := [][]backend.Change{d.Routes}
	if options.Rules {
		for _, line := range d.lines {
			style := map[byte]screen.Style{'+': screen.Good, '-': screen.Bad, '#': screen.Bold}[line[0]]
			s.Line("%s", style.Of(line))
		}
	} else {
		groups = [][]backend.Change{d.services(backend.Add), d.services(backend.Alter), d.services(backend.Remove), d.Shared, d.Routes}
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

func (d *Difference) services(action backend.Action) []backend.Change {
	return slices.DeleteFunc(slices.Clone(d.Services), func(c backend.Change) bool { return c.Action != action })
}

func shorten[T any](items []T, shown int, all bool) (first []T, more string) {
	if all || len(items) <= shown+1 {
		return items, ""
	}
	return items[:shown], fmt.Sprintf("and %d more; --all lists them", len(items)-shown)
}
