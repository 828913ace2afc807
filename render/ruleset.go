package render

import (
	"bytes"
	"slices"
	"strings"
)

// Table is an iptables table that we write to.
type Table uint8

// The tables, in the order in which they are written.
const (
	Filter Table = iota
	NAT
)

// Tables returns both tables, in the order in which they are written.
func Tables() [2]Table { return [2]Table{Filter, NAT} }

func (t Table) String() string { return [...]string{"filter", "nat"}[t] }

// Chains maps a chain's name to its rules: a line each, without "-A NAME ".
type Chains map[string]string

// RuleSet holds our chains of one family, by Table. The zero value has none.
type RuleSet [2]Chains

// Entries returns the size of a table as legacy iptables counts it: one for
// each rule, and two for each chain.
func (c Chains) Entries() int {
	n := 2 * len(c)
	for _, body := range c {
		n += strings.Count(body, "\n")
	}
	return n
}

// Update is the least that turns one rule set into another, by Table.
type Update [2]TableUpdate

// TableUpdate is written to the kernel in one atomic step.
type TableUpdate struct {
	Write  Chains
	Delete []string
	// Commands are further lines for iptables-restore, run after the chains are
	// written and before any is deleted.
	Commands []string
}

// Since returns the update that turns have into r.
func (r RuleSet) Since(have RuleSet) Update {
	var u Update
	for table, want := range r {
		u[table].Write = Chains{}
		kept := 0
		for name, body := range want {
			old, exists := have[table][name]
			if exists {
				kept++
			}
			if !exists || old != body {
				u[table].Write[name] = body
			}
		}
		if kept == len(have[table]) {
			continue
		}
		for name := range have[table] {
			if _, stays := want[name]; !stays {
				u[table].Delete = append(u[table].Delete, name)
			}
		}
		slices.Sort(u[table].Delete)
	}
	return u
}

// Size returns how many chains and commands the update names.
func (t TableUpdate) Size() int { return len(t.Write) + len(t.Delete) + len(t.Commands) }

// Size returns how many chains and commands the update names.
func (u Update) Size() int { return u[Filter].Size() + u[NAT].Size() }

// Text returns input for iptables-restore --noflush. See TableUpdate.Text for nft.
func (u Update) Text(nft bool) []byte {
	var b bytes.Buffer
	for _, table := range Tables() {
		u[table].writeTo(&b, table.String(), nft)
	}
	return b.Bytes()
}

// Text returns input for iptables-restore --noflush, for the named table.
//
// With nft, a large update starts with a listing. That makes iptables-nft fetch
// the chains at once, and not one by one in quadratic time. The built-in chains
// that the commands name must then exist.
func (t TableUpdate) Text(table string, nft bool) []byte {
	var b bytes.Buffer
	t.writeTo(&b, table, nft)
	return b.Bytes()
}

func (t TableUpdate) writeTo(b *bytes.Buffer, table string, nft bool) {
	const large = 1000
	if t.Size() == 0 {
		return
	}
	names, size := make([]string, 0, len(t.Write)), 0
	for name, body := range t.Write {
		names = append(names, name)
		size += len(body) + (len(name)+len(": - [0:0]\n"))*(1+strings.Count(body, "\n"))
	}
	if slices.Sort(names); nft {
		names = t.Write.inWalkOrder(names)
	}
	b.Grow(size)
	line := func(parts ...string) {
		for _, part := range parts {
			b.WriteString(part)
		}
	}
	line("*", table, "\n")
	if nft && t.Size() > large {
		line("-S\n")
	}
	// Declaring a chain makes or empties it. One that is to go must be emptied
	// too, as it may point at another that is to go. Legacy iptables keeps a
	// sorted list, and finds the place of each at once if they come backwards.
	for _, name := range slices.Backward(slices.Concat(t.Delete, names)) {
		line(":", name, " - [0:0]\n")
	}
	for _, name := range names {
		for rule := range strings.Lines(t.Write[name]) {
			line("-A ", name, " ", rule)
		}
	}
	for _, command := range t.Commands {
		line(command, "\n")
	}
	for _, name := range t.Delete {
		line("-X ", name, "\n")
	}
	line("COMMIT\n")
}

// inWalkOrder puts each chain just after the one that leads to it. nftables
// walks the whole table to validate any change, and is quicker when it meets the
// chains in the order in which they were allocated.
func (c Chains) inWalkOrder(sorted []string) []string {
	order, seen := make([]string, 0, len(c)), make(map[string]bool, len(c))
	var visit func(name string)
	visit = func(name string) {
		body, written := c[name]
		if !written || seen[name] {
			return
		}
		order, seen[name] = append(order, name), true
		for rule := range strings.Lines(body) {
			if target := rule[strings.LastIndexByte(rule, ' ')+1 : len(rule)-1]; strings.HasPrefix(target, ChainPrefix) {
				visit(target)
			}
		}
	}
	for _, name := range sorted {
		visit(name)
	}
	return order
}

// Text returns the whole rule set and its jumps, for iptables-restore --noflush
// on a host that has none of them.
func (r RuleSet) Text() []byte {
	u := r.Since(RuleSet{})
	for _, jump := range Jumps() {
		if jump.AheadOf != "" {
			continue
		}
		flag := "-I "
		if jump.Placement == AfterDrops {
			flag = "-A "
		}
		u[jump.Table].Commands = append(u[jump.Table].Commands, flag+jump.From+" -j "+jump.To)
	}
	return u.Text(false)
}
