package dns

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"time"

	"stillproxy/internal/conditions"
)

// fault is what is wrong with an upstream server, in the words of its warning.
type fault string

const (
	noFault fault = ""
	silent  fault = "does not answer"
	erring  fault = "answers only with errors"
	looping fault = "hands queries back to this one"
)

var upstreamFault = conditions.Define("dns-upstream", conditions.Note)

// reportUpstreams keeps the conditions current until the server closes. It looks
// once a second, as a fault also ends when resolv.conf changes or a penalty runs out.
func (s *Server) reportUpstreams(report conditions.Reporter) {
	defer report()
	for s.ctx.Err() == nil {
		report(s.upstreamConditions()...)
		sleep(s.ctx, time.Second)
	}
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}

// upstreamConditions says what is wrong with the upstream servers, once a client has needed them.
func (s *Server) upstreamConditions() (all []conditions.Condition) {
	if !s.upstreams.needed.Load() {
		return nil
	}
	faults := s.upstreams.faults(s.zone.Load())
	if len(faults) == 0 {
		return append(all, upstreamFault.New(
			"names outside the cluster do not resolve, as there is no DNS server to ask but this one: set upstream in [dns]"))
	}
	effect := "names outside the cluster do not resolve"
	if slices.Contains(slices.Collect(maps.Values(faults)), noFault) {
		effect = "the others are used instead"
	}
	for _, server := range slices.SortedFunc(maps.Keys(faults), netip.AddrPort.Compare) {
		if fault := faults[server]; fault != noFault {
			all = append(all, upstreamFault.New(
				"an upstream DNS server, %s, %s; %s: fix it, or set upstream in [dns] to another", server, fault, effect))
		}
	}
	return all
}
