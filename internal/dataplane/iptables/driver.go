package iptables

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"strings"

	"stillproxy/internal/conditions"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/netfilter"
	"stillproxy/internal/plan"
	"stillproxy/render"
	"stillproxy/services"
)

// driver serves one family with iptables rules. The package comment of render draws
// its chains. Each is one object, whose kind is its render.Table.
type driver struct {
	family       services.Family
	openingsOnly bool
	// between, if set, runs between the two steps of a write. See render.Renderer.Split.
	between func() error

	tools   *Tools // nil until the programs are found
	reader  Tools  // the same programs, for reads beside the writes
	watcher backend.Watcher

	delta plan.Delta // the last that was compiled
	// renderer is nil while no rule is wanted, as with openings on a host without a firewall.
	renderer *render.Renderer

	scope  backend.Scope // of the last read
	read   Dump          // set beside the writes
	dump   Dump          // that read, from Compare until Commit
	worked bool          // the last write did

	unwatched error // why the rules that log samples could not be written
}

// New returns the back end of iptables mode. It needs no program until it is first used.
func New(family services.Family, hooks backend.Hooks) *backend.Engine {
	return backend.NewEngine(&driver{family: family}, hooks)
}

func (d *driver) Present(ctx context.Context) (bool, error) {
	// The shortest time limit, as the other family waits meanwhile.
	dump, err := new(Runner).look(ctx, d.family, !d.openingsOnly)
	if errors.Is(err, exec.ErrNotFound) {
		return false, nil
	}
	return dump.HasOurs(), err
}

func (d *driver) Open(ctx context.Context, p *plan.Plan) error {
	if d.tools == nil {
		tools, err := new(Runner).Open(ctx, d.family)
		if errors.Is(err, exec.ErrNotFound) && !d.openingsOnly {
			return fmt.Errorf(`%w, or set proxy_mode = "nftables", which needs no program`, err)
		} else if err != nil {
			return err
		}
		if d.watcher, err = tools.watch(!d.openingsOnly); err != nil {
			return err
		}
		d.tools, d.reader = tools, *tools
		d.reader.runner = &Runner{}
	}
	size := p.Catalog.Size()
	d.tools.runner.expect((3*size.Services + size.Endpoints) * size.Ports / max(1, size.Services))
	return nil
}

// watch returns the Watcher for the variant that the programs use.
func (t *Tools) watch(mangle bool) (backend.Watcher, error) {
	if !t.nft {
		return &legacyWatcher{family: t.family, mangle: mangle}, nil
	}
	socket, err := netfilter.Open()
	if err != nil {
		return nil, err
	}
	return backend.WatchEvents(socket, t.family, func(table, chain string) backend.Scope {
		switch {
		case holdsJump(table, chain):
			return backend.Jumps
		case isOurs(chain) && (table == render.NAT.String() || table == render.Filter.String() || table == render.WatchTable):
			return backend.Anything
		}
		return backend.Unchanged
	})
}

func (d *driver) Close() {
	if d.tools != nil {
		d.watcher.Close()
	}
}

func (d *driver) render() {
	d.renderer = render.New(d.delta.To, render.Options{OpeningsOnly: d.openingsOnly})
}

func (d *driver) Compile(delta plan.Delta) backend.Update {
	d.delta = delta
	if d.renderer != nil {
		c := d.renderer.Apply(delta)
		return backend.Update{Before: objectsOf(c.Before), After: objectsOf(c.After)}
	}
	if !d.openingsOnly {
		d.render()
	}
	return backend.Update{}
}

func objectsOf(rules render.RuleSet) backend.Objects {
	objects := make(backend.Objects, len(rules[render.NAT]))
	for table, chains := range rules {
		for name, text := range chains {
			objects[backend.Key{Kind: backend.Kind(table), Name: name}] = backend.Object{Text: text}
		}
	}
	return objects
}

func rulesOf(objects backend.Objects) render.RuleSet {
	rules := render.RuleSet{render.Filter: {}, render.NAT: make(render.Chains, len(objects))}
	for k, chain := range objects {
		rules[k.Kind][k.Name] = chain.Text
	}
	return rules
}

