package dataplane

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"

	"stillproxy/internal/dataplane/iptables"
	"stillproxy/route"
	"stillproxy/services"
)

// Syncer makes the kernel hold what is in force. It is for one goroutine.
type Syncer struct {
	runner   *iptables.Runner
	families [2]*familySyncer

	site      *Site
	siteMoved bool
	// routed is the outcome of the last route.Set; routesDue asks for another.
	routed    route.Outcome
	routedFor []services.Family
	routesDue bool
}

// Hooks tell a daemon what goes on beside its calls. Each may be nil.
type Hooks struct {
	// Alive is called often during a wait for a program that is within its time limit.
	Alive func()
	// Checked asks for a Sync, as the rules have been read back.
	Checked func()
	// Moved is told how many conntrack entries were deleted.
	Moved func(connections int)
}

// NewSyncer returns a Syncer that knows nothing of the kernel yet.
func NewSyncer(hooks Hooks) *Syncer {
	s := &Syncer{runner: &iptables.Runner{Alive: hooks.Alive, Checked: hooks.Checked}}
	for _, family := range services.Families() {
		s.families[family] = &familySyncer{family: family, runner: s.runner, sweeper: sweeper{family: family, report: hooks.Moved}}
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
	s.runner.Close()
}

// Outcome says what one sync did.
type Outcome struct {
	iptables.Written
	route.Outcome
	// RouteRepaired means that a route of ours had gone.
	RouteRepaired bool
	// Problems are what the operator must put right, though traffic goes on.
	Problems []string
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
	return slices.ContainsFunc(s.families[:], func(f *familySyncer) bool { return f.kernel != nil && f.kernel.Touched() })
}

// Checking reports whether the rules are being read back.
func (s *Syncer) Checking() bool {
	return slices.ContainsFunc(s.families[:], func(f *familySyncer) bool { return f.kernel != nil && f.kernel.Checking() })
}

// AwaitMoves waits until the syncs so far have moved their connections. Any
// goroutine may call it.
func (s *Syncer) AwaitMoves(ctx context.Context) {
	for _, f := range s.families {
		if done, _ := f.sweeper.state(); done != nil {
			select {
			case <-done:
			case <-ctx.Done():
			}
		}
	}
}

// MoveWarnings says why connections could not be moved.
func (s *Syncer) MoveWarnings() (warnings []string) {
	for _, f := range s.families {
		if _, err := f.sweeper.state(); err != nil {
			warnings = append(warnings, "clients may stay with a removed endpoint: "+err.Error())
		}
	}
	return slices.Compact(warnings)
}

// Served returns wanted, but with the cluster IPs that the kernel has rules for
// where a write has failed.
func (s *Syncer) Served(wanted *services.Catalog) *services.Catalog {
	held := [2]*services.Catalog{wanted, wanted}
	for family, f := range s.families {
		if f.failed {
			held[family] = f.catalog
		}
	}
	if held[0] == wanted && held[1] == wanted {
		return wanted
	}
	byName := map[services.Name]*services.Service{}
	for _, service := range wanted.Services() {
		if len(service.ClusterIPs) == 0 {
			byName[service.Name] = service
		}
	}
	for _, family := range services.Families() {
		for _, service := range held[family].Services() {
			if ip, served := service.ClusterIP(family); served {
				if other := byName[service.Name]; other != nil && len(other.ClusterIPs) > 0 {
					other.ClusterIPs = append(other.ClusterIPs, ip)
				} else {
					only := *service
					only.ClusterIPs, byName[service.Name] = []netip.Addr{ip}, &only
				}
			}
		}
	}
	return services.NewCatalog(slices.Collect(maps.Values(byName)), wanted.Cluster(), nil)
}

// Depth says how far a sync trusts what it remembers of the kernel.
type Depth uint8

const (
	// Trust writes what has changed, and reads nothing.
	Trust Depth = iota
	// Check also starts to read the rules back, if there is any way they could differ.
	Check
)

// Apply is one Sync that leaves no work behind.
func (s *Syncer) Apply(ctx context.Context, in Input) (Outcome, error) {
	out, err := s.Sync(ctx, in, Check)
	s.AwaitMoves(ctx)
	out.Warnings = append(out.Warnings, s.MoveWarnings()...)
	return out, err
}

// Sync writes the rules, then the routes, and starts to move the connections
// that the old rules sent elsewhere. An error in one family does not hold up the other.
func (s *Syncer) Sync(ctx context.Context, in Input, depth Depth) (Outcome, error) {
	var out Outcome
	site, err := s.Site(in)
	if err != nil {
		return out, err
	}
	s.runner.Rules = max(s.runner.Rules, ruleEstimate(in.Catalog))

	var errs []error
	var served []services.Family
	behind := false
	for _, family := range services.Families() {
		f := s.families[family]
		errs = append(errs, f.syncRules(ctx, site, in, depth, &out.Written))
		if f.inKernel != nil && in.Needs(family) {
			served = append(served, family)
		}
		behind = behind || f.behind(in)
		if f.kernel != nil && f.kernel.Unread() != nil {
			out.Problems = append(out.Problems, "cannot read the rules back, so changes by other programs are not repaired: "+f.kernel.Unread().Error())
		}
	}
	// While old rules stay, so do the routes that they need.
	if !behind {
		errs = append(errs, s.syncRoutes(in, served, &out))
	}
	for _, overlap := range site.Net.Overlaps() {
		if overlap.Routed {
			out.Warnings = append(out.Warnings, overlap.String())
		} else {
			out.Problems = append(out.Problems, overlap.String())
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
