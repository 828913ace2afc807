package dataplane

import (
	"context"

	"stillproxy/internal/config"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/dataplane/iptables"
	"stillproxy/internal/dataplane/nftables"
	"stillproxy/render"
	"stillproxy/services"
)

// Look returns what iptables holds of a family, and whether it has --random-fully.
type Look func(services.Family) (dump iptables.Dump, randomFully bool, err error)

// Look asks the kernel. In nftables mode it runs no program on a host with no firewall.
func (in Input) Look(ctx context.Context) Look {
	return func(family services.Family) (iptables.Dump, bool, error) {
		return new(iptables.Runner).Look(ctx, family, in.Settings.ProxyMode != config.NFTables)
	}
}

// Compare reads one family's rules, and tells how a sync would change them. It
// returns nil for a family that a sync would leave alone.
func (s *Host) Compare(look Look, family services.Family, in Input) (*backend.Comparison, error) {
	native, hasTable := in.Settings.ProxyMode == config.NFTables, nftables.Exists(family, nftables.TableName)
	dump, randomFully, err := look(family)
	switch {
	case !in.Needs(family) && !hasTable && !dump.HasOurs():
		return nil, nil
	case err != nil:
		return nil, err
	}
	p := s.Plan(family, in)
	if native {
		c, err := nftables.Compare(p)
		if err == nil {
			dump.CompareAccepts(c, func() render.RuleSet { return iptables.AcceptRules(p) })
		}
		return c, err
	}
	c := iptables.Compare(family, dump.Ours(), dump.WithPinned(iptables.Render(p, randomFully, nil).Rules), dump.JumpFaults())
	if hasTable {
		c.Whole(backend.Remove, "nftables table", "it is left from nftables mode")
		c.Table("nftables", []string{"- table " + nftables.TableName})
	}
	return c, nil
}
