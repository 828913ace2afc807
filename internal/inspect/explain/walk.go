package explain

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"stillproxy/render"
)

// state is all that the rest of a packet's way depends on. It is comparable.
type state struct {
	source         netip.Addr
	to             netip.AddrPort
	in, out        string
	mark, connmark uint32
	listed         string // the recent list that this packet was last added to

	tracked, exempt bool // by conntrack; exempt is NOTRACK
	masqueraded     bool
	bridged         bool // it goes from one port of a bridge to another
	looped          bool // the host sent it to itself

	stage   stage
	at      position
	outcome Outcome // once it is decided
}

// position is a rule, and the rules to return to.
type position struct {
	chain  *chain // nil between stages
	index  int
	caller *position
}

// packet is a flow's first packet, with the story of its way so far.
type packet struct {
	state
	share float64
	via   netip.Addr
	trail *step

	// The rules that sent it on from the nat table, rewrote its source, took it
	// from conntrack and ended its way.
	directedBy, masqueradedBy, exemptedBy, endedBy *rule
	sticky                                         bool
	cause                                          string // of an outcome that no rule gave
}

// step is a chain entered. Packets that part share the steps before that.
type step struct {
	chain    *chain
	by       *rule // nil for a built-in chain
	previous *step
}

// last returns the latest step into a chain with one of the roles, or nil.
func (p *packet) last(roles ...render.Role) *step {
	s := p.trail
	for s != nil && !slices.Contains(roles, s.chain.role) {
		s = s.previous
	}
	return s
}

func (p *packet) end(outcome Outcome, cause string) { p.outcome, p.cause = outcome, cause }

// walker takes the packets of one client and target through the rules.
type walker struct {
	rules  *ruleSet
	host   *host
	client *client
	target Target
	// unbound walks as if session affinity did not know the client.
	unbound bool

	futures map[state]future
	copied  int     // endings, into futures
	doubts  []*rule // those that cannot be judged, and matter
}

// fork is a rule at which a packet may go two ways.
type fork struct {
	finding
	rule    *rule
	matched packet
}

// advance moves p to its end, or past the next rule that only may match.
func (w *walker) advance(p *packet) *fork {
	for p.outcome == "" {
		switch c := p.at.chain; {
		case c == nil:
			w.enterStage(p)
		case p.at.index == len(c.rules):
			w.leaveChain(p)
		default:
			r := c.rules[p.at.index]
			if p.at.index++; isHarmless(r) || w.unbound && r.binds() {
				continue
			}
			f := w.judge(r, p)
			if f.truth == yes && f.chance == 1 {
				w.act(r, p)
			} else if f.truth != no {
				matched := *p
				w.act(r, &matched)
				return &fork{f, r, matched}
			}
		}
	}
	return nil
}

func (w *walker) leaveChain(p *packet) {
	if p.at.caller != nil {
		p.at = *p.at.caller
		return
	}
	p.at = position{}
	hook := stages[p.stage]
	if w.rules.chain(hook.table, hook.chain).policy == "DROP" {
		p.end(Dropped, "no rule accepts it, and the policy of "+hook.table+" "+hook.chain+" is DROP")
	}
}

// harmless lists the targets that decide nothing about where a packet goes.
var harmless = []string{
	"", "AUDIT", "CHECKSUM", "CLASSIFY", "CONNSECMARK", "DSCP", "ECN", "HL", "IDLETIMER", "LED", "LOG", "NFLOG",
	"RATEEST", "SECMARK", "SET", "TCPMSS", "TCPOPTSTRIP", "TEE", "TOS", "TRACE", "TTL", "ULOG",
}

func isHarmless(r *rule) bool {
	return slices.Contains(harmless, r.target) && !r.remembers() || r.target == "CT" && !r.options.has("--notrack")
}

func (r *rule) remembers() bool {
	return slices.ContainsFunc(r.matches, func(m match) bool { return m.module == "recent" })
}

// binds reports whether the rule sends a client back to the endpoint that it had.
func (r *rule) binds() bool {
	return (r.chain.role == render.RolePick || r.chain.role == render.RolePickLocal) &&
		slices.ContainsFunc(r.matches, func(m match) bool { return m.options.has("--update") })
}

