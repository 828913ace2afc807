package dataplane

import (
	"context"

	"stillproxy/internal/conditions"
	"stillproxy/internal/config"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/dataplane/iptables"
	"stillproxy/internal/dataplane/nftables"
	"stillproxy/internal/plan"
	"stillproxy/internal/traffic"
	"stillproxy/render"
	"stillproxy/services"
)

// Text returns a plan as the mode's own program loads it.
func Text(mode config.ProxyMode, p *plan.Plan) []byte {
	if mode == config.NFTables {
		return nftables.Text(p)
	}
	rules := render.New(p, render.Options{}).Rules()
	return append(rules.Text(), render.WatchText(p.Family)...)
}

func unwatched(e *backend.Engine) (list []conditions.Condition) {
	if err := e.Unwatched(); err != nil {
		const format = "failing connections go unnoticed, as the kernel did not take the rules that log and limit them: %v"
		list = append(list, traffic.NotWatched.New(format, err))
	}
	return list
}

// Each mode removes the other's rules only once its own are in, so that a change
// of mode leaves no gap. Conntrack keeps open connections where they are.

type iptablesMode struct {
	*backend.Engine
	family  services.Family
	failure error // to remove the table of nftables mode
}

func (m *iptablesMode) Present(ctx context.Context) (bool, error) {
	present, err := m.Engine.Present(ctx)
	return present || nftables.Exists(m.family, nftables.TableName), err
}

func (m *iptablesMode) Sync(ctx context.Context, change plan.Delta, verify bool) (backend.Written, error) {
	written, err := m.Engine.Sync(ctx, change, verify)
	// nftables.service may load a saved table at any time.
	if err == nil && (change.From == nil || verify) {
		var removal backend.Removal
		removal, m.failure = nftables.Remove(m.family, nftables.TableName)
		written.Chains += removal.Chains
	}
	return written, err
}

var oldRules = conditions.Define("old-rules", conditions.Stale)

func (m *iptablesMode) Conditions() []conditions.Condition {
	list := append(m.Engine.Conditions(), unwatched(m.Engine)...)
	if m.failure != nil {
		list = append(list, oldRules.New("old rules of nftables mode still take service traffic: %v", m.failure))
	}
	return list
}

type nftablesMode struct {
	*backend.Engine
	openings *iptables.Openings
}

func (m nftablesMode) Present(ctx context.Context) (bool, error) {
	if present, _ := m.Engine.Present(ctx); present {
		return true, nil
	}
	return m.openings.Present(ctx)
}

func (m nftablesMode) Sync(ctx context.Context, change plan.Delta, verify bool) (written backend.Written, _ error) {
	opened, err := m.openings.Around(ctx, change, verify, func() (err error) {
		written, err = m.Engine.Sync(ctx, change, verify)
		return err
	})
	written.Add(opened)
	return written, err
}

func (m nftablesMode) Drifted() bool  { return m.openings.Drifted() || m.Engine.Drifted() }
func (m nftablesMode) Checking() bool { return m.openings.Checking() }

func (m nftablesMode) Conditions() []conditions.Condition {
	return append(m.openings.Conditions(), unwatched(m.Engine)...)
}

func (m nftablesMode) Close() {
	m.Engine.Close()
	m.openings.Close()
}
