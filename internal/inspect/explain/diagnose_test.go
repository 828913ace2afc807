package explain

import (
	"net/netip"
	"strings"
	"testing"

	"stillproxy/internal/inspect/tracer"
)

func TestDiagnosis(t *testing.T) {
	for name, c := range map[string]struct {
		rules   tracer.Outcome
		through map[Reply]int
		direct  []Reply
		fault   Fault
		says    string
	}{
		"a name server is silent, and its peer answers": {
			tracer.Delivered, map[Reply]int{ReplyOK: 8, ReplySilent: 8}, []Reply{ReplyOK, ReplySilent}, FaultPath, "10.0.0.1:80 (silent)",
		},
		"the ICMP rate limit swallows the direct refusal": {
			tracer.Delivered, map[Reply]int{ReplyOK: 8, ReplyRefused: 1, ReplySilent: 7}, []Reply{ReplyOK, ReplySilent}, FaultPath, "10.0.0.1:80 (silent)",
		},
		"only a refusal shows that the packet got there": {
			tracer.Delivered, map[Reply]int{ReplyRefused: 8, ReplyTimeout: 8}, []Reply{ReplyTimeout, ReplyRefused}, FaultEndpoint, "10.0.0.1:80 (refused)",
		},
		"a time-out shows nothing of the endpoint": {
			tracer.Delivered, map[Reply]int{ReplyTimeout: 1}, []Reply{ReplyTimeout}, FaultPath, "nothing shows that the packet got there",
		},
		"all are silent": {
			tracer.Delivered, map[Reply]int{ReplySilent: 16}, []Reply{ReplySilent, ReplySilent}, "", "proves nothing",
		},
		"this host drops it after translation": {
			tracer.Dropped, map[Reply]int{ReplyTimeout: 16}, []Reply{ReplyBlocked, ReplyBlocked}, FaultService, "this host",
		},
		"this host has no route to the endpoint": {
			tracer.Unreachable, map[Reply]int{ReplyUnreachable: 1}, []Reply{ReplyUnreachable}, FaultService, "this host",
		},
		"only the way through the service fails": {
			tracer.Delivered, map[Reply]int{ReplyTimeout: 1}, []Reply{ReplyOK}, FaultPath, "far host",
		},
	} {
		f := &Flow{Probe: &Probe{Service: c.through}}
		for i, reply := range c.direct {
			endpoint := netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 0, 0, byte(i)}), 80)
			f.Paths = append(f.Paths, Path{Outcome: c.rules, Endpoint: endpoint})
			f.Probe.Endpoints = append(f.Probe.Endpoints, EndpointProbe{endpoint, reply})
		}
		if fault, finding := f.diagnose(); fault != c.fault || !strings.Contains(finding, c.says) {
			t.Errorf("%s: got %q (%s), want %q (%s)", name, fault, finding, c.fault, c.says)
		}
	}
}

func TestSummaryGivesNoCauseAnothersShare(t *testing.T) {
	f := &Flow{Paths: []Path{
		{Share: 0.25, Outcome: tracer.Dropped, Cause: "by A"}, {Share: 0.5, Outcome: tracer.Dropped, Cause: "by B"}, {Share: 0.25, Outcome: tracer.Dropped, Cause: "by B"},
	}}
	if got, want := f.summary(), "dropped (a time-out) by A (and 1 other cause; --json lists them all)"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
