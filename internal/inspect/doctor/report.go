package doctor

import (
	"fmt"

	"stillproxy/internal/screen"
)

// Report is the outcome of all checks. Its JSON is a promise to scripts.
type Report struct {
	OK       bool      `json:"ok"`
	Findings []Finding `json:"findings"`
	Notes    []Note    `json:"notes"`
}

// Finding is something that is wrong.
type Finding struct {
	Check string `json:"check"`
	// Code is that of the problem or warning in status, or else the name of the check.
	Code  string `json:"code"`
	Cause string `json:"cause"`
	// Fix is a shell command if Runnable, and else says what to do.
	Fix      string `json:"cure"`
	Runnable bool   `json:"runnable"`
	// Advice is what to know before or after the fix.
	Advice string `json:"advice,omitempty"`
}

// Note is worth knowing, and may well be meant.
type Note struct {
	Check string `json:"check"`
	Code  string `json:"code"`
	Cause string `json:"message"`
	// The rest is as in a Finding, for a note that may need a fix.
	Fix      string `json:"cure,omitempty"`
	Runnable bool   `json:"runnable,omitempty"`
	Advice   string `json:"advice,omitempty"`
}

// Print shows the first few findings and notes of each check. A command stands
// alone on its line, ready to be copied.
func (r *Report) Print(out *screen.Screen) {
	const shown = 5
	seen, hidden := map[string]int{}, 0
	show := func(head screen.Span, lead string, f Finding) bool {
		if seen[f.Check]++; seen[f.Check] > shown {
			hidden++
			return false
		}
		if out.Line("%s %s", head, f.Cause); f.Runnable {
			out.Line("  %s, run:\n    %s", lead, screen.Bold.Of(f.Fix))
		} else if f.Fix != "" {
			out.Line("  %s, %s.", lead, f.Fix)
		}
		if f.Advice != "" {
			out.Line("  %s", f.Advice)
		}
		return true
	}
	for _, f := range r.Findings {
		if show(screen.Bad.Of(f.Check+":"), "To fix it", f) {
			out.Line("")
		}
	}
	clear(seen)
	for _, n := range r.Notes {
		show(screen.Warn.Of("note:"), "If that matters", Finding(n))
	}
	if len(r.Notes) > 0 {
		out.Line("")
	}
	summary := screen.Good.Of("no findings")
	if !r.OK {
		summary = screen.Bad.Of(screen.Count(len(r.Findings), "finding"))
	}
	var rest string
	if hidden > 0 {
		rest = fmt.Sprintf("; --json also lists the %d findings and notes that are left out here", hidden)
	}
	out.Line("%s in %d checks%s", summary, len(checks), rest)
}
