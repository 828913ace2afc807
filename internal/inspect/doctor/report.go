package doctor

import (
	"fmt"

	"stillproxy/internal/cli/screen"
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
	Cause string `json:"cause"`
	// Fix is a shell command if Runnable, and else says what to do.
	Fix      string `json:"cure"`
	Runnable bool   `json:"runnable"`
	// Advice is what to know before or after the fix.
	Advice string `json:"advice,omitempty"`
}

// Note is worth knowing, and may well be meant.
type Note struct {
	Check   string `json:"check"`
	Message string `json:"message"`
	// The rest is as in a Finding, for a note that may need a fix.
	Fix      string `json:"cure,omitempty"`
	Runnable bool   `json:"runnable,omitempty"`
	Advice   string `json:"advice,omitempty"`
}

func printFix(out *screen.Screen, lead, text string, runnable bool, advice string) {
	if runnable {
		out.Line("  %s, run:\n    %s", lead, screen.Bold.Of(text))
	} else {
		out.Line("  %s, %s.", lead, text)
	}
	if advice != "" {
		out.Line("  %s", advice)
	}
}

// Print shows the first few findings and notes of each check. A command stands
// alone on its line, ready to be copied.
func (r *Report) Print(out *screen.Screen) {
	const shown = 5
	seen, hidden := map[string]int{}, 0
	for _, f := range r.Findings {
		if seen[f.Check]++; seen[f.Check] > shown {
			hidden++
			continue
		}
		out.Line("%s %s", screen.Bad.Of(f.Check+":"), f.Cause)
		printFix(out, "To fix it", f.Fix, f.Runnable, f.Advice)
		out.Line("")
	}
	clear(seen)
	for _, n := range r.Notes {
		if seen[n.Check]++; seen[n.Check] > shown {
			hidden++
			continue
		}
		out.Line("%s %s", screen.Warn.Of("note:"), n.Message)
		if n.Fix != "" {
			printFix(out, "If that matters", n.Fix, n.Runnable, n.Advice)
		}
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
