package render

import (
	"maps"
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

// Change holds some chains as they are, and as they are to be. A chain that only
// Before has is deleted.
type Change struct{ Before, After RuleSet }

// Update returns what makes the change in one table.
func (c Change) Update(table Table) Update {
	u := Update{Table: table.String(), Write: c.After[table]}
	for name := range c.Before[table] {
		if _, stays := u.Write[name]; !stays {
			u.Delete = append(u.Delete, name)
		}
	}
	slices.Sort(u.Delete)
	return u
}

// Update is written to one table in one atomic step.
type Update struct {
	Table string
	// List names chains to print, with their counters, before anything is written.
	List   []string
	Write  Chains
	Delete []string
	// Commands are further lines for iptables-restore, run after the chains are
	// written and before any is deleted.
	Commands []string
}

// Size returns how many chains and commands the update names.
func (u Update) Size() int { return len(u.Write) + len(u.Delete) + len(u.Commands) }

// Text returns input for iptables-restore --noflush.
//
// With nft, a large update starts with a listing. That makes iptables-nft fetch
// the chains at once, and not one by one in quadratic time. The built-in chains
// that the commands name must then exist.
func (u Update) Text(nft bool) []byte {
	const large = 1000
	if u.Size() == 0 {
		return nil
	}
	var text []byte
	line := func(parts ...string) {
		for _, part := range parts {
			text = append(text, part...)
		}
	}
	names, size := slices.Sorted(maps.Keys(u.Write)), 0
	for name, body := range u.Write {
		size += len(body) + (len(name)+len(": - [0:0]\n"))*(1+strings.Count(body, "\n"))
	}
	text = slices.Grow(text, size)
	line("*", u.Table, "\n")
	if nft {
		// nftables walks the whole table to validate any change, and is quicker when
		// it meets the chains in the order in which they were allocated.
		names, _ = u.Write.Walk(names)
		if u.Size() > large {
			line("-S\n")
		}
	}
	for _, name := range u.List {
		line("-S ", name, " -v\n")
	}
	// Declaring a chain makes or empties it. One that is to go must be emptied
	// too, as it may point at another that is to go. Legacy iptables keeps a
	// sorted list, and finds the place of each at once if they come backwards.
	for _, name := range slices.Backward(slices.Concat(u.Delete, names)) {
		line(":", name, " - [0:0]\n")
	}
	for _, name := range names {
		for rule := range strings.Lines(u.Write[name]) {
			line("-A ", name, " ", rule)
		}
	}
	for _, command := range u.Commands {
		line(command, "\n")
	}
	for _, name := range u.Delete {
		line("-X ", name, "\n")
	}
	line("COMMIT\n")
	return text
}

// Walk follows the jumps from the roots. It returns the chains as it enters
// them, and as it leaves them, which puts each before those that lead to it.
func (c Chains) Walk(roots []string) (entered, left []string) {
	seen := make(map[string]bool, len(c))
	var visit func(name string)
	visit = func(name string) {
		if !strings.HasPrefix(name, ChainPrefix) {
			return
		}
		body, exists := c[name]
		if !exists || seen[name] {
			return
		}
		entered, seen[name] = append(entered, name), true
		for rule := range strings.Lines(body) {
			visit(LastWord(rule))
		}
		left = append(left, name)
	}
	for _, name := range roots {
		visit(name)
	}
	return entered, left
}

// LastWord returns the end of a rule. In ours that is the chain or the endpoint that it leads to.
func LastWord(rule string) string {
	rule = strings.TrimSpace(rule)
	return rule[strings.LastIndexByte(rule, ' ')+1:]
}

// Text returns the whole rule set and its jumps, for iptables-restore --noflush
// on a host that has none of them.
func (r RuleSet) Text() (text []byte) {
	for _, table := range Tables() {
		u := Change{After: r}.Update(table)
		for _, jump := range Jumps() {
			flag := "-I "
			if jump.Placement == AfterDrops {
				flag = "-A "
			}
			if jump.Table == table && jump.AheadOf == "" {
				u.Commands = append(u.Commands, flag+jump.From+" -j "+jump.To)
			}
		}
		text = append(text, u.Text(false)...)
	}
	return text
}
