package iptables

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/render"
)

// Kernel keeps one family's chains as they are wanted. It remembers what it
// wrote, so that a change costs one small write and no read. It is for one
// goroutine.
type Kernel struct {
	tools  *Tools
	reader *Tools // the same programs, for checks

	have  render.RuleSet
	known bool // have was read once
	// firewall is what Dump.HasFirewall said at the last read.
	firewall bool
	// unsure names the chains of writes that failed, perhaps half-way.
	unsure chainSet
	failed bool // the last write did
	// doubt is what others may have changed since the last check began. blind
	// means that the kernel does not tell.
	doubt change
	blind bool
	// soundChecksum is that of legacy tables in which a check found all in order.
	soundChecksum uint64

	check     *check
	checkDue  bool
	restUntil time.Time
	unread    error // why the last check failed
}

// NewKernel returns a Kernel that knows nothing yet.
func NewKernel(tools *Tools) *Kernel {
	reader := *tools
	reader.runner = &Runner{}
	return &Kernel{tools: tools, reader: &reader}
}

// Close leaves the rules as they are.
func (k *Kernel) Close() {
	if k.check != nil {
		k.check.cancel()
		<-k.check.done
	}
}

// Sync makes the kernel hold want. The first call reads the rules, and calls
// want as late as it can so that rendering may run meanwhile. Later calls never
// wait for a read: verify starts one if anything may differ, Runner.Checked is
// called when it is over, and the next Sync repairs what it found.
func (k *Kernel) Sync(ctx context.Context, want func() render.RuleSet, verify bool) (w backend.Written, err error) {
	if !k.known {
		k.observe(ownWrite{})
		k.doubt = unchanged
		c := &check{scope: anything}
		if c.dump, err = k.tools.Save(ctx); err != nil {
			return w, err
		}
		w, err = k.repair(ctx, c, want)
		w.Repaired, k.known = 0, err == nil
		return w, err
	}
	if c := k.finishedCheck(); c != nil {
		w, err = k.repair(ctx, c, want)
	} else {
		w.Chains, err = k.write(ctx, want())
		// A write that fails may have counted on a chain that someone has removed.
		verify = verify || err != nil && k.unread == nil
	}
	if k.checkDue = k.checkDue || verify; k.checkDue && k.check == nil {
		k.checkDue = false
		k.checkIfInDoubt(ctx)
	}
	return w, err
}

// repair writes want over what a check found.
func (k *Kernel) repair(ctx context.Context, c *check, wanted func() render.RuleSet) (w backend.Written, err error) {
	hadFirewall := k.firewall
	w.Read, k.firewall = true, c.dump.HasFirewall()
	want, changed := wanted(), k.believe(c)
	// Jumps go in ahead of the bulk, as legacy iptables copies the whole table
	// for each. They lead to empty chains until then.
	if _, err = k.replace(ctx, withEntryChains(k.have, want), chainSet{}); err != nil {
		return w, err
	}
	if w.Jumps, err = k.repairJumps(ctx, c.dump, want); err != nil {
		return w, err
	}
	if w.Chains, err = k.write(ctx, c.dump.WithPinned(want)); err != nil {
		return w, err
	}
	// Accepts that come and go with a firewall are no repair.
	if k.have, w.Repaired = want, changed; translates(want) || hadFirewall == k.firewall {
		w.Repaired += w.Jumps
	}
	if w.Chains+w.Jumps+len(c.written[render.NAT])+len(c.written[render.Filter]) == 0 {
		k.soundChecksum = c.checksum
	}
	return w, nil
}

func translates(rules render.RuleSet) bool { return len(rules[render.NAT]) > 0 }

func has(rules render.RuleSet, jump render.Jump) bool {
	_, exists := rules[jump.Table][jump.To]
	return exists
}

func withEntryChains(have, want render.RuleSet) render.RuleSet {
	for _, jump := range render.Jumps() {
		if has(want, jump) && !has(have, jump) {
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
				if _, wanted := want[table][target]; isOurs(target) && !wanted && !isJump(name, rule) {
					want[table] = maps.Clone(want[table])
					want[table][target] = ""
				}
			}
		}
	}
	return want
}

func (k *Kernel) write(ctx context.Context, want render.RuleSet) (chains int, err error) {
	if interim, needed := want.Interim(k.have); needed && translates(want) {
		if chains, err = k.replace(ctx, interim, k.unsure); err != nil {
			return 0, err
		}
	}
	rest, err := k.replace(ctx, want, k.unsure)
	return chains + rest, err
}

// replace writes the chains that differ, and those named in also.
func (k *Kernel) replace(ctx context.Context, want render.RuleSet, also chainSet) (chains int, err error) {
	update := want.Since(k.have)
	for table, names := range also {
		for name := range names {
			if rules, wanted := want[table][name]; wanted {
				update[table].Write[name] = rules
			} else if _, had := k.have[table][name]; !had {
				update[table].Delete = append(update[table].Delete, name)
			}
		}
		slices.Sort(update[table].Delete)
	}
	if update.Size() > 0 {
		if k.check != nil {
			k.check.written.add(update)
		}
		if err := k.step(k.effectOf(update), update.Size(), func() error { return k.restoreCounted(ctx, update) }); err != nil {
			k.unsure.add(update)
			return 0, err
		}
	}
	k.have = want
	for _, names := range also {
		clear(names)
	}
	return update.Size(), nil
}

func (k *Kernel) effectOf(update render.Update) ownWrite {
	g := ownWrite{scope: anything}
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
func (k *Kernel) step(own ownWrite, chains int, write func() error) error {
	k.soundChecksum = 0
	k.observe(ownWrite{})
	if witness := k.tools.runner.witness; witness != nil && chains > pieceSize {
		witness.lookAway()
	}
	err := write()
	if err != nil {
		own, k.doubt = ownWrite{}, anything
	}
	k.observe(own)
	return err
}
