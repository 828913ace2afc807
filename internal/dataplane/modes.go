package dataplane

import (
	"context"
	"slices"

	"stillproxy/internal/config"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/dataplane/iptables"
	"stillproxy/internal/dataplane/nftables"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

// Text returns a plan as the mode's own program loads it.
func Text(ctx context.Context, mode config.ProxyMode, p *plan.Plan) []byte {
	if mode == config.NFTables {
		return nftables.Text(p)
	}
	// Without iptables, the rules are those that every version takes.
	tools, err := new(iptables.Runner).Open(ctx, p.Family)
	return iptables.Render(p, err == nil && tools.RandomFully(), nil).Rules.Text()
}

// Each mode removes the other's rules only once its own are in, so that a change
// of mode leaves no gap. Conntrack keeps open connections where they are.

type iptablesMode struct {
	*iptables.Backend
	family  services.Family
	failure error
}

func (m *iptablesMode) Present(ctx context.Context) (bool, error) {
	present, err := m.Backend.Present(ctx)
	return present || nftables.Exists(m.family, nftables.TableName), err
}

func (m *iptablesMode) Sync(ctx context.Context, change plan.Delta, verify bool) (backend.Written, error) {
	written, err := m.Backend.Sync(ctx, change, verify)
	// nftables.service may load a saved table at any time.
	if err == nil && (change.From == nil || verify) {
		var removal backend.Removal
		removal, m.failure = nftables.Remove(m.family, nftables.TableName)
		written.Chains += removal.Chains
	}
	return written, err
}

func (m *iptablesMode) Problems() []string {
	if m.failure != nil {
		return append(m.Backend.Problems(), "old rules of nftables mode still take service traffic: "+m.failure.Error())
	}
	return m.Backend.Problems()
}

type nftablesMode struct {
	*nftables.Backend
	accepts *iptables.Accepts
}

func (m nftablesMode) Present(ctx context.Context) (bool, error) {
	if present, _ := m.Backend.Present(ctx); present {
		return true, nil
	}
	return m.accepts.Present(ctx)
}

func (m nftablesMode) Sync(ctx context.Context, change plan.Delta, verify bool) (backend.Written, error) {
	written := m.accepts.Widen(ctx, change)
	more, err := m.Backend.Sync(ctx, change, verify)
	if written.Add(more); err != nil {
		m.accepts.Forget()
		return written, err
	}
	more, err = m.accepts.Sync(ctx, change, verify)
	written.Add(more)
	return written, err
}

func (m nftablesMode) Drifted() bool  { return m.accepts.Drifted() || m.Backend.Drifted() }
func (m nftablesMode) Checking() bool { return m.accepts.Checking() }

func (m nftablesMode) Problems() []string {
	return slices.Concat(m.Backend.Problems(), m.accepts.Problems())
}

func (m nftablesMode) Close() {
	m.Backend.Close()
	m.accepts.Close()
}