func (d *driver) Changed(thorough bool) backend.Scope {
	// A new policy, which makes a host's first firewall, does not change a legacy table's size.
	scope := d.watcher.Changed(thorough || d.renderer == nil)
	few := d.openingsOnly || d.delta.To != nil && d.delta.To.Catalog.Size().Proxied[d.family] <= pieceSize/2
	if scope == backend.Jumps && few || thorough && d.Unwatched() != nil {
		// Reading all costs no more, or brings another try.
		return backend.Anything
	}
	return scope
}

func (d *driver) Read(scope backend.Scope) func(context.Context) error {
	d.scope = scope
	d.reader.runner.expect(d.tools.runner.Rules)
	return func(ctx context.Context) (err error) {
		if scope == backend.Jumps {
			d.read, err = d.reader.saveBuiltIns(ctx)
		} else {
			d.read, err = d.reader.Save(ctx)
		}
		return err
	}
}

func (d *driver) Compare() (backend.Update, error) {
	d.dump, d.read = d.read, nil
	d.tools.runner.expect(d.reader.runner.Rules)
	if d.scope == backend.Jumps {
		return backend.Update{}, nil
	}
	want := render.RuleSet{{}, {}}
	if d.openingsOnly && !d.dump.HasFirewall() {
		d.renderer = nil
	} else {
		if d.renderer == nil {
			d.render()
		}
		want = d.renderer.Rules()
	}
	d.dump.addPinned(want)
	return backend.Update{Before: objectsOf(d.dump.Ours()), After: objectsOf(want)}, nil
}

// wants reports whether a jump leads to a chain that we render.
func (d *driver) wants(jump render.Jump) bool {
	return d.renderer != nil && (!d.openingsOnly || jump.Placement == render.AfterDrops)
}

func (d *driver) Commit(ctx context.Context, u backend.Update) (w backend.Written, reset backend.Counts, err error) {
	// After a failed write no counter is listed, so the listing can never be what
	// keeps rules out of the kernel.
	counted := d.worked
	defer func() { d.worked, d.dump = err == nil, nil }()
	if d.delta.From == nil && !d.openingsOnly {
		// The kernel drops a list with its last rule, and makes one with its first.
		defer clientsOfPortLists(d.delta.To).remember()
	}
	first, second := render.Change{Before: rulesOf(u.Before), After: rulesOf(u.After)}, render.Change{}
	for range u.Keys() {
		w.Chains++
	}
	if d.dump != nil {
		if w.Jumps, err = d.repairJumps(ctx, first); err != nil {
			return w, nil, err
		}
		w.Repaired = w.Jumps
	}
	if d.renderer != nil {
		first, second = d.renderer.Split(first)
	}
	// The restore that resets a chain's counters lists it first, which costs no further call.
	var list []string
	small := w.Chains <= maxCarried || len(d.delta.Services) <= fewServices
	for chain := range first.Before[render.NAT] {
		if counted && small && isPick(chain) {
			list = append(list, chain)
		}
	}
	listed, err := d.write(ctx, first, list...)
	if err != nil {
		return w, nil, err
	}
	reset = backend.Counts{}
	if counters := parseCounters(listed); len(counters) > 0 {
		for _, change := range d.delta.Services {
			counters.addTo(reset, change.Before)
		}
	}
	if d.between != nil {
		err = d.between()
	}
	if err == nil {
		_, err = d.write(ctx, second)
	}
	if err == nil && d.dump != nil {
		w.Add(d.repairWatch(ctx))
	}
	return w, reset, err
}

// write makes a change, in one step for each table. It returns a listing of the
// nat chains in list, as they were just before.
func (d *driver) write(ctx context.Context, c render.Change, list ...string) (string, error) {
	filter, nat := c.Update(render.Filter), c.Update(render.NAT)
	nat.List = list
	own := backend.OwnWrite{Scope: backend.Anything, Large: filter.Size()+nat.Size() > pieceSize}
	for table, u := range [...]render.Update{filter, nat} {
		own.Commits += min(u.Size(), 1)
		own.Entries[table] = c.After[table].Entries() - c.Before[table].Entries()
	}
	if own.Commits == 0 {
		return "", nil
	}
	var (
		listed strings.Builder
		output io.Writer // a large write prints its whole table
	)
	if len(list) > 0 {
		output = &listed
	}
	err := d.watcher.Write(own, func() error { return d.tools.write(ctx, output, filter, nat) })
	return listed.String(), err
}

func (d *driver) FullAffinity(p *plan.Plan) []conditions.Condition {
	return FullAffinityLists(p.Catalog)
}
