// Package tracer follows a connection's first packet, and the reply to it,
// through the live kernel: through everyone's rules, and through the kernel's
// own route lookups. It sends nothing and changes nothing.
//
// The walk knows no rule syntax. A reader (iptables.go, nft.go) makes Chains of
// Rules out of the matches and actions in this file, and hands each base chain
// to Ruleset.attach.
package tracer

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane/iptables"
	"stillproxy/internal/netfilter"
	"stillproxy/internal/plan"
	"stillproxy/render"
	"stillproxy/services"
)

type hook uint8

const (
	prerouting hook = iota
	input
	forward
	output
	postrouting
)

var hookNames = []string{"prerouting", "input", "forward", "output", "postrouting"}

// The priorities at which the kernel does its own work on a hook.
const conntrackPriority, dnatPriority, snatPriority = -200, -100, 100

// Table says who holds a chain.
type Table struct {
	Program string // "iptables", "ip6tables-legacy" or "nftables"
	Name    string // "filter", "inet firewalld"
	// Other marks the iptables variant, legacy or nft, that stillproxy does not use.
	Other bool
}

// Native reports whether the table is one of nftables' own.
func (t *Table) Native() bool { return t.Program == "nftables" }

// Chain is a list of rules.
type Chain struct {
	Table *Table
	Name  string
	Role  render.Role
	local bool // it serves a Local external traffic policy, by its name
	// Rules parses them when first called, as one packet sees few chains.
	Rules func() []*Rule

	// The rest is for a base chain, which hangs on a hook.
	Base, NAT bool
	Drops     bool // by its policy
	hook      hook
	priority  int
}

// KeepsLocal reports whether the chain serves a Local external traffic policy.
func (c *Chain) KeepsLocal() bool {
	return c.local || slices.ContainsFunc(c.Rules(), func(r *Rule) bool { return r.Next != nil && r.Next.Role == render.RolePickLocal })
}

// Action is what a rule does to a packet that it matches.
type Action uint8

// The actions.
const (
	Continue Action = iota
	Accept
	Drop
	Reset  // with a TCP reset
	Refuse // with ICMP port unreachable
	Reject // with another ICMP error
	Return
	Jump
	Goto
	Translate
	Masquerade
	Untrack
	Opaque // hands the packet to something that cannot be followed
)

// Rule is one rule, or with no Text the policy of its chain.
type Rule struct {
	Chain         *Chain
	Position      int // counting from 1
	Text, Comment string
	Action        Action
	Next          *Chain // of Jump and Goto

	// resolve, if set, returns the rule as it is for one packet, or nil if that does not match.
	resolve func(*Packet) *Rule
	matches []match
	skips   float64 // the share of matching packets that chance lets by
	// hashes stand for that chance, for one client: they test hashes of its address.
	hashes []match
	// spreads means that it takes an equal share with each of the rules that follow it.
	spreads bool
	// change sets a packet's marks, or the address for Translate and Masquerade.
	change   func(*Packet)
	affinity bool // it sends a client back to the endpoint that it had
	// These are where the ranges that it names begin, and where they have ended.
	addresses []netip.Addr
	ports     []int
}

// String spells the rule so that it can be found.
func (r *Rule) String() string {
	c := r.Chain
	switch {
	case r.Text == "":
		return "the policy of " + c.Table.Name + " " + c.Name
	case c.Table.Native():
		return r.Text + " in " + c.Table.Name + " " + c.Name
	}
	return "-t " + c.Table.Name + " -A " + c.Name + " " + r.Text
}

// Foreign reports whether there is a rule, and it is another program's.
func (r *Rule) Foreign() bool { return r != nil && r.Chain.Role == render.RoleForeign }

// Unconditional reports whether the rule matches every packet.
func (r *Rule) Unconditional() bool { return r.Text != "" && len(r.matches) == 0 && r.skips == 0 }

// byChance lets the rule take only a share of what it would take.
func (r *Rule) byChance(share float64) { r.skips = 1 - (1-r.skips)*share }

