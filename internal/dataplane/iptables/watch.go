package iptables

import (
	"context"
	"maps"
	"slices"
	"strings"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/render"
	"stillproxy/services"
)

// watchChains returns our chains in render.WatchTable.
func (d Dump) watchChains() render.Chains {
	chains := maps.Clone(d[render.WatchTable].Chains)
	maps.DeleteFunc(chains, func(name, _ string) bool { return !isOurs(name) })
	return chains
}

// watchUpdate returns what leaves render.WatchTable with just the wanted chains of
// ours and their jumps, and how many entries a legacy table gains by that.
func (d Dump) watchUpdate(want render.Chains) (u render.Update, entries int) {
	table := d[render.WatchTable]
	u = render.Update{Table: render.WatchTable, Write: render.Chains{}}
	have := d.watchChains()
	for name, rules := range want {
		if have[name] != rules {
			u.Write[name] = rules
		}
	}
	u.Delete = slices.DeleteFunc(slices.Sorted(maps.Keys(have)), func(name string) bool { return want[name] != "" })
	entries = want.Entries() - have.Entries()
	for _, jump := range render.WatchJumps() {
		fault, faulty := checkJump(jump, table, table.Rules(jump.From))
		if want == nil {
			fault.position, faulty = 0, true
		}
		if faulty {
			u.Commands = append(u.Commands, fault.commands()...)
			entries += min(fault.position, 1) - fault.Copies
		}
	}
	return u, entries
}

// repairWatch follows a read of the rules. A failure only leaves connections unwatched.
func (d *driver) repairWatch(ctx context.Context) (w backend.Written) {
	var want render.Chains
	if !d.openingsOnly {
		want = render.Watch(d.family)
	}
	u, entries := d.dump.watchUpdate(want)
	own := backend.OwnWrite{Scope: backend.Jumps, Commits: 1}
	own.Entries[legacyMangle] = entries
	switch {
	case d.scope == backend.Jumps && (d.unwatched != nil || d.openingsOnly):
		return w
	case d.scope == backend.Jumps:
		// Our own chains were not read.
		u.Write = nil
	case len(u.Write)+len(u.Delete) > 0:
		own.Scope = backend.Anything
	}
	d.unwatched = nil
	if u.Size() == 0 {
		return w
	}
	if err := d.watcher.Write(own, func() error { return d.tools.write(ctx, nil, u) }); err != nil {
		d.unwatched = err
		return w
	}
	return backend.Written{Chains: len(u.Write) + len(u.Delete), Jumps: len(u.Commands), Repaired: u.Size()}
}

func (d *driver) Unwatched() error {
	if d.openingsOnly {
		return nil
	}
	return d.unwatched
}

// WatchListings is Listings for render.WatchTable, where its rules are wanted or are not.
// To serve with none of them is no difference, as the kernel may lack what they need.
func (d Dump) WatchListings(family services.Family, wanted bool) (have, want []backend.Listing) {
	found, chains := d.watchChains(), render.Watch(family)
	if !wanted || len(found) == 0 && d.HasOurs() {
		chains = nil
	}
	have, want = listChains(render.WatchTable, found, nil), listChains(render.WatchTable, chains, nil)
	u, _ := d.watchUpdate(chains)
	for _, command := range u.Commands {
		line := backend.Line{Text: command}
		from := backend.Listing{Table: u.Table, Name: strings.Fields(command)[1], Lines: []backend.Line{line}}
		if rule, deleted := strings.CutPrefix(command, "-D "); deleted {
			from.Lines[0].Text = "-A " + rule
			have = append(have, from)
		} else {
			want = append(want, from)
		}
	}
	return have, want
}
