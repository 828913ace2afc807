package control

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/screen"
)

// Without all, each list is cut so that the report is about a screen or two.
const (
	shortList     = 10
	shortServices = 20
)

// Style returns the colour of a state.
func (s State) Style() screen.Style {
	switch s {
	case OK:
		return screen.Good
	case Degraded, Starting:
		return screen.Warn
	}
	return screen.Bad
}

// Print shows a daemon's whole report, as it stands at now.
func (r *Report) Print(out *screen.Screen, now time.Time, all bool) {
	limit, serviceLimit := shortList, shortServices
	if all {
		limit, serviceLimit = math.MaxInt, math.MaxInt
	}
	printUnavailable(out, r.Unavailable, now, limit)

	head := out.Table()
	head.Row("node", screen.Bold.Of(r.Node.Node))
	head.Row("state", r.State.Style().Of(r.State))
	head.Row("revision", r.Revision)
	if r.SourceRevision > 0 {
		head.Row("source revision", fmt.Sprint(r.SourceRevision))
	}
	head.Row("version", r.Version)
	head.Row("last sync", Ago(now, r.LastSync))
	head.Row("services", fmt.Sprintf("%d, with %s", r.ServiceCount, screen.Count(r.EndpointCount, "endpoint")))
	head.Row("routes", cmp.Or(strings.Join(r.Routes, ", "), "none"))
	head.Print()

	printProblems(out, screen.Bad.Of("problem:"), "problem", r.Problems, limit)
	printProblems(out, screen.Warn.Of("warning:"), "warning", r.Warnings, limit)
	printFloating(out, r.Floating, r.Node.Node, limit)
	printSources(out, r.Sources, now, limit)
	printServices(out, r.Services, serviceLimit)
}

func printProblems(out *screen.Screen, label screen.Span, noun string, list []conditions.Condition, limit int) {
	if len(list) > 0 {
		out.Line("")
	}
	for _, p := range list[:min(len(list), limit)] {
		out.Line("%s %v", label, p)
	}
	printRest(out, len(list)-limit, noun)
}

func printRest(out *screen.Screen, rest int, noun string) {
	if rest > 0 {
		out.Line("%s", screen.Dim.Of("and "+screen.Count(rest, "more "+noun)+"; --all lists them"))
	}
}

func printSources(out *screen.Screen, list []Source, now time.Time, limit int) {
	if len(list) == 0 {
		return
	}
	// Exports are the files whose age matters.
	list = worstFirst(list, func(s *Source) []bool { return []bool{s.Rejected, s.IsExport()} })
	out.Line("")
	table := out.Table("SOURCE", "FORMAT", "SERVICES", "WRITTEN")
	for _, s := range list[:min(len(list), limit)] {
		var note any = ""
		if s.Rejected {
			note = screen.Bad.Of("rejected")
		}
		table.Row(s.Path, cmp.Or(s.Format, "-"), s.Services, Ago(now, s.Modified), note)
	}
	table.Print()
	printRest(out, len(list)-limit, "source")
}

func printServices(out *screen.Screen, list []Service, limit int) {
	if len(list) == 0 {
		return
	}
	list = worstFirst(list, func(s *Service) []bool { return []bool{s.Unserved(), s.FailingCount > 0} })
	out.Line("")
	table := out.Table("SERVICE", "ADDRESS", "PORTS", "ENDPOINTS")
	for _, s := range list[:min(len(list), limit)] {
		table.Row(s.Name, s.address(), cmp.Or(screen.Some(s.Ports, 3), "-"), s.usage())
	}
	table.Print()
	printRest(out, len(list)-limit, "service")
}

// worstFirst sorts a copy by a list of troubles, the gravest first.
func worstFirst[T any](list []T, troubles func(*T) []bool) []T {
	rank := func(item *T) uint { return uint(slices.Index(troubles(item), true)) } // none gives the largest
	list = slices.Clone(list)
	slices.SortStableFunc(list, func(a, b T) int { return cmp.Compare(rank(&a), rank(&b)) })
	return list
}

func (s *Service) address() string {
	var ips []string
	for _, ip := range slices.Concat(s.ClusterIPs, s.ExternalIPs) {
		ips = append(ips, ip.String())
	}
	if len(ips) == 0 && len(s.NodePorts) > 0 && s.ExternalName == "" {
		return "node ports only"
	}
	return cmp.Or(strings.Join(ips, ", "), s.ExternalName, "headless")
}

func (s *Service) usage() screen.Span {
	text := fmt.Sprintf("%d of %d in use", s.UsableCount, s.EndpointCount)
	if s.FailingCount > 0 {
		text += fmt.Sprintf(", %d failing", s.FailingCount)
	}
	switch {
	case s.ExternalName != "":
		return screen.Plain.Of("-")
	case s.EndpointCount == 0:
		return screen.Bad.Of("none")
	case s.Unserved():
		return screen.Bad.Of(text)
	case s.FailingCount > 0:
		return screen.Warn.Of(text)
	}
	return screen.Plain.Of(text)
}

// Ago gives the time since then in its two largest units, such as "3h5m ago".
func Ago(now, then time.Time) string {
	const day = 24 * time.Hour
	switch d := max(now.Sub(then), 0); {
	case then.IsZero():
		return "-"
	case d < time.Hour:
		return d.Truncate(time.Second).String() + " ago"
	case d < day:
		return fmt.Sprintf("%dh%dm ago", d/time.Hour, d%time.Hour/time.Minute)
	default:
		return fmt.Sprintf("%dd%dh ago", d/day, d%day/time.Hour)
	}
}
