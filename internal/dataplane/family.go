package dataplane

import (
	"context"
	"errors"
	"net/netip"
	"os/exec"
	"slices"
	"sync"

	"stillproxy/internal/dataplane/iptables"
	"stillproxy/render"
	"stillproxy/services"
)

// search says how far the look for chains of an earlier run has come.
type search uint8

const (
	searchDue search = iota
	searchFailed
	searchDone
)

// familySyncer holds what a Syncer knows of one address family.
type familySyncer struct {
	family services.Family
	runner *iptables.Runner

	tools     *iptables.Tools
	kernel    *iptables.Kernel // nil until the family has something to serve
	leftovers search

	rendered *render.Plan
	inKernel *render.Plan      // the last that was written
	catalog  *services.Catalog // of inKernel
	failed   bool              // the last write did
	sweeper  sweeper

	ranges []netip.Prefix // the service ranges of inKernel
}

func (f *familySyncer) syncRules(ctx context.Context, site *Site, in Input, depth Depth, total *iptables.Written) error {
	if f.kernel == nil {
		active, err := f.activate(ctx, in, depth)
		if f.failed = err != nil; !active {
			return err
		}
	}
	previous := f.rendered
	plan := sync.OnceValue(func() *render.Plan {
		plan := site.Plan(f.family, in, f.tools.RandomFully(), previous)
		f.sweeper.coming.Store(plan)
		return plan
	})
	if previous == nil {
		go plan()
	}
	written, err := f.kernel.Sync(ctx, func() render.RuleSet { return plan().Rules }, depth == Check)
	f.rendered = plan()
	total.Chains += written.Chains
	total.Jumps += written.Jumps
	total.Read = total.Read || written.Read
	total.Repaired += written.Repaired
	if err == nil {
		f.inKernel, f.catalog, f.ranges = f.rendered, in.Catalog, f.family.Ranges(in.ServiceRanges)
		f.sweeper.written(f.inKernel, written.Repaired > 0 || f.failed)
	}
	f.failed = err != nil
	return err
}

// activate leaves a family with nothing to serve alone, and does not need its
// programs. Once the kernel has chains of ours they stay until cleanup, as open
// connections may need them.
func (f *familySyncer) activate(ctx context.Context, in Input, depth Depth) (active bool, err error) {
	if in.Needs(f.family) {
		if f.tools, err = f.runner.Open(ctx, f.family); err != nil {
			return false, err
		}
	} else if !f.findLeftovers(ctx, depth) {
		return false, nil
	}
	f.kernel = iptables.NewKernel(f.tools)
	return true, nil
}

// findLeftovers reports whether an earlier run left chains. Failing to look is
// no fault, as the host may lack the family, but each check then looks again.
func (f *familySyncer) findLeftovers(ctx context.Context, depth Depth) bool {
	if f.leftovers == searchDone || f.leftovers == searchFailed && depth == Trust {
		return false
	}
	var (
		dump iptables.Dump
		err  error
	)
	if f.tools, err = f.runner.Open(ctx, f.family); err == nil {
		dump, err = f.tools.Save(ctx)
	}
	if f.leftovers = searchDone; err != nil && !errors.Is(err, exec.ErrNotFound) {
		f.leftovers = searchFailed
	}
	ours := dump.Ours()
	return len(ours[render.NAT])+len(ours[render.Filter]) > 0
}

// behind reports whether the kernel's rules serve other service ranges than those in force.
func (f *familySyncer) behind(in Input) bool {
	return f.inKernel != nil && !slices.Equal(f.ranges, f.family.Ranges(in.ServiceRanges))
}
