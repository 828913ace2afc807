package explain

import (
	"cmp"
	"fmt"
	"slices"

	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/screen"
	"stillproxy/services"
)

// Fault is the part that a probe found broken.
type Fault string

// The faults.
const (
	// FaultService means that this host gives the connection to no endpoint.
	FaultService Fault = "service"
	// FaultEndpoint means that an endpoint refuses when asked directly too, so the packet got there.
	FaultEndpoint Fault = "endpoint"
	// FaultPath means that packets are lost, and nothing shows that an endpoint is to blame.
	FaultPath Fault = "path"
)

// diagnose sets the replies through the service against the direct ones.
func (f *Flow) diagnose() (Fault, string) {
	through, direct := f.Probe.Service, map[Reply]int{}
	for _, e := range f.Probe.Endpoints {
		direct[e.Reply]++
	}
	var refusing, lost []string
	leak := ""
	for _, e := range f.Probe.Endpoints {
		// Where one endpoint answers the query, silence is not this service's way.
		if name := fmt.Sprintf("%s (%s)", e.Endpoint, e.Reply); e.Reply == ReplyRefused {
			refusing = append(refusing, name)
		} else if e.Reply.failed() || e.Reply == ReplySilent && direct[ReplyOK] > 0 {
			lost, leak = append(lost, name), cmp.Or(leak, f.leaks[e.Endpoint])
		}
	}
	dead, asked := append(refusing, lost...), len(f.Probe.Endpoints)-direct[ReplySkipped]-direct[ReplyBlocked]
	var (
		answered  = through[ReplyOK] > 0
		failed    = through[ReplyRefused]+through[ReplyTimeout]+through[ReplyUnreachable] > 0
		silent    = through[ReplySilent] > 0
		allAnswer = direct[ReplyOK] > 0 && direct[ReplyOK] == len(f.Probe.Endpoints)
		cut       = slices.IndexFunc(f.Paths, func(p Path) bool { return p.Outcome == tracer.Unanswered && p.Cause != "" && len(f.Unjudged) == 0 })
		unknown   = slices.ContainsFunc(f.Paths, func(p Path) bool { return p.Outcome == tracer.Unknown })
		stopped   = len(f.Unjudged) == 0 && !slices.ContainsFunc(f.Paths, func(p Path) bool {
			return !slices.Contains([]tracer.Outcome{tracer.Refused, tracer.Dropped, tracer.Unreachable, tracer.Untranslated}, p.Outcome)
		})
	)
	switch {
	case f.target.Protocol == services.SCTP:
		return "", "SCTP is not probed"
	case !answered && !failed && !silent:
		return "", "not probed, as the time for probes ran out"
	case !answered && (stopped || failed && !f.isTranslated() && !unknown):
		if f.Service == "" && !stopped && through[ReplyRefused] > 0 {
			return FaultEndpoint, "the address refuses, and this host has no service there"
		} else if f.Service == "" && !stopped {
			return FaultPath, "the address does not answer, and this host has no service there"
		}
		return FaultService, "the service fails: this host gives the connection to no endpoint"
	case len(dead) > 0 && len(dead) == len(f.Probe.Endpoints) && answered && !failed && !silent:
		return "", "the service answers, though no endpoint does when asked directly"
	case len(refusing) == 1 && len(lost) == 0:
		return FaultEndpoint, "the endpoint " + refusing[0] + " fails, also when asked directly"
	case len(refusing) > 0:
		return FaultEndpoint, fmt.Sprintf("%d of %d endpoints asked directly fail: %s", len(dead), asked, screen.Some(dead, 3))
	case leak != "":
		return FaultPath, "the path fails: the pod's address leaves by " + leak + " with no masquerading, and " + screen.Some(lost, 3) +
			` may have no route back to it: "stillproxy doctor" gives the fix`
	case cut >= 0 && (failed || silent):
		return FaultPath, "the path fails on this host: " + f.Paths[cut].Cause
	case len(lost) > 0:
		return FaultPath, fmt.Sprintf("%d of %d endpoints asked directly fail: %s, but nothing shows that the packet got there: "+
			`run "stillproxy doctor" here and on the endpoint's node, and "stillproxy trace" there`, len(lost), asked, screen.Some(lost, 3))
	case (failed || silent) && allAnswer:
		return FaultPath, "the path fails: every endpoint answers directly, but " + f.pathFault(answered)
	case failed:
		return FaultPath, "the path fails, or an endpoint that gave no direct answer"
	case silent || direct[ReplySilent] > 0:
		return "", "nothing is known to fail, but UDP silence proves nothing: a sound server may not answer"
	case allAnswer:
		return "", "the service and every endpoint answer"
	case len(f.Probe.Endpoints) > 0:
		return "", fmt.Sprintf("the service answers; %s not asked directly", screen.Count(len(f.Probe.Endpoints)-direct[ReplyOK], "endpoint"))
	}
	return "", "the address answers"
}

func (f *Flow) pathFault(someAnswered bool) string {
	text := "no connection through the service does"
	if someAnswered {
		text = "only some connections through the service do"
	}
	if len(f.Unjudged) == 0 && !slices.ContainsFunc(f.Paths, func(p Path) bool { return p.Outcome != tracer.Delivered }) {
		text += ". This host sends them on: look at the far host's firewall, and at the reply's way back"
	}
	return text
}
