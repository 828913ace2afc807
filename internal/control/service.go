package control

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/screen"
	"stillproxy/services"
)

// PrintService shows the one service of a report, with a line for each endpoint.
func (r *Report) PrintService(out *screen.Screen, now time.Time) {
	s := &r.Services[0]
	head := out.Table()
	head.Row("service", screen.Bold.Of(s.Name))
	for _, u := range r.Unavailable {
		if u.Service == s.Name {
			head.Row("cannot answer", screen.Bad.Of(u.Why()))
		}
	}
	head.Row("address", s.address())
	head.Row("ports", cmp.Or(strings.Join(s.Ports, ", "), "-"))
	if len(s.NodePorts) > 0 {
		head.Row("node ports", strings.Join(s.NodePorts, ", "))
	}
	head.Row("endpoints", s.usage())
	head.Row("defined in", services.Origin{File: s.File, Line: s.Line})
	if r.State != OK {
		head.Row("daemon", r.State.Style().Of(string(r.State)+`: see "stillproxy status"`))
	}
	head.Print()

	about := func(list []conditions.Condition) []conditions.Condition {
		return slices.DeleteFunc(slices.Clone(list), func(p conditions.Condition) bool { return p.Service != s.Name.String() })
	}
	printProblems(out, screen.Bad.Of("problem:"), "problem", about(r.Problems), len(r.Problems))
	printProblems(out, screen.Warn.Of("warning:"), "warning", about(r.Warnings), len(r.Warnings))
	if len(s.Endpoints) > 0 {
		out.Line("")
		printEndpoints(out, s.Endpoints, now)
	}
}

// A column of the endpoints' table is left out where no endpoint has a value for it.
type column struct {
	heading string
	value   func(e *Endpoint) (value any, has bool)
}

func printEndpoints(out *screen.Screen, list []Endpoint, now time.Time) {
	columns := slices.DeleteFunc([]column{
		{"ENDPOINT", func(e *Endpoint) (any, bool) { return e.Address, true }},
		{"NAME", func(e *Endpoint) (any, bool) { return cmp.Or(e.Host, "-"), e.Host != "" }},
		{"NODE", func(e *Endpoint) (any, bool) { return cmp.Or(e.Node, "-"), e.Node != "" }},
		{"STATE", func(e *Endpoint) (any, bool) { return e.state(), true }},
		{"WEIGHT", func(e *Endpoint) (any, bool) { return e.Weight, e.Weight > 1 }},
		{"IN USE", func(e *Endpoint) (any, bool) { return map[bool]string{true: "yes", false: "no"}[e.InUse], true }},
		{"TOTAL", func(e *Endpoint) (any, bool) { return known(e.TotalConnections) }},
		{"OPEN", func(e *Endpoint) (any, bool) { return known(e.OpenConnections) }},
		{"HEALTH", func(e *Endpoint) (any, bool) { return healthStyles[e.Health].Of(cmp.Or(e.Health, "-")), e.Health != "" }},
		{"SINCE", func(e *Endpoint) (any, bool) { return Ago(now, e.Since), !e.Since.IsZero() }},
		{"LAST ERROR", func(e *Endpoint) (any, bool) { return e.LastError, e.LastError != "" }},
	}, func(c column) bool {
		return !slices.ContainsFunc(list, func(e Endpoint) bool { _, has := c.value(&e); return has })
	})
	var headings []string
	for _, c := range columns {
		headings = append(headings, c.heading)
	}
	table := out.Table(headings...)
	for i := range list {
		row := make([]any, len(columns))
		for j, c := range columns {
			row[j], _ = c.value(&list[i])
		}
		table.Row(row...)
	}
	table.Print()
}

var healthStyles = map[string]screen.Style{"up": screen.Good, "down": screen.Bad, "waiting": screen.Warn}

func known[T any](count *T) (any, bool) {
	if count == nil {
		return "-", false
	}
	return *count, true
}

func (e *Endpoint) state() screen.Span {
	text := e.State
	if e.Maintenance && e.State == services.Ready.String() {
		text = "maintenance"
	}
	if e.Backup {
		text = fmt.Sprintf("%s (backup)", text)
	}
	if e.State == services.Ready.String() && !e.Maintenance {
		return screen.Plain.Of(text)
	}
	return screen.Warn.Of(text)
}
