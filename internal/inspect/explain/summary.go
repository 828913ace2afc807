package explain

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/screen"
)

var outcomeWords = map[tracer.Outcome]string{
	tracer.Refused: "refused", tracer.Dropped: "dropped (a time-out)", tracer.Unreachable: "unreachable", tracer.Unanswered: "likely to time out",
	tracer.Untranslated: "not served", tracer.Bypassed: "not decided here", tracer.Unknown: "cannot be judged",
}

func (f *Flow) summary() string {
	var parts []string
	paths := map[tracer.Outcome][]Path{}
	for _, path := range f.Paths {
		paths[path.Outcome] = append(paths[path.Outcome], path)
	}
	for _, outcome := range slices.Sorted(maps.Keys(paths)) {
		share, causes, cause := 0.0, map[string]bool{}, paths[outcome][0].Cause
		for _, path := range paths[outcome] {
			share, causes[path.Cause] = share+path.Share, true
		}
		text := outcomeWords[outcome] + ": " + cause
		if strings.HasPrefix(cause, "by ") {
			text = outcomeWords[outcome] + " " + cause
		}
		if outcome == tracer.Delivered {
			text = deliveredTo(paths[outcome])
		} else if len(causes) > 1 {
			text += " (and " + screen.Count(len(causes)-1, "other cause") + "; --json lists them all)"
		}
		if len(paths) > 1 {
			text = percent(share) + " " + text
		}
		parts = append(parts, text)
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
	case path.Hashed:
		return "sent to " + path.Endpoint.String() + `, which balance = "source" gives this client`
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
