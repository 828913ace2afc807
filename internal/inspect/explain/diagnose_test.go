package explain

import (
	"net/netip"
	"strings"
	"testing"
)

func TestDiagnosis(t *testing.T) {
	for name, c := range map[string]struct {
		rules   Outcome
		through map[Reply]int
		direct  []Reply
		fault   Fault
		says    string
	}{
		"a name server is silent, and its peer answers": {
			Delivered, map[Reply]int{ReplyOK: 8, ReplySilent: 8}, []Reply{ReplyOK, ReplySilent}, FaultEndpoint, "10.0.0.1:80 (silent)",
		},
		"the ICMP rate limit swallows the direct refusal": {
			Delivered, map[Reply]int{ReplyOK: 8, ReplyRefused: 1, ReplySilent: 7}, []Reply{ReplyOK, ReplySilent}, FaultEndpoint, "10.0.0.1:80 (silent)",
		},
		"all are silent": {
			Delivered, map[Reply]int{ReplySilent: 16}, []Reply{ReplySilent, ReplySilent}, "", "proves nothing",
		},
		"this host drops it after translation": {
			Dropped, map[Reply]int{ReplyTimeout: 16}, []Reply{ReplyBlocked, ReplyBlocked}, FaultService, "this host",
		},
		"this host has no route to the endpoint": {
			Unreachable, map[Reply]int{ReplyUnreachable: 1}, []Reply{ReplyUnreachable}, FaultService, "this host",
		},
		"only the way through the service fails": {
			Delivered, map[Reply]int{ReplyTimeout: 1}, []Reply{ReplyOK}, FaultPath, "far host",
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

func TestVerdictGivesNoCauseAnothersShare(t *testing.T) {
	f := &Flow{Paths: []Path{
		{Share: 0.25, Outcome: Dropped, Cause: "by A"}, {Share: 0.5, Outcome: Dropped, Cause: "by B"}, {Share: 0.25, Outcome: Dropped, Cause: "by B"},
	}}
	if got, want := f.verdict(), "dropped (a time-out) by A (and 1 other cause; --json lists them all)"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
