package nftables

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/google/nftables"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/netfilter"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

const (
	// The events of a larger write would slow it. Its counters start again.
	maxWatched = 2000
	// A write that takes longer is taken for hung.
	writeLimit = 5 * time.Minute
)

// The kernel lists a set in quadratic time, so a larger table is replaced unread,
// unless it remembers clients.
var maxRead = 250_000

// Backend serves one family from our table. It opens no socket until it is first used.
type Backend struct {
	family services.Family
	alive  func()

	// mu is held during a write, so that counters are never read half carried over.
	mu       sync.Mutex
	reader   reader
	port     uint32            // of the reader's socket, which the events of our commits carry
	events   *netfilter.Events // of all tables
	inKernel *plan.Plan        // nil when the table must be read
	hairpins hairpins
	drifted  bool // someone else has changed the table
	unsure   bool // or may have, as events were lost
	carried  map[services.Name]*carried
}

// New returns a back end that knows nothing of the kernel yet.
func New(family services.Family, hooks backend.Hooks) *Backend {
	return &Backend{family: family, alive: hooks.Alive, carried: map[services.Name]*carried{}}
}

func (b *Backend) open() error {
	if b.events != nil {
		return nil
	}
	socket, err := netfilter.Open()
	if err != nil {
		return err
	}
	if b.port, err = socket.Socket.GetPid(); err == nil {
		b.events, err = netfilter.Subscribe()
	}
	if err != nil {
		socket.Close()
		return err
	}
	b.reader = reader{socket, b.family}
	return nil
}

// Close implements backend.Backend.
func (b *Backend) Close() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.inKernel = nil; b.events != nil {
		b.events.Close()
		b.reader.Close()
	}
}

// Present implements backend.Backend.
func (b *Backend) Present(context.Context) (bool, error) {
	chains, err := chainsOf(b.family, TableName)
	return chains >= 0, err
}

// Checking implements backend.Backend. Reading back is part of a Sync.
func (*Backend) Checking() bool { return false }

// Problems implements backend.Backend.
func (*Backend) Problems() []string { return nil }

// Drifted implements backend.Backend.
func (b *Backend) Drifted() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.inKernel != nil {
		b.observe(func(netfilter.Event) {})
	}
	return b.drifted || b.unsure
}

// observe reads the queued events, and hands on those of our own writes.
func (b *Backend) observe(own func(netfilter.Event)) {
	lost, _ := b.events.Drain(func(e netfilter.Event) {
		switch {
		case e.Family != netfilter.Family(b.family) || netfilter.Text(e.Attributes, tableAttribute) != TableName:
		case e.Sender == b.port:
			own(e)
		default:
			b.drifted = true
		}
	})
	b.unsure = b.unsure || lost
}

// Sync implements backend.Backend. Events tell of every change by others, so
// there is never more to verify.
func (b *Backend) Sync(_ context.Context, change plan.Delta, _ bool) (w backend.Written, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	defer b.keepAlive()()
	if err := b.open(); err != nil {
		return w, advise(err)
	}
	b.observe(func(netfilter.Event) {})
	if b.inKernel != nil && b.inKernel == change.From && !b.drifted && !b.unsure {
		if w, err = b.apply(change); err == nil {
			b.inKernel = change.To
			return w, nil
		}
	}
	known, expected := b.inKernel != nil, 0
	if b.inKernel = nil; known {
		before, after, _ := b.tablesOf(change)
		expected = after.since(before).size()
	}
	if w, err = b.resync(change.To); err != nil {
		return backend.Written{}, advise(err)
	}
	if b.inKernel = change.To; known {
		w.Repaired = max(0, w.Repaired-expected)
	} else {
		w.Repaired = 0
	}
	return w, nil
}

// keepAlive gives signs of life while the kernel works on a large table.
func (b *Backend) keepAlive() (stop func()) {
	done := make(chan struct{})
	timer := time.AfterFunc(time.Second, func() {
		for limit := time.After(writeLimit); b.alive != nil; {
			b.alive()
			select {
			case <-time.After(time.Second):
			case <-limit:
				return
			case <-done:
				return
			}
		}
	})
	return func() {
		timer.Stop()
		close(done)
	}
}

