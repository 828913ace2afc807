package dataplane

import (
	"context"
	"slices"

	"stillproxy/internal/config"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/dataplane/iptables"
	"stillproxy/internal/dataplane/nftables"
	"stillproxy/render"
	"stillproxy/services"
)

// Look returns what iptables holds of a family.
type Look func(services.Family) (iptables.Dump, error)

// Look asks the kernel. In nftables mode it runs no program on a host with no firewall.
func (in Input) Look(ctx context.Context) Look {
	return func(family services.Family) (iptables.Dump, error) {
		return iptables.Look(ctx, family, in.Settings.ProxyMode != config.NFTables)
	}
}

// Objects returns our rules of one family in the kernel, and those that a sync would
// leave there. Both are nil for a family that a sync would leave alone.
func (s *Host) Objects(look Look, family services.Family, in Input) (have, want []backend.Listing, err error) {
	hasTable := nftables.Exists(family, nftables.TableName)
	dump, err := look(family)
	switch {
	case !in.Needs(family) && !hasTable && !dump.HasOurs():
		return nil, nil, nil
	case err != nil:
		return nil, nil, err
	}
	p := s.Plan(family, in)
	haveWatch, wantWatch := dump.WatchListings(family, in.Settings.ProxyMode != config.NFTables)
	if in.Settings.ProxyMode != config.NFTables {
		have, want = dump.Listings(render.New(p, render.Options{}).Rules())
		if hasTable {
			left := backend.Line{Text: "table " + nftables.TableName + " # left from nftables mode"}
			have = append(have, backend.Listing{Table: "nftables", Lines: []backend.Line{left}})
		}
		return append(have, haveWatch...), append(want, wantWatch...), nil
	}
	accepts := render.RuleSet{{}, {}}
	if dump.HasFirewall() {
		accepts = render.New(p, render.Options{OpeningsOnly: true}).Rules()
	}
	haveAccepts, wantAccepts := dump.Listings(accepts)
	have, want, err = nftables.Listings(p)
	return slices.Concat(have, haveAccepts, haveWatch), append(want, wantAccepts...), err
}
