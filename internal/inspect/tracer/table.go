package tracer

import (
	"cmp"
	"net/netip"
	"sync"

	"stillproxy/internal/dataplane/nftables"
)

// ownTable makes the chains of our table in nftables mode.
type ownTable struct {
	*Table
	live   *nftables.Live
	chains map[string]*Chain
}

func (s *Ruleset) attachOwnTable(live *nftables.Live) {
	t := &ownTable{&Table{Program: "nftables", Name: nftFamily(s.family) + " " + nftables.TableName}, live, map[string]*Chain{}}
	for _, base := range live.Bases {
		if c := t.chain(base.Name); base.Hook <= int(postrouting) {
			c.Base, c.NAT, c.Drops, c.hook, c.priority = true, base.NAT, base.Drops, hook(base.Hook), base.Priority
			s.attach(c)
		}
	}
}

func (t *ownTable) chain(name string) *Chain {
	if name == "" || t.chains[name] != nil {
		return t.chains[name]
	}
	c := &Chain{Table: t.Table, Name: name}
	c.Role, c.local = nftables.RoleOf(name)
	c.Rules = sync.OnceValue(func() (rules []*Rule) {
		for i, live := range t.live.Rules(name) {
			rules = append(rules, t.rule(Rule{Chain: c, Position: i + 1, Text: live.Text}, live))
		}
		return rules
	})
	t.chains[name] = c
	return c
}

// rule returns one that becomes a plain rule for each packet, by what its maps hold for that.
func (t *ownTable) rule(r Rule, live *nftables.LiveRule) *Rule {
	general, made := t.with(r, live.Effect), map[nftables.Effect]*Rule{}
	general.resolve = func(p *Packet) *Rule {
		h, from, to := p.walk.host, p.from().Addr(), p.to()
		e, matches := live.Apply(&nftables.Packet{
			From: from, To: to, Dialled: p.dialled(), Protocol: p.walk.Protocol, Mark: p.mark, ConnMark: p.connmark,
			In: p.in, Out: p.out, OutIndex: h.Named(p.out).Index,
			FromHost: h.IsLocal(from), ToHost: h.IsLocal(to.Addr()), Translated: p.Translated(), Invalid: !p.tracked(), Reply: p.Reply, Untracked: p.exempt,
		})
		if matches && made[e] == nil {
			made[e] = t.with(r, e)
		}
		return made[e]
	}
	return general
}

var ownActions = map[string]Action{
	"": Continue, "accept": Accept, "drop": Drop, "reset": Reset, "refuse": Refuse, "reject": Reject,
	"return": Return, "jump": Jump, "goto": Goto, "nat": Translate, "redir": Translate, "masq": Masquerade, "notrack": Untrack,
}

func (t *ownTable) with(r Rule, e nftables.Effect) *Rule {
	action, known := ownActions[e.Verb]
	if !known {
		action = Opaque
	}
	if e.Unsure {
		r.matches = []match{always(unknown)}
	}
	r.Action, r.Next, r.Comment, r.skips, r.affinity = action, t.chain(e.Chain), e.Comment, 1-e.Chance, e.Affinity
	r.change = func(p *Packet) {
		p.mark, p.connmark = e.Mark, e.ConnMark
		switch action {
		case Translate:
			p.translate(e.Target.Addr(), e.Target.Port(), e.Verb == "redir")
		case Masquerade:
			p.masquerade(netip.Addr{})
		default:
		}
	}
	return &r
}

// translate keeps what is zero. With redirect the packet goes to this host.
func (p *Packet) translate(addr netip.Addr, port uint16, redirect bool) {
	if addr = cmp.Or(addr, p.To.Addr()); redirect {
		addr = p.walk.host.firstAddress(p.in, addr)
	}
	p.To = netip.AddrPortFrom(addr, cmp.Or(port, p.To.Port()))
}
