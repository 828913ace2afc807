package iptables

import (
	"context"
	"errors"
	"maps"
	"strings"

	"github.com/vishvananda/netlink/nl"

	"stillproxy/render"
)

// Kernel keeps one family's chains as they are wanted. It remembers what it
// wrote, so that a change costs one small write and no read. It is for one
// goroutine.
type Kernel struct {
	tools *Tools

	have  render.RuleSet
	known bool // have was read or written without a fault
	// seen is the fingerprint at which have was true; doubt says that someone
	// else wrote before it was taken.
	seen  fingerprint
	doubt bool
	// checksum is that of the legacy tables, taken ahead of a read; sound says
	// that the read found nothing to mend.
	checksum uint64
	sound    bool

	netfilter *nl.SocketHandle
}

// NewKernel returns a Kernel that knows nothing yet.
func NewKernel(tools *Tools) *Kernel { return &Kernel{tools: tools} }

// Close leaves the rules as they are.
func (k *Kernel) Close() {
	if k.netfilter != nil {
		k.netfilter.Close()
	}
}

// Written says what a sync wrote.
type Written struct {
	Chains, Jumps int
	// Repaired counts the chains and jumps of ours that someone else had changed.
	Repaired int
	// Read means that the kernel's rules were read and compared.
	Read bool
}

// Touched reports whether anyone else may have changed the rules since the last sync.
func (k *Kernel) Touched() bool { return k.known && (k.doubt || k.fingerprint() != k.seen) }

// Untouched reports whether it is certain that nobody has.
func (k *Kernel) Untouched() bool {
	if !k.known || !k.seen.taken || k.Touched() {
		k.checksum, k.sound = 0, false
		return false
	}
	if k.tools.nft {
		return true
	}
	sum := legacyChecksum(k.tools.family)
	k.checksum, k.sound = sum, k.sound && sum == k.checksum
	return k.sound
}

// Sync makes the kernel hold want. With verify, or when it does not know what
// the kernel holds, it reads the rules back and mends any difference. It calls
// want as late as it can, so that rendering may run beside the read.
func (k *Kernel) Sync(ctx context.Context, want func() render.RuleSet, verify bool) (Written, error) {
	var w Written
	wasKnown := k.known
	if k.known {
		var err error
		w.Chains, err = k.write(ctx, want())
		switch {
		case err == nil && !verify:
			return w, nil
		case err != nil && (errors.Is(err, errHung) || ctx.Err() != nil):
			return w, err
		case err != nil:
			// The write may have counted on a chain that someone has just removed.
			wasKnown = k.doubt
		}
	}
	chains, jumps, err := k.reconcile(ctx, want)
	w.Chains, w.Jumps, w.Read = w.Chains+chains, jumps, true
	if wasKnown {
		w.Repaired = chains + jumps
	}
	k.known = err == nil
	k.sound = k.known && k.checksum != 0
	return w, err
}

func (k *Kernel) reconcile(ctx context.Context, want func() render.RuleSet) (chains, jumps int, err error) {
	k.seen, k.doubt = k.fingerprint(), false
	dump, err := k.tools.Save(ctx)
	if err != nil {
		return 0, 0, err
	}
	k.have = dump.Ours()
	// Jumps go in ahead of the bulk, as legacy iptables copies the whole table
	// for each. They lead to empty chains until then.
	if _, err = k.write(ctx, withEntryChains(k.have)); err != nil {
		return 0, 0, err
	}
	if jumps, err = k.mendJumps(ctx, dump); err != nil {
		return 0, jumps, err
	}
	chains, err = k.write(ctx, dump.WithPinned(want()))
	k.have = want()
	return chains, jumps, err
}

func withEntryChains(have render.RuleSet) render.RuleSet {
	for _, jump := range render.Jumps() {
		if _, exists := have[jump.Table][jump.To]; !exists {
			have[jump.Table] = maps.Clone(have[jump.Table])
			have[jump.Table][jump.To] = ""
		}
	}
	return have
}

// WithPinned adds to want, empty, each leftover chain of ours that a rule of
// someone else's points at. The kernel would refuse the write that deletes it.
func (d Dump) WithPinned(want render.RuleSet) render.RuleSet {
	for _, table := range render.Tables() {
		for name, rules := range d[table.String()].Chains {
			if isOurs(name) || !strings.Contains(rules, render.ChainPrefix) {
				continue
			}
			for _, rule := range d[table.String()].Rules(name) {
				target, _ := Target(rule)
				if _, wanted := want[table][target]; isOurs(target) && !wanted {
					want[table] = maps.Clone(want[table])
					want[table][target] = ""
				}
			}
		}
	}
	return want
}

func (k *Kernel) write(ctx context.Context, want render.RuleSet) (chains int, err error) {
	if interim, needed := want.Interim(k.have); needed {
		if chains, err = k.replace(ctx, interim); err != nil {
			return 0, err
		}
	}
	rest, err := k.replace(ctx, want)
	return chains + rest, err
}

func (k *Kernel) replace(ctx context.Context, want render.RuleSet) (chains int, err error) {
	update := want.Since(k.have)
	if update.Size() > 0 {
		if err := k.step(k.growthOf(update), func() error { return k.restoreCounted(ctx, update) }); err != nil {
			k.known = false
			return 0, err
		}
	}
	k.have = want
	return update.Size(), nil
}

func (k *Kernel) growthOf(update render.Update) growth {
	var g growth
	for _, table := range render.Tables() {
		t, replaced := update[table], render.Chains{}
		if t.Size() == 0 {
			continue
		}
		for name := range t.Write {
			if old, existed := k.have[table][name]; existed {
				replaced[name] = old
			}
		}
		for _, name := range t.Delete {
			replaced[name] = k.have[table][name]
		}
		g.add(table, t.Write.Entries()-replaced.Entries())
	}
	return g
}

// step runs one write of ours, and notes whether anyone else wrote around it.
func (k *Kernel) step(g growth, write func() error) error {
	k.checksum, k.sound = 0, false
	before := k.fingerprint()
	k.doubt = k.doubt || before != k.seen
	if err := write(); err != nil {
		return err
	}
	if k.tools.nft {
		k.tools.runner.commits += uint32(g.commits)
	}
	k.seen = k.fingerprint()
	k.doubt = k.doubt || k.seen.taken && !k.seen.follows(before, g, k.tools.nft)
	return nil
}
