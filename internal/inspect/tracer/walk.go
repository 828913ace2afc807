package tracer

import (
	"cmp"
	"net/netip"
	"slices"

	"stillproxy/render"
	"stillproxy/services"
)

// Outcome is how a packet's way ends. Scripts read these words.
type Outcome string

// The outcomes.
const (
	Delivered    Outcome = "delivered"    // it leaves for an endpoint, or reaches a socket of this host
	Refused      Outcome = "refused"      // with a TCP reset or ICMP port unreachable
	Dropped      Outcome = "dropped"      // in silence
	Unreachable  Outcome = "unreachable"  // it has no route, or is rejected as if it had none
	Unanswered   Outcome = "unanswered"   // it gets there, or leaves, and no reply will reach the client
	Untranslated Outcome = "untranslated" // it is for a service, and leaves with its address
	Bypassed     Outcome = "bypassed"     // it never meets this host's rules
	Unknown      Outcome = "unknown"      // it meets a target that cannot be judged
)

// leftOut ends a way that Follow does not return: see Walk.ClassOf.
const leftOut Outcome = "left out"

const followedAlike = 100

// Target is where a packet is sent. Port 0 stands for any port.
type Target struct {
	To       netip.AddrPort
	Protocol services.Protocol
}

// Walk takes the connections of one client to one target through a host.
type Walk struct {
	Target
	Client *Client
	// Destinations, if set, makes the target stand for any address in it.
	Destinations netip.Prefix
	// Unbound walks as if neither session affinity nor a hash knew the client, and
	// WithoutOurs as if stillproxy had no rules. OneWay leaves out the reply.
	Unbound, WithoutOurs, OneWay bool
	// Direct says that the target is no service, so that nothing should translate it.
	Direct bool
	// Carrier, if set, is the IP protocol of a tunnel with no ports, in place of the target's.
	Carrier uint8
	// ClassOf, if set, tells which endpoints meet the same rules and routes. Follow
	// then leaves out the ways to all but the first followedAlike of each class.
	ClassOf func(netip.AddrPort) any

	// Doubts are the rules that Follow could not judge, and that matter.
	Doubts []*Rule
	// Steps counts the rules that it looked at.
	Steps int

	rules    *Ruleset
	host     *Host
	calls    map[position]*position
	futures  map[state]future
	copied   int         // endings, into futures
	followed map[any]int // by class
}

// groupOf returns the addresses that one stands for, if it is not exact.
func (w *Walk) groupOf(addr netip.Addr) netip.Prefix {
	switch addr {
	case w.Client.Source:
		return w.Client.Group
	case w.To.Addr():
		return w.Destinations
	}
	return netip.Prefix{}
}

// state is all that the rest of a packet's way depends on. It is comparable.
type state struct {
	// Source and To are the connection's ends after translation. Out and Via
	// are how its first packet leaves; Out is empty if that ends on this host.
	Source      netip.Addr
	To          netip.AddrPort
	Out         string
	Via         netip.Addr
	Masqueraded bool
	Looped      bool // the host sent it to itself
	Reply       bool // the first packet got through, and this is the reply
	Outcome     Outcome

	in, out        string
	mark, connmark uint32
	listed         string // the recent list that this packet was last added to
	exempt         bool   // from conntrack
	offBridge      bool   // a bridge handed it to the rules
	bridged        bool   // it goes from one port of a bridge to another

	hook     hook
	entered  int  // base chains of the hook
	priority int  // of the last of them
	settled  bool // a nat chain of this hook has changed it
	at       position
}

// position is a rule, and the rules to return to.
type position struct {
	chain  *Chain // nil between base chains
	index  int
	caller *position
}

// Packet is a share of the connections, with the story of their way.
type Packet struct {
	state
	Share float64
	Trail *Step // of the first packet

	// The rules that sent it on from a nat chain, rewrote its source, took it
	// from conntrack and ended its way.
	DirectedBy, MasqueradedBy, ExemptedBy, EndedBy *Rule
	Sticky                                         bool   // session affinity chose the endpoint
	Hashed                                         bool   // a hash of the client did
	Cause                                          string // of an outcome that no rule explains
	SourceNamed                                    bool   // the rule that rewrote its source names the new one
	Misroute                                       *Misroute

	walk   *Walk
	others *alternative
	// supposed marks a copy that only shows what might be. It is never left out.
	supposed bool
}

