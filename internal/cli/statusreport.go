package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"stillproxy/internal/announce"
	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/screen"
)

// shortList keeps a report to a screen or two. Services get twice as many lines.
const shortList = 10

// printReport shows a daemon's whole report, with each list cut at limit.
func printReport(out *screen.Screen, r *control.Report, limit int) {
	if len(r.Unavailable) > 0 {
		printTable(out, r.Unavailable, limit, "unavailable service", func(u control.Unavailable) []any {
			return []any{screen.Bad.Of(u.Service), screen.Ago(u.Since), u.Why()}
		}, "CANNOT ANSWER", "SINCE", "WHY")
		out.Line("")
	}

	head := out.Table()
	head.Row("node", screen.Bold.Of(r.Node.Node))
	head.Row("state", stateStyle(r.State).Of(r.State))
	head.Row("revision", r.Revision)
	if r.SourceRevision > 0 {
		head.Row("source revision", fmt.Sprint(r.SourceRevision))
	}
	head.Row("version", r.Version)
	head.Row("last sync", screen.Ago(r.LastSync))
	head.Row("services", fmt.Sprintf("%d, with %s", r.ServiceCount, screen.Count(r.EndpointCount, "endpoint")))
	head.Row("routes", cmp.Or(strings.Join(r.Routes, ", "), "none"))
	head.Print()

	printConditions(out, screen.Bad, "problem", r.Problems, limit)
	printConditions(out, screen.Warn, "warning", r.Warnings, limit)

	worstFirst(r.Floating, func(f announce.FloatingAddress) (bool, bool) {
		return f.Holder == "", f.Holder == r.Node.Node
	})
	printSection(out, r.Floating, limit, "floating IP", func(f announce.FloatingAddress) []any {
		switch {
		case f.Metric > 0:
			return []any{f.Address, fmt.Sprintf("%s, by a route with metric %d", f.Holder, f.Metric)}
		case f.Why != "":
			return []any{f.Address, screen.Warn.Of("not this node, which " + f.Why)}
		case f.Holder == "":
			return []any{f.Address, screen.Bad.Of("nobody")}
		}
		return []any{f.Address, f.Holder}
	}, "FLOATING ADDRESS", "ANNOUNCED BY")

	// Exports are the files whose age matters.
	worstFirst(r.Sources, func(s control.Source) (bool, bool) { return s.Rejected, s.IsExport() })
	printSection(out, r.Sources, limit, "source", func(s control.Source) []any {
		row := []any{s.Path, cmp.Or(s.Format, "-"), s.Services, screen.Ago(s.Modified)}
		if s.Rejected {
			return append(row, screen.Bad.Of("rejected"))
		}
		return row
	}, "SOURCE", "FORMAT", "SERVICES", "WRITTEN")

	worstFirst(r.Services, func(s control.Service) (bool, bool) { return s.Unserved(), s.FailingCount > 0 })
	printSection(out, r.Services, 2*limit, "service", func(s control.Service) []any {
		return []any{s.Name, serviceAddress(s), cmp.Or(screen.Some(s.Ports, 3), "-"), endpointUsage(s)}
	}, "SERVICE", "ADDRESS", "PORTS", "ENDPOINTS")
}

func stateStyle(state control.State) screen.Style {
	switch state {
	case control.OK:
		return screen.Good
	case control.Degraded, control.Starting:
		return screen.Warn
	}
	return screen.Bad
}

func printConditions(out *screen.Screen, style screen.Style, noun string, list []conditions.Condition, limit int) {
	if len(list) > 0 {
		out.Line("")
	}
	for _, c := range list[:min(len(list), limit)] {
		out.Line("%s %v", style.Of(noun+":"), c)
	}
	printRest(out, len(list)-limit, noun)
}

// printSection prints a blank line and a table, unless the list is empty.
func printSection[T any](out *screen.Screen, list []T, limit int, noun string, row func(T) []any, headings ...string) {
	if len(list) > 0 {
		out.Line("")
		printTable(out, list, limit, noun, row, headings...)
	}
}

func printTable[T any](out *screen.Screen, list []T, limit int, noun string, row func(T) []any, headings ...string) {
	table := out.Table(headings...)
	for _, item := range list[:min(len(list), limit)] {
		table.Row(row(item)...)
	}
	table.Print()
	printRest(out, len(list)-limit, noun)
}

func printRest(out *screen.Screen, rest int, noun string) {
	if rest > 0 {
		out.Line("%s", screen.Dim.Of("and "+screen.Count(rest, "more "+noun)+"; --all lists them"))
	}
}

// worstFirst moves the items with a grave trouble to the front, and after them those with a lesser one.
func worstFirst[T any](list []T, troubles func(T) (grave, lesser bool)) {
	rank := func(item T) int {
		grave, lesser := troubles(item)
		return slices.Index([]bool{grave, lesser, true}, true)
	}
	slices.SortStableFunc(list, func(a, b T) int { return rank(a) - rank(b) })
}

func serviceAddress(s control.Service) string {
	ips := slices.Concat(s.ClusterIPs, s.ExternalIPs)
	address := cmp.Or(screen.Some(ips, len(ips)), s.ExternalName)
	if len(s.NodePorts) > 0 {
		return cmp.Or(address, "node ports only")
	}
	return cmp.Or(address, "headless")
}

func endpointUsage(s control.Service) any {
	text := fmt.Sprintf("%d of %d in use", s.UsableCount, s.EndpointCount)
	if s.FailingCount > 0 {
		text += fmt.Sprintf(", %d failing", s.FailingCount)
	}
	switch {
	case s.ExternalName != "":
		return "-"
	case s.EndpointCount == 0:
		return screen.Bad.Of("none")
	case s.Unserved():
		return screen.Bad.Of(text)
	case s.FailingCount > 0:
		return screen.Warn.Of(text)
	}
	return text
}