// byHash lets the rule take the clients whose hash, from 0 to of-1, is one that passes.
func (r *Rule) byHash(seed uint32, of int, share float64, passes func(hash int) bool) {
	r.byChance(share)
	r.hashes = append(r.hashes, when(func(p *Packet) bool { return passes(plan.SourceHash(p.Source, seed, of)) }))
}

// truth is three-valued: "and" is the least of two, and "or" the greatest.
type truth int8

const (
	no truth = iota - 1
	unknown
	yes
)

func truthOf(b bool) truth {
	if b {
		return yes
	}
	return no
}

// A match is one condition of a rule.
type match func(*Packet) truth

func always(t truth) match { return func(*Packet) truth { return t } }

func when(holds func(*Packet) bool) match { return func(p *Packet) truth { return truthOf(holds(p)) } }

func (m match) unless(negated bool) match {
	if negated {
		return func(p *Packet) truth { return -m(p) }
	}
	return m
}

func anyOf[T any](items []T, each func(T) match) match {
	matches := make([]match, len(items))
	for i, item := range items {
		matches[i] = each(item)
	}
	return func(p *Packet) truth {
		best := no
		for _, m := range matches {
			best = max(best, m(p))
		}
		return best
	}
}

// A field is one end of a packet or its connection. Port 0 is the client's own.
type field func(*Packet) netip.AddrPort

// addressIn takes an address, a prefix, or "first-last".
func (r *Rule) addressIn(of field, text string) match {
	from, to, _ := strings.Cut(text, "-")
	first, _ := netip.ParseAddr(from)
	last, _ := netip.ParseAddr(cmp.Or(to, from))
	if prefix, err := netip.ParsePrefix(text); err == nil {
		first, last = prefix.Masked().Addr(), lastIn(prefix)
	}
	if !first.IsValid() || !last.IsValid() {
		return always(unknown) // such as a mask with holes
	}
	return r.addressBetween(of, first, last)
}

func (r *Rule) addressBetween(of field, first, last netip.Addr) match {
	r.addresses = append(r.addresses, first, last.Next())
	return func(p *Packet) truth {
		addr := of(p).Addr()
		group := p.walk.groupOf(addr)
		if !group.IsValid() || !r.Foreign() {
			return truthOf(first.Compare(addr) <= 0 && addr.Compare(last) <= 0)
		}
		low, high, isPod := group.Masked().Addr(), lastIn(group), p.walk.host.IsPod
		switch {
		case first.Compare(low) <= 0 && high.Compare(last) <= 0:
			return yes
		case isPod(addr):
			return min(unknown, truthOf(first.Compare(high) <= 0 && low.Compare(last) <= 0))
		}
		// A rule that admits only some outsiders may well mean those who matter.
		return min(unknown, truthOf(!isPod(first) && !first.IsLoopback()))
	}
}

func lastIn(prefix netip.Prefix) netip.Addr {
	bytes := prefix.Addr().AsSlice()
	for i := range bytes {
		bytes[i] |= 0xff >> min(8, max(0, prefix.Bits()-8*i))
	}
	last, _ := netip.AddrFromSlice(bytes)
	return last
}

func (r *Rule) portIn(of field, first, last int) match {
	r.ports = append(r.ports, first, last+1)
	return func(p *Packet) truth {
		low := int(of(p).Port())
		high := low
		if p.walk.To.Port() == 0 {
			low, high = 1, 65535
		} else if low == 0 {
			low, high = 32768, 60999 // Linux's default range for clients
		}
		if first <= low && high <= last {
			return yes
		}
		return min(unknown, truthOf(first <= high && low <= last))
	}
}

var carrierNames = map[uint8][]string{unix.IPPROTO_IPIP: {"4", "ipencap", "ipv4"}, unix.IPPROTO_GRE: {"47", "gre"}}

func protocolIs(name string) match {
	return when(func(p *Packet) bool {
		if n := p.walk.Carrier; n != 0 {
			return name == "all" || slices.Contains(carrierNames[n], name)
		}
		return name == "all" || name == p.walk.Protocol.String() || name == [...]string{"6", "17", "132"}[p.walk.Protocol]
	})
}

// named takes a pattern of iptables, which may end in its wildcard.
func named(link, pattern string) bool {
	prefix, wild := strings.CutSuffix(pattern, "+")
	return link == pattern || wild && strings.HasPrefix(link, prefix)
}

