package nftables

import (
	"context"
	"slices"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/netfilter"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

// The events of a larger write would slow it. Its counters start again.
const maxWatched = 2000

// The kernel lists a set in quadratic time, so a larger table is replaced unread,
// unless it remembers clients.
var maxRead = 250_000

// driver serves one family from our table.
type driver struct {
	reader
	backend.Watcher // nil until the first sync

	plan   *plan.Plan
	shared map[backend.Key]int // see table.shared
	scope  backend.Scope       // of the read that the next commit follows, if any

	unwatched error // why the kernel refused the rules that log samples
}

// New returns the back end for our table. It opens no socket until it is first used.
func New(family services.Family, hooks backend.Hooks) *backend.Engine {
	e := backend.NewEngine(&driver{reader: reader{family: family}, shared: map[backend.Key]int{}}, hooks)
	// The kernel's list of a set may skip elements while the set changes.
	e.WaitsForReads = true
	e.Patience = 5 * time.Minute
	return e
}

func (d *driver) Present(context.Context) (bool, error) {
	chains, err := chainsOf(d.family, TableName)
	return chains >= 0, err
}

func (d *driver) Open(context.Context, *plan.Plan) (err error) {
	if d.Watcher != nil {
		return nil
	}
	if d.Socket, err = netfilter.Open(); err != nil {
		return advise(err)
	}
	d.Watcher, err = backend.WatchEvents(d.Socket, d.family, func(table, _ string) backend.Scope {
		if table == TableName {
			return backend.Anything
		}
		return backend.Unchanged
	})
	return advise(err)
}

func (d *driver) Close() {
	if d.Watcher != nil {
		d.Watcher.Close()
	}
}

// Compile costs as much as the change.
func (d *driver) Compile(delta plan.Delta) backend.Update {
	d.plan = delta.To
	before, after := newTable(d.family), newTable(d.family)
	if delta.From != nil && delta.HostChanged() {
		before.addFrame(delta.From.Host)
		after.addFrame(delta.To.Host)
	}
	if delta.From != nil && delta.StraysChanged() {
		before.addStrays(delta.From)
		after.addStrays(delta.To)
	}
	for _, c := range delta.Services {
		before.addService(c.Before)
		after.addService(c.After)
	}
	// A shared object is written for its first use, and deleted after its last.
	for k, n := range after.shared {
		if d.shared[k] > 0 {
			before.objects[k] = after.objects[k]
		}
		d.shared[k] += n
	}
	for k, n := range before.shared {
		d.shared[k] -= n
		if d.shared[k] > 0 {
			after.objects[k] = before.objects[k]
		} else {
			delete(d.shared, k)
		}
	}
	return backend.Update{Before: before.done(), After: after.done()}
}

// Read leaves the work to Compare, as the kernel's rules are spelt by matching them with the plan's.
func (d *driver) Read(scope backend.Scope) func(context.Context) error {
	d.scope = scope
	return func(context.Context) error { return nil }
}

func (d *driver) Compare() (backend.Update, error) {
	u := backend.Update{Before: backend.Objects{}}
	u.After, d.shared = wholeTable(d.plan)
	remembers := func(set string) bool { return frameSets[set] == nil && !IsWatch(set) }
	// After lost events, a new table would be written without events, and leave the same doubt.
	if len(u.After) > maxRead && !slices.ContainsFunc(namesOf(u.After, setKind), remembers) && d.scope != backend.Unseen {
		return u, nil
	}
	have, err := d.read(u.After)
	if have.Has(tableKey) && have[tableKey].Text == "" {
		u.Before = have
		if d.unwatched != nil {
			dropWatch(u.Before)
			dropWatch(u.After)
		}
	}
	return u, advise(err)
}

func (d *driver) Commit(_ context.Context, u backend.Update) (backend.Written, backend.Counts, error) {
	compared := d.scope != backend.Unchanged
	d.scope = backend.Unchanged
	w, reset, err := d.commitWatching(u)
	if err != nil && compared && !u.After.Has(tableKey) {
		// What others have added may be in the way.
		whole, _ := wholeTable(d.plan)
		w, reset, err = d.commitWatching(backend.Update{After: whole})
	}
	return w, reset, advise(err)
}

// commit writes an update in one transaction. The kernel's event for a deleted rule
// or element gives its last count.
func (d *driver) commit(u backend.Update) (w backend.Written, reset backend.Counts, _ error) {
	size := 0
	for k := range u.Keys() {
		size++
		switch k.Kind {
		case chainKind:
			w.Chains++
		case elementKind:
			w.Elements++
		}
	}
	if size == 0 {
		return w, nil, nil
	}
	clients, err := d.changeClients(u)
	if err != nil {
		return w, nil, err
	}
	for _, list := range clients.forget {
		size += len(list)
	}
	for _, list := range clients.add {
		size += len(list)
	}
	removed := tally{u.Before, backend.Counts{}}
	own := backend.OwnWrite{Scope: backend.Anything, Commits: 1, Large: size > maxWatched, Visit: removed.addEvent}
	return w, removed.counts, d.Write(own, func() error { return d.writer(TableName).write(u, clients) })
}

func (d *driver) Refused() (uint64, error) {
	return netfilter.Refused(d.family, TableName, chainRefuse)
}

func (*driver) FullAffinity(p *plan.Plan) []conditions.Condition { return FullAffinity(p) }