// Step is a chain entered. Packets that part share the steps before that.
type Step struct {
	Chain    *Chain
	By       *Rule // nil for a base chain
	Previous *Step
}

// Last returns the latest step into a chain with one of the roles, or nil.
func (p *Packet) Last(roles ...render.Role) *Step {
	s := p.Trail
	for s != nil && !slices.Contains(roles, s.Chain.Role) {
		s = s.Previous
	}
	return s
}

// Decision returns the rule of ours that had the packet refused or dropped, or nil.
func (p *Packet) Decision() *Rule {
	if s := p.Last(render.RoleRefuse, render.RoleDrop); s != nil {
		return s.By
	}
	// In nftables mode a chain ends in a drop of its own.
	if r := p.EndedBy; r != nil && r.Action == Drop && !r.Foreign() && r.Chain.Table.Native() && r.Position == len(r.Chain.Rules()) {
		return r
	}
	return nil
}

// Translated reports whether the connection goes elsewhere than the client dialled.
func (p *Packet) Translated() bool { return p.To != p.walk.To }

// TakenBy returns another program's rule that kept the packet from ours, or nil.
func (p *Packet) TakenBy() *Rule {
	if r := p.DirectedBy; p.ExemptedBy == nil && r.Foreign() && (p.Last(render.RoleDispatch) == nil || p.walk.Direct && p.Translated()) {
		return r
	}
	return p.ExemptedBy
}

// before reports whether the packet has yet to pass a priority of its first hook.
func (p *Packet) before(priority int) bool {
	return (p.hook == prerouting || p.hook == output) && p.priority < priority && !p.Looped
}

func (p *Packet) tracked() bool { return !p.exempt && !p.before(conntrackPriority) }
func (p *Packet) fromHost() bool {
	return p.Reply && p.Out == "" || !p.Reply && !p.walk.Client.Forwarded()
}

func (p *Packet) client() netip.AddrPort   { return netip.AddrPortFrom(p.walk.Client.Source, 0) }
func (p *Packet) dialled() netip.AddrPort  { return p.walk.To }
func (p *Packet) endpoint() netip.AddrPort { return p.To }

// link names the link that the packet comes in by, or goes out by.
func (p *Packet) link(outgoing bool) string {
	if outgoing {
		return p.out
	}
	return p.in
}

// from and to give the header as a rule sees it. Conntrack translates a reply back.
func (p *Packet) from() netip.AddrPort {
	switch {
	case !p.Reply:
		return netip.AddrPortFrom(p.Source, 0)
	case (p.hook == input || p.hook == postrouting) && p.priority > snatPriority:
		return p.dialled()
	}
	return p.To
}

func (p *Packet) to() netip.AddrPort {
	switch {
	case !p.Reply:
		return p.To
	case p.before(dnatPriority):
		return netip.AddrPortFrom(p.Source, 0)
	}
	return p.client()
}

func (p *Packet) end(outcome Outcome, cause string) {
	p.Outcome, p.Cause = outcome, cause
	if p.Reply && outcome != Delivered && outcome != Unknown {
		p.Outcome = Unanswered
	}
}

func (p *Packet) stop(outcome Outcome, by *Rule) {
	p.end(outcome, "")
	p.EndedBy = by
}

// fork is a rule at which a packet may go two ways.
type fork struct {
	truth
	rule    *Rule
	matched Packet
}

// resolveSteps is about what a rule of our table costs, which may ask the kernel.
const resolveSteps = 50

// advance moves p to its end, or past the next rule that only may match.
func (p *Packet) advance() *fork {
	w := p.walk
	for p.Outcome == "" {
		if p.at.chain == nil {
			p.enterBaseChain()
			continue
		}
		rules := p.at.chain.Rules()
		if p.at.index == len(rules) {
			p.leaveChain()
			continue
		}
		r, t := rules[p.at.index], yes
		p.at.index++
		if r.resolve != nil {
			r, w.Steps = r.resolve(p), w.Steps+resolveSteps
		}
		w.Steps++
		if r == nil || w.Unbound && r.affinity || w.WithoutOurs && r.Next != nil && r.Next.Role != render.RoleForeign {
			continue
		}
		if r.spreads {
			r.skips = 1 - 1/float64(len(rules)-p.at.index+1)
		}
		matches, skips := r.matches, r.skips
		if r.hashes != nil && !w.Unbound && !w.Client.Group.IsValid() {
			matches, skips = slices.Concat(matches, r.hashes), 0
			p.Hashed = p.Hashed || r.Action != Masquerade
		}
		for i := 0; i < len(matches) && t != no; i++ {
			t = min(t, matches[i](p))
		}
		switch {
		case t == no || skips == 1 || r.Action == Continue && r.change == nil:
		case t == yes && skips == 0:
			p.act(r)
		default:
			f := &fork{t, r, *p}
			f.matched.act(r)
			return f
		}
	}
	return nil
}

