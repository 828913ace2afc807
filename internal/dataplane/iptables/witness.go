package iptables

import (
	"slices"

	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
	"stillproxy/render"
	"stillproxy/services"
)

// change says how much of a family's rules another program may have changed.
type change uint8

const (
	unchanged change = iota
	builtIns         // only chains that hold our jumps
	anything
)

// ownWrite is what one write of ours does to the kernel.
type ownWrite struct {
	scope   change
	commits int
	entries [2]int // that legacy tables gain, by render.Table
}

func (w *ownWrite) add(table render.Table, entries int) {
	w.commits++
	w.entries[table] += entries
}

// witness tells in microseconds what others may have changed, where reading the
// rules takes up to seconds.
type witness interface {
	// since covers the time from its last call, in which we wrote own.
	since(family services.Family, own ownWrite) (change, error)
	// lookAway comes before a write so large that watching it would slow it.
	lookAway()
	close()
}

func (t *Tools) othersChanges(own ownWrite) (change, error) {
	r := t.runner
	if r.witness == nil && !t.nft {
		r.witness = &legacyWitness{}
	} else if r.witness == nil {
		witness, err := newNFTWitness()
		if err != nil {
			return unchanged, err
		}
		r.witness = witness
	}
	return r.witness.since(t.family, own)
}

// legacyWitness compares the tables' sizes. It misses a rule that is replaced by
// another of the same size.
type legacyWitness struct{ seen [2][2]legacyTable }

func (*legacyWitness) lookAway() {}
func (*legacyWitness) close()    {}

func (w *legacyWitness) since(family services.Family, own ownWrite) (c change, err error) {
	for _, table := range render.Tables() {
		before := w.seen[family][table]
		now, failed := readLegacyTable(family, table.String())
		if failed != nil {
			// The table went with its module.
			now, err = legacyTable{}, failed
		}
		if own.commits == 0 && now != before || int(now.entries) != int(before.entries)+own.entries[table] {
			c = anything
		}
		w.seen[family][table] = now
	}
	return c, err
}

// nftWitness reads the kernel's events, and misses nothing. Commits to others'
// chains and tables cost no read. One serves both families.
type nftWitness struct {
	events  *netfilter.Events
	asker   netfilter.Socket
	lost    bool      // events were dropped, or not asked for
	next    uint32    // the generation, unless others have committed since the last event
	current [2]change // what the commit being read has touched
	// commits counts those not yet reported, by family and scope.
	commits [2][anything + 1]int
}

func newNFTWitness() (w *nftWitness, err error) {
	w = &nftWitness{}
	if w.asker, err = netfilter.Open(); err != nil {
		return nil, err
	}
	if w.events, err = netfilter.Subscribe(); err != nil {
		w.asker.Close()
		return nil, err
	}
	if w.next, err = w.asker.Generation(); err != nil {
		w.close()
	}
	return w, err
}

func (w *nftWitness) close() {
	w.events.Close()
	w.asker.Close()
}

func (w *nftWitness) lookAway() { w.lost = w.events.Listen(false) == nil || w.lost }

func (w *nftWitness) since(family services.Family, own ownWrite) (change, error) {
	expected := w.next + uint32(own.commits)
	w.commits[family][own.scope] -= own.commits
	lost, err := w.events.Drain(w.note)
	if err != nil {
		return unchanged, err
	}
	if w.lost = w.lost || lost; w.lost {
		err := w.events.Listen(true)
		if err == nil {
			w.next, err = w.asker.Generation()
		}
		if err != nil {
			return unchanged, err
		}
		// The generation still tells whether anyone else wrote at all.
		w.lost, w.current, w.commits[family] = false, [2]change{}, [anything + 1]int{}
		for f := range w.commits {
			if w.next != expected {
				w.commits[f][anything] = 1
			}
		}
	}
	commits := w.commits[family]
	w.commits[family] = [anything + 1]int{}
	for _, scope := range []change{anything, builtIns} {
		if commits[scope] != 0 {
			return scope, nil
		}
	}
	return unchanged, nil
}

func (w *nftWitness) note(event netfilter.Event) {
	attributes := event.Attributes
	var table, chain string
	switch event.Kind {
	case unix.NFT_MSG_NEWGEN:
		for family, scope := range w.current {
			w.commits[family][scope]++
		}
		w.next, w.current = netfilter.Uint32(attributes, unix.NFTA_GEN_ID), [2]change{}
	case unix.NFT_MSG_NEWRULE, unix.NFT_MSG_DELRULE:
		table, chain = netfilter.Text(attributes, unix.NFTA_RULE_TABLE), netfilter.Text(attributes, unix.NFTA_RULE_CHAIN)
	case unix.NFT_MSG_NEWCHAIN, unix.NFT_MSG_DELCHAIN:
		table, chain = netfilter.Text(attributes, unix.NFTA_CHAIN_TABLE), netfilter.Text(attributes, unix.NFTA_CHAIN_NAME)
	}
	for _, family := range services.Families() {
		switch {
		case event.Family != netfilter.Family(family) || table != render.NAT.String() && table != render.Filter.String():
		case isOurs(chain):
			w.current[family] = anything
		case holdsJump(table, chain):
			w.current[family] = max(w.current[family], builtIns)
		}
	}
}

var allJumps = render.Jumps()

func holdsJump(table, chain string) bool {
	return slices.ContainsFunc(allJumps, func(j render.Jump) bool { return j.From == chain && j.Table.String() == table })
}
