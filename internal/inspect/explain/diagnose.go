package explain

import (
	"cmp"
	"fmt"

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
		name := fmt.Sprintf("%s (%s)", e.Endpoint, e.Reply)
		if e.Reply == ReplyRefused {
			refusing = append(refusing, name)
		} else if e.Reply.failed() || e.Reply == ReplySilent && direct[ReplyOK] > 0 {
			// Where one endpoint answers the query, silence is not this service's way.
			lost = append(lost, name)
			leak = cmp.Or(leak, f.leaks[e.Endpoint])
		}
	}
	dead, all := append(refusing, lost...), len(f.Probe.Endpoints)
	deadList := fmt.Sprintf("%d of %d endpoints asked directly fail: %s",
		len(dead), all-direct[ReplySkipped]-direct[ReplyBlocked], screen.Some(dead, 3))
	// ways counts the paths by outcome, and cut is why this host loses the replies of one.
	ways, cut := map[tracer.Outcome]int{}, ""
	for _, p := range f.Paths {
		ways[p.Outcome]++
		if p.Outcome == tracer.Unanswered {
			cut = cmp.Or(cut, p.Cause)
		}
	}
	var (
		answered  = through[ReplyOK] > 0
		failed    = through[ReplyRefused]+through[ReplyTimeout]+through[ReplyUnreachable] > 0
		silent    = through[ReplySilent] > 0
		allAnswer = all > 0 && direct[ReplyOK] == all
		certain   = len(f.Unjudged) == 0
		stopped   = certain && ways[tracer.Refused]+ways[tracer.Dropped]+ways[tracer.Unreachable]+ways[tracer.Untranslated] == len(f.Paths)
	)
	switch {
	case f.target.Protocol == services.SCTP:
		return "", "SCTP is not probed"
	case !answered && !failed && !silent:
		return "", "not probed, as the time for probes ran out"
	case !answered && (stopped || failed && !f.isTranslated() && ways[tracer.Unknown] == 0):
		if f.Service == "" && !stopped && through[ReplyRefused] > 0 {
			return FaultEndpoint, "the address refuses, and this host has no service there"
		} else if f.Service == "" && !stopped {
			return FaultPath, "the address does not answer, and this host has no service there"
		}
		return FaultService, "the service fails: this host gives the connection to no endpoint"
	case len(dead) > 0 && len(dead) == all && answered && !failed && !silent:
		return "", "the service answers, though no endpoint does when asked directly"
	case len(refusing) == 1 && len(lost) == 0:
		return FaultEndpoint, "the endpoint " + refusing[0] + " fails, also when asked directly"
	case len(refusing) > 0:
		return FaultEndpoint, deadList
	case leak != "":
		return FaultPath, "the path fails: the pod's address leaves by " + leak + " with no masquerading, and " + screen.Some(lost, 3) +
			` may have no route back to it: "stillproxy doctor" gives the fix`
	case certain && cut != "" && (failed || silent):
		return FaultPath, "the path fails on this host: " + cut
	case len(lost) > 0:
		return FaultPath, deadList + ", but nothing shows that the packet got there: " +
			`run "stillproxy doctor" here and on the endpoint's node, and "stillproxy trace" there`
	case (failed || silent) && allAnswer:
		text := "no connection through the service does"
		if answered {
			text = "only some connections through the service do"
		}
		if certain && ways[tracer.Delivered] == len(f.Paths) {
			text += ". This host sends them on: look at the far host's firewall, and at the reply's way back"
		}
		return FaultPath, "the path fails: every endpoint answers directly, but " + text
	case failed:
		return FaultPath, "the path fails, or an endpoint that gave no direct answer"
	case silent || direct[ReplySilent] > 0:
		return "", "nothing is known to fail, but UDP silence proves nothing: a sound server may not answer"
	case allAnswer:
		return "", "the service and every endpoint answer"
	case all > 0:
		return "", "the service answers; " + screen.Count(all-direct[ReplyOK], "endpoint") + " not asked directly"
	}
	return "", "the address answers"
}
