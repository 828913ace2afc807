package dataplane

import (
	"context"
	"errors"
	"slices"

	"stillproxy/internal/config"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/route"
	"stillproxy/services"
)

// Syncer makes the kernel hold the active configuration. It is for one goroutine.
type Syncer struct {
	system   System
	mode     config.ProxyMode
	families [2]*familySyncer
	cutOff   cutOff

	host      *Host
	surveyed  Input // what host was surveyed for
	hostMoved bool
	// routed is the outcome of the last route.Set; routesDue asks for another.
	routed    route.Outcome
	routedFor []services.Family
	routesDue bool
}

// NewSyncer returns a Syncer that knows nothing of the kernel yet. moved, which
// may be nil, is told how many conntrack entries were deleted.
func NewSyncer(system System, moved func(connections int)) *Syncer {
	s := &Syncer{system: system}
	for _, family := range services.Families() {
		remove := func(stale func(services.Flow) bool) (int, error) { return system.DeleteConnections(family, stale) }
		s.families[family] = &familySyncer{family: family, sweeper: sweeper{remove: remove, report: moved}}
	}
	return s
}

// Close leaves the kernel as it is.
func (s *Syncer) Close() {
	for _, f := range s.families {
		if f.backend != nil {
			f.backend.Close()
		}
	}
	s.system.Close()
}

// Outcome says what one sync did.
type Outcome struct {
	backend.Written
	route.Outcome
	// RouteRepaired means that a route of ours had gone.
	RouteRepaired bool
	// Problems are what the operator must put right, though traffic goes on.
	Problems []string
}

// HostChanged makes the next sync look at links, addresses and routes again.
func (s *Syncer) HostChanged() { s.hostMoved = true }

// Host returns the host as the next sync will see it.
func (s *Syncer) Host(in Input) (*Host, error) {
	was := s.surveyed
	if s.host != nil && !s.hostMoved && was.Settings == in.Settings && s.host.node == in.node() && slices.Equal(was.ServiceRanges, in.ServiceRanges) {
		return s.host, nil
	}
	if s.host != nil && was.Settings.FlannelEnv == in.Settings.FlannelEnv {
		in.LastFlannel = s.host.Flannel
	}
	host, err := s.system.Survey(in)
	if err != nil {
		return nil, err
	}
	s.host, s.hostMoved, s.routesDue = host, false, true
	s.surveyed = Input{Settings: in.Settings, ServiceRanges: in.ServiceRanges}
	return host, nil
}

// Touched reports, at almost no cost, whether someone else may have changed the rules.
func (s *Syncer) Touched() bool {
	return slices.ContainsFunc(s.families[:], func(f *familySyncer) bool { return f.rules == inUse && f.backend.Drifted() })
}

// Checking reports whether the rules are being read back.
func (s *Syncer) Checking() bool {
	return slices.ContainsFunc(s.families[:], func(f *familySyncer) bool { return f.rules == inUse && f.backend.Checking() })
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
	host, err := s.Host(in)
	if err != nil {
		return out, err
	}
	if mode := in.Settings.ProxyMode; mode != s.mode || s.families[0].backend == nil {
		s.mode = mode
		for _, f := range s.families {
			f.use(s.system.Backend(mode, f.family))
		}
	}
	var errs []error
	var served []services.Family
	behind := false
	for _, family := range services.Families() {
		f := s.families[family]
		written, err := f.syncRules(ctx, host, in, depth)
		out.Add(written)
		errs = append(errs, err)
		if f.inKernel != nil && in.Needs(family) {
			served = append(served, family)
		}
		behind = behind || f.behind(in)
		out.Problems = append(out.Problems, f.backend.Problems()...)
	}
	out.Problems = slices.Concat(out.Problems, s.cutOff.follow(host, in.Catalog))
	// While old rules stay, so do the routes that they need.
	if !behind {
		errs = append(errs, s.syncRoutes(in, served, &out))
	}
	for _, overlap := range host.Net.Overlaps() {
		if overlap.Routed {
			out.Warnings = append(out.Warnings, overlap.String())
		} else {
			out.Problems = append(out.Problems, overlap.String())
		}
	}
	out.Warnings = slices.Concat(out.Warnings, host.Warnings, in.missingRanges())
	// Both families often fail alike.
	errs = slices.CompactFunc(errs, func(a, b error) bool { return a != nil && b != nil && a.Error() == b.Error() })
	return out, errors.Join(errs...)
}

func (s *Syncer) syncRoutes(in Input, served []services.Family, out *Outcome) error {
	if !s.routesDue && !slices.Equal(served, s.routedFor) {
		s.HostChanged()
		if _, err := s.Host(in); err != nil {
			return err
		}
	}
	if !s.routesDue {
		out.Routes, out.Warnings = s.routed.Routes, slices.Clone(s.routed.Warnings)
		return nil
	}
	routed, err := s.system.SetRoutes(s.host, served)
	out.Outcome = routed
	out.Warnings = slices.Clone(routed.Warnings)
	out.RouteRepaired = slices.ContainsFunc(routed.Added, func(r route.Route) bool {
		return slices.Contains(s.routedFor, services.FamilyOf(r.Range.Addr())) && slices.ContainsFunc(s.routed.Routes, func(had route.Route) bool { return had.String() == r.String() })
	})
	s.routesDue, s.hostMoved = false, err != nil
	if err == nil {
		s.routed, s.routedFor = routed, served
	}
	return err
}
