package iptables

import (
	"context"
	"maps"
	"time"

	"stillproxy/render"
)

// check is one read of the kernel's rules. It runs beside the writes, which
// never wait for it.
type check struct {
	scope  change
	cancel context.CancelFunc
	// written names the chains that we have written since it began: what it read
	// of those is out of date.
	written chainSet
	// checksum is that of the legacy tables when it began, or zero.
	checksum uint64

	done chan struct{} // closed when the rest is set
	dump Dump
	err  error
	took time.Duration
}

// chainSet holds chain names by render.Table.
type chainSet [2]map[string]bool

func (s *chainSet) add(update render.Update) {
	for table, t := range update {
		if s[table] == nil {
			s[table] = map[string]bool{}
		}
		for name := range t.Write {
			s[table][name] = true
		}
		for _, name := range t.Delete {
			s[table][name] = true
		}
	}
}

// Checking reports whether a read is under way, or waits for a Sync to use it.
func (k *Kernel) Checking() bool { return k.check != nil }

// Touched reports whether someone else may have changed the rules, and it is
// time to look.
func (k *Kernel) Touched() bool {
	k.observe(ownWrite{})
	return k.known && k.doubt != unchanged && k.check == nil && !time.Now().Before(k.restUntil)
}

func (k *Kernel) observe(own ownWrite) {
	seen, err := k.tools.othersChanges(own)
	k.doubt, k.blind = max(k.doubt, seen), err != nil
}

// checkIfInDoubt starts a read unless it is certain that nothing has changed.
func (k *Kernel) checkIfInDoubt(ctx context.Context) {
	k.observe(ownWrite{})
	var checksum uint64
	if k.doubt == unchanged && !k.tools.nft {
		if checksum = legacyChecksum(k.tools.family); checksum == 0 || checksum != k.soundChecksum {
			k.doubt = anything
		}
	}
	if k.blind {
		k.doubt = anything
	}
	if k.doubt != unchanged {
		k.startCheck(ctx).checksum = checksum
	}
}

func (k *Kernel) startCheck(ctx context.Context) *check {
	ctx, cancel := context.WithCancel(ctx)
	c := &check{scope: k.doubt, cancel: cancel, done: make(chan struct{})}
	if len(k.have[render.NAT]) <= pieceSize {
		// Reading all costs no more.
		c.scope = anything
	}
	k.check, k.doubt = c, unchanged
	k.reader.runner.Rules = max(k.reader.runner.Rules, k.tools.runner.Rules)
	wake := k.tools.runner.Checked
	go func() {
		defer cancel()
		began := time.Now()
		if c.scope == builtIns {
			c.dump, c.err = k.reader.saveBuiltIns(ctx)
		} else {
			c.dump, c.err = k.reader.Save(ctx)
		}
		c.took = time.Since(began)
		close(c.done)
		if wake != nil {
			wake()
		}
	}()
	return c
}

// finishedCheck returns the check once it is over, and then only once.
func (k *Kernel) finishedCheck() *check {
	c := k.check
	if c == nil {
		return nil
	}
	select {
	case <-c.done:
	default:
		return nil
	}
	// A host whose other rules change all the time must not cost a whole core.
	k.check, k.restUntil = nil, time.Now().Add(min(2*c.took, 2*time.Second))
	k.tools.runner.Rules = max(k.tools.runner.Rules, k.reader.runner.Rules)
	if k.unread = c.err; c.err != nil {
		k.doubt = max(k.doubt, c.scope)
		return nil
	}
	return c
}

// believe replaces what we remember with what the check read, and returns how
// many chains someone else had changed.
func (k *Kernel) believe(c *check) (changed int) {
	if c.scope != anything {
		return 0
	}
	found := c.dump.Ours()
	for table, written := range c.written {
		for name := range written {
			if rules, exists := k.have[table][name]; exists {
				found[table][name] = rules
			} else {
				delete(found[table], name)
			}
		}
	}
	for table, t := range k.have.Since(found) {
		for name := range t.Write {
			if !k.unsure[table][name] {
				changed++
			}
		}
		for _, name := range t.Delete {
			if !k.unsure[table][name] && found[table][name] != "" {
				changed++
			}
		}
		maps.DeleteFunc(k.unsure[table], func(name string, _ bool) bool { return !c.written[table][name] })
	}
	k.have = found
	return changed
}
