package dataplane

import (
	"context"

	"stillproxy/internal/config"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/dataplane/iptables"
	"stillproxy/internal/dataplane/nftables"
	"stillproxy/route"
	"stillproxy/services"
)

// System is all that a Syncer asks of the machine.
type System interface {
	Survey(Input) (*Host, error)
	Backend(config.ProxyMode, services.Family) backend.Backend
	// ReadBack returns what the rules of each mode say, those that get the packets first.
	ReadBack(context.Context, config.ProxyMode, services.Family) ([]*backend.Rules, error)
	SetRoutes(*Host, []services.Family) (route.Outcome, error)
	DeleteConnections(services.Family, func(services.Flow) bool) (int, error)
	Close()
}

// linux is this process's network namespace.
type linux struct {
	*iptables.Runner
	hooks backend.Hooks
}

// Linux returns the real System.
func Linux(hooks backend.Hooks) System {
	return linux{&iptables.Runner{Alive: hooks.Alive, Checked: hooks.Checked, Totals: iptables.NewTotals()}, hooks}
}

func (linux) Survey(in Input) (*Host, error) { return Survey(in) }

func (l linux) Backend(mode config.ProxyMode, family services.Family) backend.Backend {
	if mode == config.NFTables {
		return nftablesMode{nftables.New(family, l.hooks), l.Accepts(family)}
	}
	return &iptablesMode{Backend: l.Runner.Backend(family), family: family}
}

func (l linux) ReadBack(ctx context.Context, mode config.ProxyMode, family services.Family) ([]*backend.Rules, error) {
	native, err := nftables.ReadBack(family)
	if err != nil {
		return nil, err
	}
	dump, _, err := l.Look(ctx, family, mode != config.NFTables)
	if mode == config.NFTables {
		// It serves without iptables, and cannot remove rules that it cannot read.
		err = nil
	}
	return []*backend.Rules{native, iptables.ReadBack(family, dump.Ours())}, err
}

func (linux) SetRoutes(host *Host, families []services.Family) (route.Outcome, error) {
	return host.Net.Set(families)
}

func (linux) DeleteConnections(family services.Family, stale func(services.Flow) bool) (int, error) {
	return route.DeleteFlows(family, stale)
}
