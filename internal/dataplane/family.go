package dataplane

import (
	"context"
	"net/netip"
	"slices"

	"stillproxy/internal/conditions"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

// search says how far the look for rules of an earlier run has come.
type search uint8

const (
	searchDue search = iota
	searchFailed
	foundNothing
	// inUse lasts until cleanup, as open connections may need our rules.
	inUse
)

// familySyncer holds what a Syncer knows of one address family.
type familySyncer struct {
	family  services.Family
	backend backend.Backend
	rules   search

	inKernel *plan.Plan // the last that was written
	fresh    bool       // the back end has written nothing yet
	failed   bool       // the last write did
	damaged  bool       // see Rules
	sweeper  sweeper
	noHash   []conditions.Condition // see write

	ranges []netip.Prefix // the service ranges of inKernel
}

func (f *familySyncer) use(b backend.Backend) {
	if f.backend != nil {
		f.backend.Close()
	}
	f.backend, f.fresh, f.noHash = b, true, nil
	if f.rules != inUse {
		f.rules = searchDue
	}
}

func (f *familySyncer) syncRules(ctx context.Context, host *Host, in Input, depth Depth) (backend.Written, error) {
	if !f.activate(ctx, in, depth) {
		return backend.Written{}, nil
	}
	from, to := f.inKernel, host.Plan(f.family, in)
	if f.fresh {
		from = nil
	}
	change, written, err := f.write(ctx, from, to, depth == Check)
	if err == nil {
		f.inKernel, f.fresh, f.ranges = change.To, false, f.family.Ranges(in.ServiceRanges)
		f.sweeper.written(change, written.Repaired > 0 || f.failed)
	}
	f.failed = err != nil
	f.damaged = f.failed && (f.damaged || written.Unrepaired)
	return written, err
}

// activate leaves a family alone that has nothing to serve and no rules of an
// earlier run. Failing to look is no error, as the host may lack the family, but
// each check then looks again.
func (f *familySyncer) activate(ctx context.Context, in Input, depth Depth) bool {
	switch {
	case in.Needs(f.family):
		f.rules = inUse
	case f.rules == searchDue, f.rules == searchFailed && depth == Check:
		present, err := f.backend.Present(ctx)
		switch {
		case present:
			f.rules = inUse
		case err != nil:
			f.rules = searchFailed
		default:
			f.rules = foundNothing
		}
	}
	return f.rules == inUse
}

// behind reports whether the kernel's rules serve other service ranges than the active ones.
func (f *familySyncer) behind(in Input) bool {
	return f.inKernel != nil && !slices.Equal(f.ranges, f.family.Ranges(in.ServiceRanges))
}