func (p *Packet) leaveChain() {
	if p.at.caller != nil {
		p.at = *p.at.caller
		return
	}
	p.at = position{}
	if c := p.walk.rules.hooks[p.hook][p.entered-1]; c.Drops {
		p.stop(Dropped, &Rule{Chain: c, Position: len(c.Rules()) + 1, Action: Drop})
	}
}

func (p *Packet) enter(c *Chain, by *Rule, caller *position) {
	p.at = position{chain: c, caller: caller}
	if !p.Reply {
		p.Trail = &Step{c, by, p.Trail}
	}
}

func (p *Packet) act(r *Rule) {
	p.Sticky = p.Sticky || r.affinity
	if r.change != nil {
		r.change(p)
	}
	switch r.Action {
	case Jump:
		// Equal positions get one address, so that packets in them compare equal.
		if calls := p.walk.calls; calls[p.at] == nil {
			calls[p.at] = new(p.at)
		}
		p.enter(r.Next, r, p.walk.calls[p.at])
	case Goto:
		p.enter(r.Next, r, p.at.caller)
	case Return:
		if r.Chain.Base {
			p.direct(r)
		}
		p.leaveChain()
	case Accept, Translate:
		p.direct(r)
		p.settled = p.settled || r.Action == Translate
		if w := p.walk; r.Action == Translate && w.ClassOf != nil && !p.supposed {
			class := w.ClassOf(p.To)
			w.followed[class]++
			if w.followed[class] > followedAlike {
				p.Outcome = leftOut
			}
		}
	case Masquerade:
		p.Masqueraded, p.MasqueradedBy, p.settled, p.at = true, r, true, position{}
	case Untrack:
		if !p.tracked() && !p.Reply {
			p.exempt, p.ExemptedBy = true, r
		} else if !p.tracked() && (p.Translated() || p.Masqueraded) {
			p.stop(Unanswered, r) // Nothing translates the reply back.
		}
	case Reset:
		p.stop(Refused, r)
		if p.offBridge && p.Translated() && !p.Reply {
			// The kernel hands such a reset straight to the bridge, past the nat table.
			p.end(Dropped, "by the rule "+r.String()+", whose reset comes from the endpoint's address, so that the client ignores it")
		}
	case Drop, Refuse, Reject, Opaque:
		p.stop(map[Action]Outcome{Drop: Dropped, Refuse: Refused, Reject: Unreachable, Opaque: Unknown}[r.Action], r)
	}
}

// direct ends the packet's walk through one base chain. An accept in a table
// that is not beside ours keeps nothing from us.
func (p *Packet) direct(r *Rule) {
	c := p.walk.rules.hooks[p.hook][p.entered-1]
	if c.NAT && (p.hook == prerouting || p.hook == output) && (r.Action == Translate || !c.Table.Other && !c.Table.Native()) {
		p.DirectedBy = r
	}
	p.at = position{}
}

// masquerade rewrites the source, by default to the address that the kernel would pick.
func (p *Packet) masquerade(to netip.Addr) {
	p.SourceNamed = to.IsValid()
	if !p.SourceNamed {
		to = p.walk.host.masqueradeAddress(p.out, cmp.Or(p.Via, p.To.Addr()), p.To.Addr())
	}
	p.Source = cmp.Or(to, p.Source)
}

// translate keeps what is zero. With redirect the packet goes to this host.
func (p *Packet) translate(addr netip.Addr, port uint16, redirect bool) {
	addr = cmp.Or(addr, p.To.Addr())
	if redirect {
		addr = p.walk.host.firstAddress(p.in, addr)
	}
	p.To = netip.AddrPortFrom(addr, cmp.Or(port, p.To.Port()))
}
