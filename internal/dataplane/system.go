package dataplane

import (
	"stillproxy/internal/config"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/dataplane/iptables"
	"stillproxy/internal/dataplane/nftables"
	"stillproxy/internal/netfilter"
	"stillproxy/route"
	"stillproxy/services"
)

// System is all that a Syncer asks of the machine.
type System interface {
	Survey(Input) (*Host, error)
	Backend(config.ProxyMode, services.Family) backend.Backend
	SetRoutes(*Host, []services.Family) (route.Outcome, error)
	DeleteConnections(services.Family, func(services.Flow) bool) (int, error)
}

// linux is this process's network namespace.
type linux struct{ hooks backend.Hooks }

// Linux returns the real System.
func Linux(hooks backend.Hooks) System { return linux{hooks} }

func (linux) Survey(in Input) (*Host, error) { return Survey(in) }

func (l linux) Backend(mode config.ProxyMode, family services.Family) backend.Backend {
	if mode == config.NFTables {
		return nftablesMode{nftables.New(family, l.hooks), iptables.NewOpenings(family, l.hooks)}
	}
	return &iptablesMode{Engine: iptables.New(family, l.hooks), family: family}
}

func (linux) SetRoutes(host *Host, families []services.Family) (route.Outcome, error) {
	return host.Set(families)
}

func (linux) DeleteConnections(family services.Family, stale func(services.Flow) bool) (int, error) {
	return netfilter.DeleteFlows(family, stale)
}