// tablesOf returns the parts of the table that a change concerns, and what it adds to each hairpin.
func (b *Backend) tablesOf(change plan.Delta) (before, after *table, uses hairpins) {
	before, after, uses = newTable(b.family), newTable(b.family), hairpins{}
	if change.From != nil && change.HostChanged() {
		before.addFrame(change.From.Host)
		after.addFrame(change.To.Host)
	}
	for _, c := range change.Services {
		before.addService(c.Before)
		after.addService(c.After)
		uses.add(c.Before, -1)
		uses.add(c.After, 1)
	}
	for addr, more := range uses {
		if b.hairpins[addr] > 0 {
			before.addHairpin(addr)
		}
		if b.hairpins[addr]+more > 0 {
			after.addHairpin(addr)
		}
	}
	return before, after, uses
}

// apply costs as much as the change.
func (b *Backend) apply(change plan.Delta) (backend.Written, error) {
	before, after, uses := b.tablesOf(change)
	u := after.since(before)
	lost := backend.Counts{}
	if err := b.commit(u, false, func(e netfilter.Event) { before.addRemoved(lost, e) }); err != nil {
		return backend.Written{}, err
	}
	for addr, more := range uses {
		if b.hairpins[addr] += more; b.hairpins[addr] == 0 {
			delete(b.hairpins, addr)
		}
	}
	b.carry(change, lost)
	return backend.Written{Chains: u.chains(), Elements: u.elements}, nil
}

// resync writes what the kernel's table lacks. Repaired is the size of that.
func (b *Backend) resync(p *plan.Plan) (w backend.Written, err error) {
	want, uses := wholeTable(p)
	// A new table would be written without events, and leave the same doubt.
	onlyUnsure := b.unsure && !b.drifted
	b.drifted, b.unsure, b.hairpins = false, false, uses
	var have *table
	if len(want.elements) <= maxRead || len(want.sets) > len(frameSets) || onlyUnsure {
		if have, err = b.reader.read(want); err != nil {
			return w, fmt.Errorf("cannot read nftables: %w", err)
		}
	}
	var u *update
	if have != nil {
		u = want.since(have)
		err = b.commit(u, false, func(netfilter.Event) {})
	}
	// What others have added may be in the way.
	if have == nil || err != nil {
		u = want.since(newTable(b.family))
		err = b.commit(u, true, func(netfilter.Event) {})
	}
	return backend.Written{Chains: u.chains(), Elements: u.elements, Repaired: u.size(), Read: true}, err
}

// commit writes an update in one transaction, and hands on its events.
func (b *Backend) commit(u *update, replace bool, own func(netfilter.Event)) error {
	if u.size() == 0 {
		return nil
	}
	clients, err := b.renewClients(u)
	if err != nil {
		return err
	}
	if u.size()+clients > maxWatched {
		defer b.reader.LookAway()()
	}
	if err := b.reader.writer(TableName).write(u, replace); err != nil {
		return err
	}
	b.observe(own)
	return nil
}

// renewClients has an update write the clients again whose rule it rewrites, and counts
// them. One would keep its first timeout, and once it has longer left than that, the
// kernel refuses to load the saved ruleset.
func (b *Backend) renewClients(u *update) (n int, err error) {
	u.clients = map[string][]nftables.SetElement{}
	read := map[string]bool{}
	for _, chain := range u.writeChains {
		name := u.to.chains[chain].clients
		// A release that kept a set for each port named it after the chain.
		for _, from := range []string{name, "clients/" + strings.TrimPrefix(chain, "to/")} {
			if _, exists := u.from.sets[from]; !exists || name == "" || read[from] {
				continue
			}
			read[from] = true
			messages, err := b.reader.elements(from)
			if err != nil {
				return 0, err
			}
			for _, message := range messages {
				eachElement(message, func(k elementKey, _ element, _ []byte) {
					client := nftables.SetElement{Key: []byte(k.key), Timeout: u.to.sets[name].timeout}
					u.clients[name] = append(u.clients[name], client)
					n++
				})
			}
		}
	}
	return n, nil
}
