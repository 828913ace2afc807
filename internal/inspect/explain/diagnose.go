package explain

import (
	"fmt"
	"slices"

	"stillproxy/internal/cli/screen"
	"stillproxy/services"
)

// Fault is the part that a probe found broken.
type Fault string

// The faults.
const (
	// FaultService means that this host gives the flow to no endpoint.
	FaultService Fault = "service"
	// FaultEndpoint means that an endpoint fails when asked directly too.
	FaultEndpoint Fault = "endpoint"
	// FaultPath means that endpoints answer directly, and not through the service.
	FaultPath Fault = "path"
)

// diagnose sets the replies through the service against the direct ones.
func (f *Flow) diagnose() (Fault, string) {
	through, direct := f.Probe.Service, map[Reply]int{}
	for _, e := range f.Probe.Endpoints {
		direct[e.Reply]++
	}
	var dead []string
	for _, e := range f.Probe.Endpoints {
		// Where one endpoint answers the query, silence is not this service's way.
		if e.Reply.failed() || e.Reply == ReplySilent && direct[ReplyOK] > 0 {
			dead = append(dead, fmt.Sprintf("%s (%s)", e.Endpoint, e.Reply))
		}
	}
	var (
		answered  = through[ReplyOK] > 0
		failed    = through[ReplyRefused]+through[ReplyTimeout]+through[ReplyUnreachable] > 0
		silent    = through[ReplySilent] > 0
		allAnswer = direct[ReplyOK] > 0 && direct[ReplyOK] == len(f.Probe.Endpoints)
		stopped   = len(f.Unjudged) == 0 && !slices.ContainsFunc(f.Paths, func(p Path) bool {
			return !slices.Contains([]Outcome{Refused, Dropped, Unreachable, Untranslated}, p.Outcome)
		})
	)
	switch {
	case f.target.Protocol == services.SCTP:
		return "", "SCTP is not probed"
	case !answered && !failed && !silent:
		return "", "not probed, as the time for probes ran out"
	case !answered && (stopped || failed && !f.isTranslated()):
		if f.Service == "" && !stopped {
			return FaultEndpoint, "the address does not answer, and this host has no service there"
		}
		return FaultService, "the service fails: this host gives the connection to no endpoint"
	case len(dead) > 0 && len(dead) == len(f.Probe.Endpoints) && answered && !failed && !silent:
		return "", "the service answers, though no endpoint does when asked directly"
	case len(dead) == 1:
		return FaultEndpoint, "the endpoint " + dead[0] + " fails, also when asked directly"
	case len(dead) > 1:
		asked := len(f.Probe.Endpoints) - direct[ReplySkipped] - direct[ReplyBlocked]
		return FaultEndpoint, fmt.Sprintf("%d of %d endpoints asked directly fail: %s", len(dead), asked, screen.Some(dead, 3))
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
	if len(f.Unjudged) == 0 && !slices.ContainsFunc(f.Paths, func(p Path) bool { return p.Outcome != Delivered }) {
		text += ". This host sends them on: look at the far host's firewall, and at the answer's way back"
	}
	return text
}
