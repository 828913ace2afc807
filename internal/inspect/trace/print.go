package trace

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"stillproxy/internal/screen"
)

// Print shows each connection. Those that differ only in their source ports are shown once.
func (r *Report) Print(s *screen.Screen) {
	alike := map[string][]*Connection{}
	var order []string
	for _, c := range r.Connections {
		key := fmt.Sprint(c.Protocol, c.Request.From.Addr(), c.Request.To, c.lines(false))
		if alike[key] = append(alike[key], c); len(alike[key]) == 1 {
			order = append(order, key)
		}
	}
	styles := map[Outcome]screen.Style{Answered: screen.Good, Refused: screen.Warn, Unanswered: screen.Warn, Dropped: screen.Bad}
	for _, key := range order {
		c, more := alike[key][0], ""
		if n := len(alike[key]) - 1; n > 0 {
			more = fmt.Sprintf(" (and %d more like it)", n)
		}
		s.Line("%s %s %s → %s: %s%s", c.Time.Format("15:04:05"), c.Protocol, c.Request.From, c.Request.To, styles[c.Outcome].Of(c.Outcome), more)
		for _, line := range c.lines(true) {
			s.Line("  %-11s %s", line[0], line[1])
		}
		s.Line("")
	}
	for _, counter := range r.Links {
		s.Line("link: %s", counter)
	}
	for _, note := range r.Notes {
		s.Line("note: %s", note)
	}
	var counts []string
	for _, outcome := range []Outcome{Answered, Refused, Unanswered, Dropped} {
		if n := r.Count(outcome); n > 0 {
			counts = append(counts, fmt.Sprint(n, " ", outcome))
		}
	}
	if len(counts) == 0 {
		s.Line("%s", screen.Bad.Of("no packet was seen: connect while the trace runs, or trace on the client's node"))
	} else {
		s.Line("%s: %s", screen.Count(len(r.Connections), "connection"), strings.Join(counts, ", "))
	}
}

// lines returns labels and texts; with detail, also what differs from one connection to the next.
func (c *Connection) lines(detail bool) (lines [][2]string) {
	add := func(label, format string, args ...any) {
		lines = append(lines, [2]string{label, fmt.Sprintf(format, args...)})
	}
	addCounters := func(counters []Counter) {
		for _, counter := range counters {
			add("", "%s", counter)
		}
	}
	addDrop := func(leg *Leg) {
		d := leg.Drop
		add("dropped", "%s", d.cause())
		for _, rule := range d.rules() {
			if len(d.Suspects) > 1 {
				add("", "%s", rule)
			}
			if rule.Text != "" {
				add("", "%s", rule.Text)
			}
		}
		addCounters(d.Counters)
		if detail && d.Packets < leg.Packets {
			add("", "%d of %d traced packets", d.Packets, leg.Packets)
		}
	}
	request := c.Request
	add("in", "%s", cmp.Or(request.In, "from this host"))
	if request.TranslatedTo.IsValid() {
		add("destination", "translated to %s", request.TranslatedTo)
	}
	if from := request.TranslatedFrom; from.IsValid() && detail {
		add("source", "translated to %s", from)
	} else if from.IsValid() {
		add("source", "%s", netip.AddrPortFrom(from.Addr(), 0))
	}
	switch {
	case request.Drop == nil:
		add("out", "%s", cmp.Or(request.Out, "to this host"))
	case request.Out != "":
		add("routed", "to %s", request.Out)
		fallthrough
	default:
		addDrop(request)
	}
	if reply := c.Reply; reply != nil {
		way := []string{"", "from this host", "to this host"}
		if c.Outcome == Refused {
			way[0] = c.Refusal
		}
		if reply.In != "" {
			way[1] = "in " + reply.In
		}
		if reply.Drop != nil {
			way[2] = ""
		} else if reply.Out != "" {
			way[2] = "out " + reply.Out
		}
		add("reply", "%s", strings.Join(slices.DeleteFunc(way, func(s string) bool { return s == "" }), ", "))
		if reply.Drop != nil {
			addDrop(reply)
		}
		if c.Refusal != "" && c.Outcome != Refused {
			add("also", "%s", c.Refusal)
		}
	} else if c.Outcome != Dropped {
		add("reply", "%s", cmp.Or(c.Refusal, "none"))
	}
	addCounters(c.Counters)
	if c.Hint != "" {
		add("", "%s", c.Hint)
	}
	return lines
}

func (c Counter) String() string { return fmt.Sprintf("%s rose by %d: %s", c.Name, c.Rise, c.Meaning) }

// rules returns those that are worth a line each.
func (d *Drop) rules() []*Rule {
	if d.Rule != nil {
		return []*Rule{d.Rule}
	}
	return d.Suspects[:min(len(d.Suspects), 5)]
}

func (d *Drop) cause() string {
	switch {
	case d.Rule != nil:
		return fmt.Sprint("by ", d.Rule)
	case len(d.Suspects) == 1:
		return fmt.Sprintf("by %s, going by its counter", d.Suspects[0])
	case len(d.Suspects) > 1:
		return fmt.Sprintf("in iptables-legacy's %s, by one of %d rules whose counters rose:", d.Where, len(d.Suspects))
	case len(d.Counters) > 0:
		return fmt.Sprintf("in %s, by no rule", d.Where)
	}
	return fmt.Sprintf("in %s, by no rule that gives trace events, and no counter rose", d.Where)
}

func (c *Connection) drop() (d *Drop, of string) {
	if c.Request.Drop == nil && c.Reply != nil {
		return c.Reply.Drop, "the reply"
	}
	return c.Request.Drop, "the request"
}

// Cause says in one line what dropped a packet of the connection, if a known rule or counter did.
func (c *Connection) Cause() string {
	d, what := c.drop()
	if d == nil || len(d.rules())+len(d.Counters) == 0 {
		return ""
	}
	parts := []string{what + " was dropped " + strings.TrimSuffix(d.cause(), ":")}
	for _, rule := range d.rules() {
		if rule.Text != "" || len(d.Suspects) > 1 {
			parts = append(parts, cmp.Or(rule.Text, rule.String()))
		}
	}
	return strings.Join(append(parts, screen.Texts(d.Counters)...), ": ")
}
