package dataplane

import (
	"context"
	"errors"
	"slices"

	"stillproxy/internal/conditions"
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

	host      *Host
	surveyed  Input // what host was surveyed for
	picksUp   bool  // likewise
	hostMoved bool
	// routed is the outcome of the last route.Set; routesDue asks for another.
	routed    route.Outcome
	routedFor []services.Family
	routesDue bool
}

// NewSyncer returns a Syncer that knows nothing of the kernel yet. moved, which
// may be nil, is told after each pass over conntrack how many entries it deleted.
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
}

// Outcome says what one sync did.
type Outcome struct {
	backend.Written
	// Outcome.Conditions holds those of the rules and the host too.
	route.Outcome
	// RouteRepaired means that a route of ours had gone.
	RouteRepaired bool
}

// HostChanged makes the next sync look at links, addresses and routes again.
func (s *Syncer) HostChanged() { s.hostMoved = true }

// Host returns the host as the next sync will see it.
func (s *Syncer) Host(in Input) (*Host, error) {
	was := s.surveyed
	sameInput := was.Settings == in.Settings && slices.Equal(was.ServiceRanges, in.ServiceRanges)
	if s.host != nil && !s.hostMoved && sameInput && s.host.node == in.node() && s.picksUp == in.picksUp() {
		return s.host, nil
	}
	if s.host != nil && was.Settings.FlannelEnv == in.Settings.FlannelEnv {
		in.LastFlannel, in.LastOverlays = s.host.Flannel, s.host.Overlays
	}
	host, err := s.system.Survey(in)
	if err != nil {
		return nil, err
	}
	s.host, s.hostMoved, s.routesDue = host, false, true
	s.picksUp = in.picksUp()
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

var notMoved = conditions.Define("connections-not-moved", conditions.Note)

// MoveConditions says why connections could not be moved. Any goroutine may call it.
func (s *Syncer) MoveConditions() (list []conditions.Condition) {
	for _, f := range s.families {
		if _, err := f.sweeper.state(); err != nil {
			list = append(list, notMoved.New("clients may stay with a removed endpoint: %v", err))
		}
	}
	return slices.Compact(list)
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
	out.Conditions = append(out.Conditions, s.MoveConditions()...)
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
	found, behind := host.Conditions(in), false
	for _, family := range services.Families() {
		f := s.families[family]
		written, err := f.syncRules(ctx, host, in, depth)
		out.Add(written)
		errs = append(errs, err)
		if f.inKernel != nil && in.Needs(family) {
			served = append(served, family)
		}
		behind = behind || f.behind(in)
		found = slices.Concat(found, f.backend.Conditions(), f.noHash)
	}
	// While old rules stay, so do the routes that they need.
	if !behind {
		errs = append(errs, s.syncRoutes(in, served, &out))
	}
	out.Conditions = slices.Concat(found, out.Conditions)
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
		out.Routes, out.Conditions = s.routed.Routes, s.routed.Conditions
		return nil
	}
	routed, err := s.system.SetRoutes(s.host, served)
	out.Outcome = routed
	out.RouteRepaired = slices.ContainsFunc(routed.Added, func(r route.Route) bool {
		same := func(had route.Route) bool { return had.String() == r.String() }
		return slices.Contains(s.routedFor, services.FamilyOf(r.Range.Addr())) && slices.ContainsFunc(s.routed.Routes, same)
	})
	s.routesDue, s.hostMoved = false, err != nil
	if err == nil {
		s.routed, s.routedFor = routed, served
	}
	return err
}
