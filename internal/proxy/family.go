package proxy

import (
	"context"
	"errors"
	"net/netip"
	"os/exec"
	"slices"
	"sync"

	"stillproxy/internal/iptables"
	"stillproxy/render"
	"stillproxy/route"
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
	inKernel *render.Plan // the last that was written
	flowsFor *render.Plan // the last that conntrack was cleaned for
	flowsDue bool

	ranges []netip.Prefix // the service ranges of inKernel
}

func (f *familySyncer) syncRules(ctx context.Context, site *Site, in Input, depth Depth, total *iptables.Written) error {
	if f.kernel == nil {
		if active, err := f.activate(ctx, in, depth); !active {
			return err
		}
	}
	previous := f.rendered
	plan := sync.OnceValue(func() *render.Plan { return site.Plan(f.family, in, f.tools.RandomFully(), previous) })
	if previous == nil {
		go plan()
	}
	verify := depth == Verify || depth == Check && !f.kernel.Untouched()
	written, err := f.kernel.Sync(ctx, func() render.RuleSet { return plan().Rules }, verify)
	f.rendered = plan()
	total.Chains += written.Chains
	total.Jumps += written.Jumps
	total.Read = total.Read || written.Read
	total.Repaired += written.Repaired
	// Flows that began while the rules were broken went past them.
	f.flowsDue = f.flowsDue || written.Read && written.Chains+written.Jumps > 0
	if err == nil {
		f.inKernel, f.ranges = f.rendered, f.family.Ranges(in.ServiceRanges)
	}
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

func (f *familySyncer) moveFlows() (int, error) {
	plan, previous := f.inKernel, f.flowsFor
	if plan == nil || !f.flowsDue && (plan == previous || !plan.MovesFlows(previous)) {
		f.flowsFor = plan
		return 0, nil
	}
	moved, err := route.DeleteFlows(f.family, func(flow services.Flow) bool { return plan.Stale(previous, flow) })
	if err == nil {
		f.flowsFor, f.flowsDue = plan, false
	}
	return moved, err
}
