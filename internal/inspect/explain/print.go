package explain

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"stillproxy/internal/conditions"
	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/screen"
)

// shownItems is how many of a kind are printed. JSON has them all.
const shownItems = 10

// page prints labelled paragraphs.
type page struct {
	*screen.Screen
	width int // zero for no wrapping
}

// Print writes the connection for people. Lines are folded to width, unless it is zero.
func (f *Flow) Print(s *screen.Screen, width int) {
	p := page{s, width}
	s.Line("%s from %s", screen.Bold.Of(f.Destination.String()+"/"+f.Protocol), f.Client)
	p.say("service", screen.Plain, f.serviceLine())
	p.say("route", screen.Plain, f.routeLine())
	var hooks []string
	for _, hook := range f.Hooks {
		hooks = append(hooks, hook.Table+" "+strings.Join(shorten(hook.Chains, 2*shownItems), " > "))
	}
	p.say("chains", screen.Dim, hooks...)
	f.printPaths(p)
	p.say("check", screen.Plain, f.HealthCheck)
	p.say("unused", screen.Plain, screen.Some(f.Unused, 4))
	p.say("source", screen.Plain, f.sourceLines()...)
	var unjudged []string
	for _, rule := range f.Unjudged {
		unjudged = append(unjudged, "cannot be judged: "+rule)
	}
	p.say("unknown", screen.Warn, unjudged...)
	p.say("warning", screen.Warn, f.Warnings...)
	if f.Probe == nil {
		p.say("verdict", f.style(), f.Summary)
		return
	}
	p.say("rules", f.style(), f.Summary)
	p.say("probe", screen.Plain, f.probeLines()...)
	p.say("trace", screen.Bad, f.Probe.Drops...)
	if f.Probe.Outside != "" && f.Probe.Fault == "" {
		p.say("outside", screen.Plain, f.Probe.Outside)
	}
	style := screen.Good
	if f.Probe.Fault != "" {
		style = screen.Bad
	} else if f.Probe.Service[ReplyOK] == 0 {
		style = screen.Warn
	}
	p.say("verdict", style, f.Probe.Finding)
}

func (p page) say(label string, style screen.Style, paragraphs ...string) {
	const margin = len("  service  ")
	for _, text := range shorten(paragraphs, shownItems) {
		for indent := ""; text != ""; indent = "  " {
			line, rest := text, ""
			if room := p.width - margin - len(indent); room > 20 && len(text) > room {
				if cut := strings.LastIndexByte(text[:room+1], ' '); cut > 0 {
					line, rest = text[:cut], text[cut+1:]
				}
			}
			p.Line("  %-7s  %s%s", label, indent, style.Of(line))
			label, text = "", rest
		}
	}
}

const andMore = "and %d more; --json lists them all"

// shorten keeps the first of many items.
func shorten(items []string, shown int) []string {
	if len(items) <= shown+2 {
		return items
	}
	return append(items[:shown:shown], fmt.Sprintf(andMore, len(items)-shown))
}

// String gives "172.20.10.131:8080 (a backup)".
func (u Unused) String() string { return u.Endpoint.String() + " (" + u.Cause + ")" }

func (f *Flow) style() screen.Style {
	style := screen.Good
	if len(f.Unjudged) > 0 {
		return screen.Warn
	}
	for _, path := range f.Paths {
		if path.Outcome == tracer.Unknown || path.Outcome == tracer.Bypassed {
			style = screen.Warn
		} else if path.Outcome != tracer.Delivered {
			return screen.Bad
		}
	}
	return style
}

func (f *Flow) serviceLine() string {
	line := f.Service
	if f.Port != "" {
		line += ", port " + f.Port
	}
	if f.File != "" {
		line += ", defined in " + conditions.Place(f.File, f.Line)
	}
	return line
}

func (f *Flow) routeLine() string {
	var parts []string
	if f.Source.IsValid() {
		parts = append(parts, "source "+f.Source.String())
	}
	if r := f.Route; r.Via.IsValid() {
		parts = append(parts, "out of "+r.Interface+" via "+r.Via.String())
	} else if r.Interface != "" {
		parts = append(parts, "out of "+r.Interface)
	}
	if f.Route.Arrives != "" {
		parts = append(parts, "into this host's "+f.Route.Arrives)
	}
	if f.isTranslated() {
		parts = append(parts, "before DNAT")
	}
	return cmp.Or(strings.Join(parts, ", "), "none")
}

func (f *Flow) printPaths(p page) {
	if !f.isTranslated() {
		return
	}
	// What fails comes first, so that it is never among those left out.
	paths := slices.Clone(f.Paths)
	if len(paths) > shownItems+1 {
		rank := map[tracer.Outcome]int{tracer.Delivered: 1}
		slices.SortStableFunc(paths, func(a, b Path) int { return rank[a.Outcome] - rank[b.Outcome] })
		paths = paths[:shownItems]
	}
	table, label := p.Table(), "sent to"
	table.Indent = "  "
	for _, path := range paths {
		to, by, source := "no endpoint", "by "+path.Interface, "source kept"
		if path.Endpoint.IsValid() {
			to = path.Endpoint.String()
		}
		if path.Interface == tracer.Loopback {
			by = "this host"
		}
		if path.Masqueraded {
			source = "masqueraded to " + path.Source.String()
		}
		share := fmt.Sprintf("%4s", percent(path.Share))
		switch {
		case path.Interface == "":
			table.Row(label, to, share, screen.Bad.Of(path.Outcome))
		case path.Outcome != tracer.Delivered:
			table.Row(label, to, share, by, screen.Bad.Of(source))
		default:
			table.Row(label, to, share, by, source)
		}
		label = ""
	}
	table.Print()
	if more := len(f.Paths) - len(paths); more > 0 {
		p.say("", screen.Plain, fmt.Sprintf(andMore, more))
	}
}

func (f *Flow) sourceLines() (lines []string) {
	for _, path := range f.Paths {
		line := "kept: " + path.Why
		if path.Masqueraded {
			line = "masqueraded: " + path.Why
		}
		if path.Why != "" && (path.Endpoint.IsValid() || path.Masqueraded) && !slices.Contains(lines, line) {
			lines = append(lines, line)
		}
	}
	return lines
}

func (f *Flow) probeLines() []string {
	var tally []string
	for _, reply := range slices.Sorted(maps.Keys(f.Probe.Service)) {
		tally = append(tally, fmt.Sprintf("%d %s", f.Probe.Service[reply], reply))
	}
	lines := []string{f.Destination.String() + ": " + strings.Join(tally, ", ")}
	byReply := map[Reply][]string{}
	for _, e := range f.Probe.Endpoints {
		byReply[e.Reply] = append(byReply[e.Reply], e.Endpoint.String())
	}
	for _, reply := range slices.Sorted(maps.Keys(byReply)) {
		words := string(reply)
		if reply == ReplyBlocked {
			words = "blocked by this host's rules"
		}
		lines = append(lines, screen.Some(byReply[reply], 3)+" directly: "+words)
	}
	return lines
}
