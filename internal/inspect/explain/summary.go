package explain

import (
	"fmt"
	"slices"
	"strings"

	"stillproxy/internal/cli/screen"
	"stillproxy/internal/inspect/tracer"
)

var outcomeWords = map[tracer.Outcome]string{
	tracer.Refused: "refused", tracer.Dropped: "dropped (a time-out)", tracer.Unreachable: "unreachable", tracer.Unanswered: "likely to time out",
	tracer.Untranslated: "not served", tracer.Bypassed: "not decided here", tracer.Unknown: "cannot be judged",
}

func (f *Flow) summary() string {
	var (
		parts     []string
		delivered []Path
		failures  []Path
		causes    = map[tracer.Outcome]map[string]bool{}
	)
	for _, path := range f.Paths {
		if causes[path.Outcome] == nil {
			causes[path.Outcome] = map[string]bool{}
		}
		causes[path.Outcome][path.Cause] = true
		i := slices.IndexFunc(failures, func(p Path) bool { return p.Outcome == path.Outcome })
		switch {
		case path.Outcome == tracer.Delivered:
			delivered = append(delivered, path)
		case i < 0:
			failures = append(failures, path)
		default:
			failures[i].Share += path.Share
		}
	}
	mixed := len(failures)+min(len(delivered), 1) > 1
	say := func(share float64, text string) {
		if mixed {
			text = percent(share) + " " + text
		}
		parts = append(parts, text)
	}
	if len(delivered) > 0 {
		share := 0.0
		for _, path := range delivered {
			share += path.Share
		}
		say(share, deliveredTo(delivered))
	}
	for _, path := range failures {
		separator := ": "
		if strings.HasPrefix(path.Cause, "by ") {
			separator = " "
		}
		if others := len(causes[path.Outcome]) - 1; others > 0 {
			path.Cause += " (and " + screen.Count(others, "other cause") + "; --json lists them all)"
		}
		say(path.Share, outcomeWords[path.Outcome]+separator+path.Cause)
	}
	summary := strings.Join(parts, "; ")
	if len(f.Unjudged) > 0 {
		return "cannot be judged; if no unknown rule matches: " + summary
	}
	return summary
}

func deliveredTo(paths []Path) string {
	paths = slices.CompactFunc(paths, func(a, b Path) bool { return a.Endpoint == b.Endpoint })
	switch path := paths[0]; {
	case len(paths) > 1:
		return fmt.Sprintf("sent to one of %d endpoints", len(paths))
	case path.Affinity:
		return "sent to " + path.Endpoint.String() + ", which session affinity binds this client to"
	case path.Endpoint.IsValid():
		return "sent to " + path.Endpoint.String()
	case path.Interface == tracer.Loopback:
		return "reaches a program on this host, untranslated: the host answers at this address itself"
	default:
		return "leaves by " + path.Interface + " untranslated: this host has no service there"
	}
}

func percent(share float64) string {
	if share >= 0.0995 {
		return fmt.Sprintf("%.0f%%", 100*share)
	}
	return fmt.Sprintf("%.2g%%", 100*share)
}