func markIs(ofConnection bool, value, mask uint32) match {
	if ofConnection {
		return when(func(p *Packet) bool { return p.connmark&mask == value })
	}
	return when(func(p *Packet) bool { return p.mark&mask == value })
}

// stateIs takes a word for a connection's state, status or direction.
func stateIs(word string) match {
	if holds := states[strings.ToLower(word)]; holds != nil {
		return when(holds)
	}
	return always(no)
}

var states = map[string]func(*Packet) bool{
	"new":         func(p *Packet) bool { return p.tracked() && !p.Reply },
	"established": func(p *Packet) bool { return p.tracked() && p.Reply },
	"untracked":   func(p *Packet) bool { return p.exempt },
	"invalid":     func(p *Packet) bool { return !p.tracked() && !p.exempt },
	"dnat":        func(p *Packet) bool { return p.tracked() && p.Translated() },
	"snat":        func(p *Packet) bool { return p.tracked() && p.Source != p.walk.Client.Source },
	"confirmed":   func(p *Packet) bool { return p.Looped || p.Reply },
	"seen_reply":  func(p *Packet) bool { return p.Reply },
	"reply":       func(p *Packet) bool { return p.Reply },
	"original":    func(p *Packet) bool { return !p.Reply },
}

// routesBack is a reverse-path filter written as a rule.
func routesBack(p *Packet) bool {
	return p.in == Loopback || p.walk.host.Hop(p.from().Addr()).Device == p.in
}

// Ruleset is all the rules that one family's packets meet.
type Ruleset struct {
	family services.Family
	hooks  [postrouting + 1][]*Chain
	// What one iptables variant holds.
	Program string
	NFT     bool
	Dump    iptables.Dump
	// Unread is why iptables could not be asked, on a host that may do without it.
	Unread error
	Tables Tables
	socket func() (netfilter.Socket, error)
}

// attach hangs a base chain on its hook, ahead of others of its priority.
func (s *Ruleset) attach(c *Chain) {
	i, _ := slices.BinarySearchFunc(s.hooks[c.hook], c.priority, func(c *Chain, priority int) int { return c.priority - priority })
	s.hooks[c.hook] = slices.Insert(s.hooks[c.hook], i, c)
}

// foreignRules lists the rules of other programs that the chains hold or lead to. kube-proxy's are left out.
func foreignRules(chains ...*Chain) (rules []*Rule) {
	seen := map[*Chain]bool{nil: true}
	for i := 0; i < len(chains); i++ {
		c := chains[i]
		if seen[c] || c.Role != render.RoleForeign || c.OfKubeProxy() {
			continue
		}
		seen[c] = true
		for _, r := range c.Rules() {
			rules, chains = append(rules, r), append(chains, r.Next)
		}
	}
	return rules
}

// Class is the same for two addresses and ports that no rule of another program, no
// routing rule or table that one leads to, and no pod range tells apart.
type Class struct {
	address, port int
	pod           bool
}

// Classes returns a function that gives the Class.
func (s *Ruleset) Classes(h *Host) func(netip.AddrPort) Class {
	addresses, ports, tables := routingRuleEdges()
	for _, r := range h.ReadTable(unix.RT_TABLE_UNSPEC) {
		if tables[r.Table] && r.Table != unix.RT_TABLE_MAIN && r.Table != unix.RT_TABLE_LOCAL {
			addresses = append(addresses, r.Range.Masked().Addr(), lastIn(r.Range).Next())
		}
	}
	for _, r := range foreignRules(slices.Concat(s.hooks[:]...)...) {
		addresses, ports = append(addresses, r.addresses...), append(ports, r.ports...)
	}
	slices.SortFunc(addresses, netip.Addr.Compare)
	slices.Sort(ports)
	return func(at netip.AddrPort) (class Class) {
		class.address, _ = slices.BinarySearchFunc(addresses, at.Addr().Next(), netip.Addr.Compare)
		class.port, _ = slices.BinarySearch(ports, int(at.Port())+1)
		class.pod = h.IsPod(at.Addr())
		return class
	}
}
