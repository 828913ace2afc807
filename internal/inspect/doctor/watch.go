package doctor

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/plan"
	"stillproxy/internal/source"
	"stillproxy/services"
)

// A watchedCheck is one that the daemon runs too. It sends no packet, and each
// of its findings is certain to lose connections to services.
type watchedCheck struct {
	code conditions.Code
	run  func(*exam)
	// covers picks the stops that it reports. It is nil for a check that reads no rules.
	covers func(stop) bool
}

func watch(code conditions.Code, run func(*exam), covers func(stop) bool) watchedCheck {
	return watchedCheck{conditions.Define(code, conditions.LosesTraffic), run, covers}
}

func watchRules(code conditions.Code, in func(*tracer.Table) bool, remark string) watchedCheck {
	return watch(code, func(e *exam) { e.reportRules(in, remark) }, func(s stop) bool { return s.rule != nil && in(s.rule.Chain.Table) })
}

var watched = []watchedCheck{
	watch("endpoint-route", checkEndpointRoutes, nil),
	watch("next-hop", checkNextHops, nil),
	watch("path", checkPaths, func(s stop) bool { return s.rule == nil }),
	watchRules("firewall", inOurVariant, ""),
	watchRules("other-backend", func(t *tracer.Table) bool { return t.Other }, bothVariantsRun),
	watchRules("nftables", (*tracer.Table).Native, despiteOtherTables),
}

// Watched reports whether a code is that of a check which the daemon runs too.
func Watched(code conditions.Code) bool {
	return slices.ContainsFunc(watched, func(c watchedCheck) bool { return c.code == code })
}

// Outages returns the findings that are certain to lose connections, for the daemon.
// ofRules needs withRules, which reads everyone's rules and costs far more.
func Outages(
	ctx context.Context, host *dataplane.Host, in dataplane.Input, options source.Options, withRules bool,
) (ofRoutes, ofRules []conditions.Condition, unread error) {
	ctx, release := context.WithCancel(ctx)
	defer release()
	subject := Subject{Input: in, Known: true, Options: options, Daemon: &control.Report{}}
	for family, read := range tracer.NewKernel(ctx) {
		if withRules && in.Needs(services.Family(family)) {
			subject.Kernel[family] = read
		}
	}
	e := gather(ctx, host, subject)
	e.watching = true
	open := e.walked().open
	certain := slices.DeleteFunc(e.walked().stops, func(s stop) bool { return !e.losesConnections(s) })
	for _, check := range watched {
		list, stops := &ofRoutes, []stop(nil)
		if check.covers != nil {
			list, stops = &ofRules, slices.DeleteFunc(slices.Clone(certain), func(s stop) bool { return !check.covers(s) })
		}
		before := len(e.report.Findings)
		e.check, e.walked = string(check.code), func() walked { return walked{stops: stops} }
		check.run(e)
		for _, f := range e.report.Findings[before:] {
			c := check.code.New("%s: %s", f.Cause, f.Fix)
			if f.Runnable {
				c.Message, c.Fix = f.Cause+`: "stillproxy doctor" gives the fix`, f.Fix
			}
			c.At = e.dialled(stops)
			c.Shut = e.dialled(slices.DeleteFunc(slices.Clone(stops), func(s stop) bool { return open[s.To.Addr()] }))
			*list = append(*list, c)
		}
	}
	return ofRoutes, ofRules, errors.Join(e.rules[services.IPv4].err, e.rules[services.IPv6].err)
}

// losesConnections tells an outage from what may be meant, or may never be used.
func (e *exam) losesConnections(s stop) bool {
	switch {
	case !s.matters() || s.singlesOut():
		return false
	case s.rule == nil && (s.way.Misroute == nil || e.host.Hop(s.way.To.Addr()).Link == nil):
		// A bridge's options are warnings of the daemon's, and an endpoint with no route has its own check.
		return false
	case s.kind != toService:
		// Of the rest, only the overlay's own packets are sure to be sent.
		return s.kind == toLocalPod || s.OneWay
	case !e.fromOutside(s) || services.InSorted(e.Floating, s.To.Addr()):
		return true
	}
	// A firewall may well keep outsiders from a port, and a second LAN may have no clients.
	// But one that means to stops their requests, not the replies.
	blanket := s.rule == nil || s.rule.Text == "" || s.rule.Chain.Base && s.rule.Unconditional()
	return (blanket || s.way.Reply) && s.Client.Link == e.wayOut(services.FamilyOf(s.To.Addr())).Device
}

func (e *exam) fromOutside(s stop) bool {
	return s.Client.Forwarded() && !e.host.IsPod(s.Client.Source)
}

// singlesOut reports whether the rule, or a jump on the way to it, names the very client or
// endpoint. That is how a network policy looks, whoever wrote it.
func (s stop) singlesOut() bool {
	rules := []*tracer.Rule{s.rule}
	for step := s.way.Trail; step != nil; step = step.Previous {
		if last := rules[len(rules)-1]; last != nil && step.Chain == last.Chain {
			rules = append(rules, step.By)
		}
	}
	var ends []netip.Addr
	if s.Client.Forwarded() {
		ends = append(ends, s.Client.Source)
	}
	if s.way.Translated() || s.Direct {
		ends = append(ends, s.way.To.Addr())
	}
	namesAnEnd := func(word string) bool {
		addr, _ := netip.ParseAddr(strings.TrimSuffix(strings.TrimSuffix(word, "/32"), "/128"))
		return slices.Contains(ends, addr)
	}
	return slices.ContainsFunc(rules, func(r *tracer.Rule) bool {
		return r.Foreign() && slices.ContainsFunc(strings.Fields(r.Text), namesAnEnd)
	})
}

// dialled lists the service addresses that the stops concern, for a Condition's At. A floating
// address counts only for outside clients, since moving it helps no others.
func (e *exam) dialled(stops []stop) string {
	var words []string
	for _, s := range stops {
		if s.OneWay {
			return "" // The overlay carries them all.
		}
		if !services.InSorted(e.Floating, s.To.Addr()) || e.fromOutside(s) {
			words = append(words, s.To.Addr().String())
		}
	}
	slices.Sort(words)
	return strings.Join(slices.Compact(words), ", ")
}

// inUse returns the endpoints that this node needs a way to. One that fails the service's
// own health check is not needed, but one that only real traffic took out has lost connections.
func (e *exam) inUse(s *services.Service) []*services.Endpoint {
	if !s.Proxied() {
		return nil
	}
	var failing services.ProbeSet
	if s.HealthCheck != nil && !s.AllFail(e.Failing[s.Name]) {
		failing = e.Failing[s.Name]
	}
	return plan.InUse(s, failing, &e.host.Locality)
}
