package explain

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// stage is one table at one netfilter hook.
type stage uint8

// The stages. Each is followed by the next, unless stageAfter says otherwise.
const (
	unsent stage = iota
	rawOutput
	mangleOutput
	natOutput
	filterOutput

	rawPrerouting
	manglePrerouting
	natPrerouting

	mangleForward
	filterForward
	manglePostrouting
	natPostrouting

	mangleInput
	filterInput
	natInput
)

var stages = [...]struct{ table, chain string }{
	rawOutput: {"raw", "OUTPUT"}, mangleOutput: {"mangle", "OUTPUT"}, natOutput: {"nat", "OUTPUT"}, filterOutput: {"filter", "OUTPUT"},
	rawPrerouting: {"raw", "PREROUTING"}, manglePrerouting: {"mangle", "PREROUTING"}, natPrerouting: {"nat", "PREROUTING"},
	mangleForward: {"mangle", "FORWARD"}, filterForward: {"filter", "FORWARD"},
	manglePostrouting: {"mangle", "POSTROUTING"}, natPostrouting: {"nat", "POSTROUTING"},
	mangleInput: {"mangle", "INPUT"}, filterInput: {"filter", "INPUT"}, natInput: {"nat", "INPUT"},
}

// enterStage does what the kernel does between two tables, and enters the next.
func (w *walker) enterStage(p *packet) {
	if p.stage = w.stageAfter(p); p.outcome != "" {
		return
	}
	next := stages[p.stage]
	// The nat table sees a flow once, and only one that conntrack follows.
	if next.table == "nat" && (!p.tracked || p.looped) {
		return
	}
	if c := w.rules.chain(next.table, next.chain); c != nil {
		p.at, p.trail = position{chain: c}, &step{chain: c, previous: p.trail}
	}
}

func (w *walker) stageAfter(p *packet) stage {
	switch p.stage {
	case unsent:
		if w.client.forwarded() {
			return rawPrerouting
		}
	case rawOutput, rawPrerouting:
		p.tracked = !p.exempt
	case filterOutput:
		// The route changes earlier, but all of OUTPUT sees the old interface.
		w.routeOut(p)
		return manglePostrouting
	case natPrerouting:
		if p.looped || w.routeIn(p) {
			return mangleInput
		}
	case filterForward:
		p.in = ""
	case natPostrouting:
		if p.out == loopback {
			p.in, p.out, p.looped = loopback, "", true
			return rawPrerouting
		}
		w.leave(p)
	case natInput:
		w.arrive(p)
	}
	return p.stage + 1
}

func (w *walker) routeOut(p *packet) {
	way := w.host.lookUp(query{to: p.to.Addr(), from: p.source, mark: p.mark})
	if p.out, p.via = way.link, way.via; way.err != nil {
		p.end(Unreachable, "this host has no route to "+p.to.Addr().String())
	}
}

// routeIn routes a packet that came in, and reports whether it is for this host.
func (w *walker) routeIn(p *packet) (local bool) {
	to := p.to.Addr()
	local = w.host.isLocal(to)
	if plain := w.host.lookUp(query{to: to}); !local && w.client.bridgeFiltered && plain.link == p.in {
		// The bridge carries it, so forwarding need not be on.
		p.out, p.via, p.bridged = p.in, plain.via, true
		return false
	}
	if setting := w.host.forwardingOff(p.in, to); !local && setting != "" {
		p.end(Dropped, "this host does not forward: run \"sysctl -w "+setting+"=1\"")
		return false
	}
	switch way := w.host.lookUp(query{to: to, from: p.source, in: p.in, mark: p.mark}); {
	case errors.Is(way.err, unix.EINVAL) || errors.Is(way.err, unix.EXDEV):
		p.end(Dropped, fmt.Sprintf("routing discards a packet from %s on %s to %s: a reverse-path filter, a martian address or a black hole", p.source, p.in, to))
	case way.err != nil:
		p.end(Unreachable, "this host has no route to "+to.String())
	case way.kind == unix.RTN_LOCAL:
		return true
	default:
		p.out, p.via = way.link, way.via
	}
	return false
}

func (w *walker) arrive(p *packet) {
	if !w.host.listens(w.target.Protocol, p.to) {
		p.end(Refused, "nothing on this host listens on "+p.to.String())
		return
	}
	p.outcome = Delivered
}

// leave judges what the rules do not show: whether an answer can come back.
func (w *walker) leave(p *packet) {
	c, to := w.client, p.to.Addr()
	translated := p.to != w.target.To
	switch {
	case p.bridged && to == c.source && w.host.lacksHairpin(c.link, c.port):
		p.end(Dropped, "the endpoint is the client itself, and its port on "+c.link+" is not in hairpin mode")
	case p.masqueraded:
		p.outcome = Delivered
	case translated && to == c.source:
		p.end(Unanswered, "the endpoint is the client itself and the source is kept, so it ignores a packet from its own address")
	case translated && p.out == c.link && !p.bridged && w.host.neighbours(c.link, c.source, to):
		cause := "client and endpoint are both on " + c.link + " and the source is kept, so the answer goes straight back, untranslated"
		if w.host.isPodBridge(c.link) {
			cause += ": the bridge does not hand its traffic to iptables (nf_call_iptables)"
		}
		p.end(Unanswered, cause)
	case w.entersOverlayFromLAN(p, translated):
		p.end(Unanswered, fmt.Sprintf("it enters the overlay (%s) with the LAN source address %s, not masqueraded, "+
			"and the far host's reverse-path filter (rp_filter) drops it", p.out, p.source))
	default:
		p.outcome = Delivered
	}
}

func (w *walker) entersOverlayFromLAN(p *packet, translated bool) bool {
	h, home := w.host, w.client.link
	if !w.client.forwarded() {
		home = h.owner(p.source)
	}
	// IPv6 has no reverse-path filter in its routing.
	return p.source.Is4() && h.isOverlay(p.out) && !h.isOverlay(home) && !h.isPod(p.source) && (translated || h.isPod(p.to.Addr()))
}
