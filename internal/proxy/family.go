package proxy

import (
	"context"

	"stillproxy/internal/iptables"
	"stillproxy/render"
	"stillproxy/route"
	"stillproxy/services"
)

// familySyncer holds what a Syncer knows of one address family.
type familySyncer struct {
	family services.Family
	runner *iptables.Runner

	tools  *iptables.Tools
	kernel *iptables.Kernel // nil until the family has something to serve
	looked bool             // for chains that an earlier run left

	rendered *render.Plan
	inKernel *render.Plan // the last that was written
	flowsFor *render.Plan // the last that conntrack was cleaned for
	flowsDue bool
}

func (f *familySyncer) syncRules(ctx context.Context, site *Site, in Input, depth Depth, total *iptables.Written) error {
	if f.kernel == nil {
		if active, err := f.activate(ctx, in); !active {
			return err
		}
	}
	f.rendered = site.Plan(f.family, in, f.tools.RandomFully(), f.rendered)
	verify := depth == Verify || depth == Check && !f.kernel.Untouched()
	written, err := f.kernel.Sync(ctx, f.rendered.Rules, verify)
	total.Chains += written.Chains
	total.Jumps += written.Jumps
	total.Read = total.Read || written.Read
	total.Repaired += written.Repaired
	// Flows that began while the rules were broken went past them.
	f.flowsDue = f.flowsDue || written.Read && written.Chains+written.Jumps > 0
	if err == nil {
		f.inKernel = f.rendered
	}
	return err
}

// activate leaves a family with nothing to serve alone, and does not need its
// programs. Once the kernel has chains of ours they stay until cleanup, as open
// connections may need them.
func (f *familySyncer) activate(ctx context.Context, in Input) (active bool, err error) {
	idle := !in.Needs(f.family)
	if idle && f.looked {
		return false, nil
	}
	f.looked = true
	if f.tools, err = f.runner.Open(ctx, f.family); err == nil && idle {
		var dump iptables.Dump
		dump, err = f.tools.Save(ctx)
		if ours := dump.Ours(); len(ours[render.NAT])+len(ours[render.Filter]) == 0 {
			return false, nil
		}
	}
	if err != nil {
		if idle {
			err = nil
		}
		return false, err
	}
	f.kernel = iptables.NewKernel(f.tools)
	return true, nil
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