func (w *walker) act(r *rule, p *packet) {
	p.sticky = p.sticky || r.binds()
	if next := w.rules.chain(r.chain.table, r.target); next != nil {
		caller := p.at.caller
		if !r.goes {
			caller = w.rules.intern(p.at)
		}
		p.at, p.trail = position{chain: next, caller: caller}, &step{next, r, p.trail}
		return
	}
	switch r.target {
	case "RETURN":
		if r.chain.policy != "" {
			p.direct(r)
		}
		w.leaveChain(p)
	case "ACCEPT":
		p.direct(r)
	case "DROP":
		p.outcome, p.endedBy = Dropped, r
	case "REJECT":
		w.reject(r, p)
	case "MARK", "CONNMARK":
		setMark(r, p)
	case "NOTRACK", "CT":
		if !p.tracked {
			p.exempt, p.exemptedBy = true, r
		}
	case "DNAT", "REDIRECT":
		w.translate(r, p)
	case "MASQUERADE", "SNAT":
		w.masquerade(r, p)
	default:
		if !slices.Contains(harmless, r.target) {
			p.outcome, p.endedBy = Unknown, r
		}
	}
}

func (w *walker) reject(r *rule, p *packet) {
	p.endedBy = r
	switch with, _ := r.options.find("--reject-with"); {
	case with == "tcp-reset" && w.client.bridgeFiltered && p.to != w.target.To:
		// The kernel hands such a reset straight to the bridge, past the nat table.
		p.end(Dropped, "by the rule "+r.String()+", whose reset comes from the endpoint's address, so that the client ignores it")
	case with == "tcp-reset" || strings.HasSuffix(with, "port-unreachable"):
		p.outcome = Refused
	default:
		p.outcome = Unreachable
	}
}

// direct ends the packet's walk through one table.
func (p *packet) direct(r *rule) {
	if p.stage == natPrerouting || p.stage == natOutput {
		p.directedBy = r
	}
	p.at = position{}
}

func setMark(r *rule, p *packet) {
	mask := func(name string) uint32 {
		text, _ := r.options.find(name)
		return number(cmp.Or(text, allBits))
	}
	text, _ := r.options.find("--set-xmark")
	value, bits := valueAndMask(text)
	switch {
	case r.target == "MARK":
		p.mark = p.mark&^bits ^ value
	case !p.tracked:
	case r.options.has("--save-mark"):
		p.connmark = p.connmark&^mask("--ctmask") ^ p.mark&mask("--nfmask")
	case r.options.has("--restore-mark"):
		p.mark = p.mark&^mask("--nfmask") ^ p.connmark&mask("--ctmask")
	default:
		p.connmark = p.connmark&^bits ^ value
	}
}

func (w *walker) translate(r *rule, p *packet) {
	to, _ := r.options.find("--to-destination")
	if r.target == "REDIRECT" {
		to = w.host.firstAddress(p.in, p.to.Addr()).String()
		if port, given := r.options.find("--to-ports"); given {
			to = "[" + to + "]:" + port
		}
	}
	translated, single := parseDestination(to, p.to)
	if !single {
		p.outcome, p.endedBy = Unknown, r
		return
	}
	p.to = translated
	p.direct(r)
}

// parseDestination reads "ip", "ip:port", "[ip]:port" or ":port". A range is not single.
func parseDestination(text string, old netip.AddrPort) (to netip.AddrPort, single bool) {
	if addr, err := netip.ParseAddr(strings.Trim(text, "[]")); err == nil {
		return netip.AddrPortFrom(addr, old.Port()), true
	}
	cut := strings.LastIndexByte(text, ':')
	port := number(text[cut+1:])
	if cut <= 0 {
		return netip.AddrPortFrom(old.Addr(), uint16(port)), port != 0
	}
	addr, err := netip.ParseAddr(strings.Trim(text[:cut], "[]"))
	return netip.AddrPortFrom(addr, uint16(port)), err == nil && port != 0
}

func (w *walker) masquerade(r *rule, p *packet) {
	if to, given := r.options.find("--to-source"); given {
		// Of a range, the first address stands for all.
		first, _, _ := strings.Cut(to, "-")
		if source, ok := parseDestination(first, netip.AddrPortFrom(p.source, 0)); ok {
			p.source = source.Addr()
		}
	} else if source := w.host.masqueradeAddress(p.out, cmp.Or(p.via, p.to.Addr()), p.to.Addr()); source.IsValid() {
		p.source = source
	}
	p.masqueraded, p.masqueradedBy, p.at = true, r, position{}
}
