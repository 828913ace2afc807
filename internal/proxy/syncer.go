package proxy

import (
	"context"
	"errors"
	"slices"

	"stillproxy/internal/iptables"
	"stillproxy/route"
	"stillproxy/services"
)

// Syncer makes the kernel hold what is in force. It is for one goroutine.
type Syncer struct {
	runner   *iptables.Runner
	families [2]familySyncer

	site      *Site
	siteMoved bool
	// routed is the outcome of the last route.Set; routesDue asks for another.
	routed    route.Outcome
	routedFor []services.Family
	routesDue bool
}

// NewSyncer returns a Syncer. alive, which may be nil, is called often while it
// waits for a program that is within its time limit.
func NewSyncer(alive func()) *Syncer {
	s := &Syncer{runner: &iptables.Runner{Alive: alive}}
	for _, family := range services.Families() {
		s.families[family] = familySyncer{family: family, runner: s.runner}
	}
	return s
}

// KeepTotals makes syncs keep the connection counts of the chains that they rewrite.
func (s *Syncer) KeepTotals() *iptables.Totals {
	s.runner.Totals = iptables.NewTotals()
	return s.runner.Totals
}

// Close leaves the kernel as it is.
func (s *Syncer) Close() {
	for _, f := range s.families {
		if f.kernel != nil {
			f.kernel.Close()
		}
	}
}

// Outcome says what one sync did.
type Outcome struct {
	iptables.Written
	route.Outcome
	// RouteRepaired means that a route of ours had gone.
	RouteRepaired bool
	FlowsMoved    int
}

// HostChanged makes the next sync look at links, addresses and routes anew.
func (s *Syncer) HostChanged() { s.siteMoved = true }

// Site returns the host as the next sync will see it.
func (s *Syncer) Site(in Input) (*Site, error) {
	if s.site.suits(in) && !s.siteMoved {
		return s.site, nil
	}
	if s.site != nil && s.site.settings.FlannelEnv == in.Settings.FlannelEnv {
		in.LastFlannel = s.site.Flannel
	}
	site, err := Survey(in)
	if err != nil {
		return nil, err
	}
	s.site, s.siteMoved, s.routesDue = site, false, true
	return site, nil
}

// Touched reports, at almost no cost, whether someone else may have changed the rules.
func (s *Syncer) Touched() bool {
	return slices.ContainsFunc(s.families[:], func(f familySyncer) bool { return f.kernel != nil && f.kernel.Touched() })
}

// Depth says how far a sync trusts what it remembers of the kernel.
type Depth uint8

const (
	// Trust writes what has changed, and reads nothing.
	Trust Depth = iota
	// Check also reads the rules back if there is any way they could differ.
	Check
	// Verify reads them back in any case.
	Verify
)

// Sync writes the rules, then the routes, then moves the flows that the old
// rules sent elsewhere. A fault in one family does not hold up the other.
func (s *Syncer) Sync(ctx context.Context, in Input, depth Depth) (Outcome, error) {
	var out Outcome
	site, err := s.Site(in)
	if err == nil {
		err = site.Net.CheckRanges()
	}
	if err != nil {
		return out, err
	}
	s.runner.Rules = max(s.runner.Rules, ruleEstimate(in.Catalog))

	var errs []error
	var served []services.Family
	behind := false
	for _, family := range services.Families() {
		f := &s.families[family]
		errs = append(errs, f.syncRules(ctx, site, in, depth, &out.Written))
		if f.inKernel != nil && in.Needs(family) {
			served = append(served, family)
		}
		behind = behind || f.behind(in)
	}
	// While old rules stay, so do the routes that they need.
	if !behind {
		errs = append(errs, s.syncRoutes(in, served, &out))
	}
	for _, family := range services.Families() {
		moved, err := s.families[family].moveFlows()
		if out.FlowsMoved += moved; err != nil {
			out.Warnings = append(out.Warnings, "UDP clients may stay with a removed endpoint: "+err.Error())
		}
	}
	out.Warnings = slices.Concat(out.Warnings, site.Warnings, in.missingRanges())
	return out, errors.Join(errs...)
}

func (s *Syncer) syncRoutes(in Input, served []services.Family, out *Outcome) error {
	if !s.routesDue && !slices.Equal(served, s.routedFor) {
		s.HostChanged()
		if _, err := s.Site(in); err != nil {
			return err
		}
	}
	if !s.routesDue {
		out.Routes, out.Warnings = s.routed.Routes, slices.Clone(s.routed.Warnings)
		return nil
	}
	routed, err := s.site.Net.Set(served)
	out.Outcome = routed
	out.Warnings = slices.Clone(routed.Warnings)
	out.RouteRepaired = slices.ContainsFunc(routed.Added, func(r route.Route) bool {
		return slices.Contains(s.routedFor, services.FamilyOf(r.Range.Addr())) && slices.ContainsFunc(s.routed.Routes, func(had route.Route) bool { return had.String() == r.String() })
	})
	s.routesDue, s.siteMoved = false, err != nil
	if err == nil {
		s.routed, s.routedFor = routed, served
	}
	return err
}

func ruleEstimate(catalog *services.Catalog) int {
	n := 0
	for _, s := range catalog.Services() {
		n += len(s.Ports) * (3 + len(s.Endpoints) + len(s.ExternalIPs))
	}
	return n
}
