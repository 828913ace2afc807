package dataplane

import (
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

func (linux) SetRoutes(host *Host, families []services.Family) (route.Outcome, error) {
	return host.Net.Set(families)
}

func (linux) DeleteConnections(family services.Family, stale func(services.Flow) bool) (int, error) {
	return route.DeleteFlows(family, stale)
}
