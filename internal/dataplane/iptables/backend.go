package iptables

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"sync"

	"stillproxy/internal/conditions"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/render"
	"stillproxy/services"
)

// Backend serves one family with iptables rules. The package comment of render
// draws its chains. It needs no program until it is first used.
type Backend struct {
	family   services.Family
	runner   *Runner
	kernel   *Kernel // nil until the programs are found
	rendered *render.Plan
}

// Backend returns a back end that knows nothing of the kernel yet.
func (r *Runner) Backend(family services.Family) *Backend { return &Backend{family: family, runner: r} }

// Render spells a plan for programs that have --random-fully, or lack it. previous may be nil.
func Render(p *plan.Plan, randomFully bool, previous *render.Plan) *render.Plan {
	host := render.Host(*p.Host)
	host.RandomFully = randomFully
	return render.Render(p.Family, p.Catalog, p.Failing, host, previous)
}

func (b *Backend) open(ctx context.Context) error {
	if b.kernel != nil {
		return nil
	}
	tools, err := b.runner.Open(ctx, b.family)
	if err == nil {
		b.kernel = NewKernel(tools)
	}
	return err
}

// Present implements backend.Backend.
func (b *Backend) Present(ctx context.Context) (bool, error) {
	if err := b.open(ctx); errors.Is(err, exec.ErrNotFound) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	dump, err := b.kernel.tools.Save(ctx)
	ours := dump.Ours()
	return len(ours[render.NAT])+len(ours[render.Filter]) > 0, err
}

// Sync implements backend.Backend.
func (b *Backend) Sync(ctx context.Context, change plan.Delta, verify bool) (backend.Written, error) {
	if err := b.open(ctx); errors.Is(err, exec.ErrNotFound) {
		return backend.Written{}, fmt.Errorf(`%w, or set proxy_mode = "nftables", which needs no program`, err)
	} else if err != nil {
		return backend.Written{}, err
	}
	size, previous := change.To.Catalog.Size(), b.rendered
	b.runner.Rules = max(b.runner.Rules, (3*size.Services+size.Endpoints)*size.Ports/max(1, size.Services))
	rendered := sync.OnceValue(func() *render.Plan { return Render(change.To, b.kernel.tools.RandomFully(), previous) })
	if previous == nil {
		// The first sync reads the kernel meanwhile.
		go rendered()
	}
	if change.From == nil {
		// The kernel drops a list with its last rule, and makes one with its first.
		clients := clientsOfPortLists(change.To)
		defer clients.remember()
	}
	written, err := b.kernel.Sync(ctx, func() render.RuleSet { return rendered().Rules }, verify)
	b.rendered = rendered()
	return written, err
}

// Drifted implements backend.Backend.
func (b *Backend) Drifted() bool { return b.kernel != nil && b.kernel.Touched() }

// Checking implements backend.Backend.
func (b *Backend) Checking() bool { return b.kernel != nil && b.kernel.Checking() }

// Problems implements backend.Backend.
func (b *Backend) Problems() []string {
	if b.kernel == nil || b.kernel.unread == nil {
		return nil
	}
	return []string{"cannot read the rules back, so changes by other programs are not repaired: " + b.kernel.unread.Error()}
}

// Close implements backend.Backend.
func (b *Backend) Close() {
	if b.kernel != nil {
		b.kernel.Close()
	}
}

// Counters implements backend.Reporter. The runner must have Totals.
func (b *Backend) Counters(ctx context.Context, p *plan.Plan, list []*services.Service) (backend.Counts, error) {
	var chains []string
	for _, s := range list {
		for _, pick := range render.Picks(s) {
			if pick.ExistsIn(p.Family) {
				chains = append(chains, pick.Chain)
			}
		}
	}
	counters, err := b.runner.Totals.Read(ctx, b.family, chains)
	counts := backend.Counts{}
	for _, s := range list {
		for _, pick := range render.Picks(s) {
			for word, n := range counters[pick.Chain] {
				target, _ := pick.Target(word)
				counts.Add(s.Name, target, n)
			}
		}
	}
	return counts, err
}

// FullAffinity implements backend.Reporter.
func (b *Backend) FullAffinity(p *plan.Plan) []conditions.Condition {
	return FullAffinityLists(p.Catalog)
}
