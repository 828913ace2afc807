package tracer

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/netip"

	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
	"stillproxy/render"
	"stillproxy/route"
	"stillproxy/services"
)

// Misroute is a route lookup that ended a packet's way.
type Misroute struct {
	// Main is the main table's route, where a routing rule overrides that.
	Main netip.Prefix
	// Sysctl is the setting that would let the packet by, as "name=value".
	Sysctl string
	// Bridge would let the packet by without bridge netfilter.
	Bridge string
}

// enterBaseChain goes on to the hook's next chain, or does what the kernel does after the hook.
func (p *Packet) enterBaseChain() {
	w := p.walk
	if chains := w.rules.hooks[p.hook]; p.entered < len(chains) {
		c := chains[p.entered]
		p.entered, p.priority = p.entered+1, c.priority
		// A nat chain sees a connection once, and only one that conntrack follows.
		if (!c.NAT || p.tracked() && !p.Looped && !p.Reply && !p.settled) && (!w.WithoutOurs || c.Role == render.RoleForeign) {
			p.enter(c, nil, nil)
		}
		return
	}
	p.priority = math.MaxInt
	switch p.hook {
	case output:
		// The route changes earlier, but all of OUTPUT sees the old interface.
		p.route(route.Query{To: p.to().Addr(), From: p.from().Addr(), Mark: p.mark})
		p.reach(postrouting)
	case prerouting:
		if p.Looped || p.routeIn() {
			p.reach(input)
		} else {
			p.reach(forward)
		}
	case forward:
		p.in = ""
		p.reach(postrouting)
	case postrouting:
		p.leave()
	case input:
		if !p.Reply && w.Carrier == 0 && !w.host.listens(w.Protocol, p.To) {
			p.end(Refused, "nothing on this host listens on "+p.To.String())
		} else {
			p.turnBack()
		}
	}
}

func (p *Packet) reach(next hook) {
	p.hook, p.entered, p.priority, p.settled = next, 0, math.MinInt, false
}

func (p *Packet) leaveBy(link string, via netip.Addr) {
	if p.out = link; !p.Reply {
		p.Out, p.Via = link, via
	}
}

// routeIn routes a packet that came in, and reports whether it is for this host.
func (p *Packet) routeIn() (local bool) {
	h, to := p.walk.host, p.to().Addr()
	local = h.IsLocal(to)
	if plain := h.Hop(to); !local && p.offBridge && plain.Device == p.in {
		// The bridge carries it, so forwarding need not be on.
		p.leaveBy(p.in, plain.Via)
		p.bridged = true
		if c := p.walk.Client; !p.Reply && p.Translated() && c.port == h.portTo(p.in, cmp.Or(plain.Via, to)) && !h.turnsBack(p.in, c.port) {
			p.end(Dropped, fmt.Sprintf("with bridge netfilter, %s itself forwards the translated packet, and does not send it back out of %s, where it came in", p.in, c.port))
			p.Misroute = &Misroute{Bridge: p.in}
		}
		return false
	}
	if setting := h.forwardingOff(p.in, to); !local && setting != "" {
		p.end(Dropped, "this host does not forward: run \"sysctl -w "+setting+"=1\"")
		p.Misroute = &Misroute{Sysctl: setting + "=1"}
		return false
	}
	return p.route(route.Query{To: to, From: p.from().Addr(), In: p.in, Mark: p.mark})
}

// route asks the kernel, which applies its routing rules and its reverse-path filter.
func (p *Packet) route(q route.Query) (local bool) {
	h := p.walk.host
	if w := p.walk; w.Carrier == 0 && w.Protocol != services.SCTP { // The kernel can be asked about no others.
		q.Protocol, q.FromPort, q.ToPort = netfilter.Protocols[w.Protocol], p.from().Port(), p.to().Port()
	}
	found, back := h.lookUp(q), route.Query{To: q.From}
	fail := func(outcome Outcome, m Misroute, format string, args ...any) {
		p.end(outcome, fmt.Sprintf(format, args...))
		p.Misroute = &m
	}
	discarded := errors.Is(found.Err, unix.EINVAL) || errors.Is(found.Err, unix.EXDEV)
	// Both a black hole and the filter say EINVAL; only the filter looks at the link.
	filtered := discarded && q.In != "" && q.To.Is4() && h.lookUp(back).Device != q.In && h.lookUp(route.Query{To: q.To, Mark: q.Mark}).Err == nil
	if filtered {
		q = back
	}
	switch main, cause := h.detour(q, filtered || p.Reply && h.lookUp(q).Device != p.walk.Client.Link); {
	case cause != "" && found.Err != nil && !discarded:
		fail(Unreachable, Misroute{Main: main}, "%s", cause)
	case cause != "":
		fail(Dropped, Misroute{Main: main}, "%s", cause)
	case filtered && h.lookUp(q).Err != nil:
		fail(Dropped, Misroute{}, "%s, so the reverse-path filter (rp_filter) drops its packets", h.noRoute(q.To))
	case filtered:
		fail(Dropped, Misroute{Sysctl: "net/ipv4/conf/" + p.in + "/rp_filter=2"}, "the reverse-path filter (rp_filter) drops a packet from %s on %s, as the route back leads to %s", q.To, p.in, h.lookUp(q).Device)
	case discarded && h.Blackhole(q.To).IsValid():
		fail(Dropped, Misroute{}, "%s", h.noRoute(q.To))
	case discarded:
		fail(Dropped, Misroute{}, "routing discards a packet from %s to %s: a reverse-path filter, a martian address or a black hole", q.From, q.To)
	case found.Err != nil:
		fail(Unreachable, Misroute{}, "%s", h.noRoute(q.To))
	case found.IsLocal() && q.In != "":
		return true
	default:
		p.leaveBy(found.Device, found.Via)
	}
	return false
}

// leave judges what the rules do not show: whether a reply can come back.
func (p *Packet) leave() {
	h, c, to := p.walk.host, p.walk.Client, p.To.Addr()
	switch {
	case p.Reply:
		p.Outcome = Delivered
	case p.out == Loopback:
		p.in, p.out, p.Out, p.Looped = Loopback, "", "", true
		p.reach(prerouting)
	case p.bridged && to == c.Source && h.lacksHairpin(c.Link, c.port):
		p.end(Dropped, "the endpoint is the client itself, and its port on "+c.Link+" is not in hairpin mode")
	case p.Masqueraded && p.EntersOverlayFromLAN():
		p.end(Unanswered, fmt.Sprintf("%s gives it the source %s, which the far host does not route back through the overlay (%s)", p.MasqueradedBy, p.Source, p.out))
	case p.MasqueradedBy.Foreign() && !h.IsLocal(p.Source) && h.neighbours(p.out, p.Source, cmp.Or(p.Via, to)):
		p.end(Unanswered, fmt.Sprintf("%s gives it the source %s, which this host does not hold, so the reply goes elsewhere", p.MasqueradedBy, p.Source))
	case p.Masqueraded:
		p.turnBack()
	case p.Translated() && to == c.Source:
		p.end(Unanswered, "the endpoint is the client itself and the source is kept, so it ignores a packet from its own address")
	case p.Translated() && p.out == c.Link && !p.bridged && h.neighbours(c.Link, c.Source, to):
		cause := "client and endpoint are both on " + c.Link + " and the source is kept, so the reply goes straight back, untranslated"
		if h.Bridge.IsBridge() && h.Bridge.Name == c.Link {
			cause += ": the bridge does not hand its traffic to the rules (nf_call_iptables)"
		}
		p.end(Unanswered, cause)
	case p.EntersOverlayFromLAN():
		p.end(Unanswered, fmt.Sprintf("it enters the overlay (%s) with the LAN source address %s, not masqueraded, "+
			"and the far host's reverse-path filter (rp_filter) drops it", p.out, p.Source))
	case p.out == c.Link && !p.bridged:
		p.Outcome = Delivered // The reply need not come by this host.
	default:
		p.turnBack()
	}
}

// turnBack makes the packet its own reply, which comes in where it left.
func (p *Packet) turnBack() {
	h := p.walk.host
	if p.Reply || p.Looped || p.exempt || p.walk.OneWay {
		p.Outcome = Delivered
		return
	}
	p.Reply, p.in, p.out, p.mark, p.bridged = true, p.Out, "", 0, false
	p.offBridge = h.filtersBridge(p.in, p.Source)
	if p.reach(prerouting); p.Out == "" {
		p.out = h.Hop(p.Source).Device
		p.reach(output)
	}
}

// EntersOverlayFromLAN reports whether the packet takes a source address into
// the overlay that the far host would not send back through it.
func (p *Packet) EntersOverlayFromLAN() bool {
	h, home := p.walk.host, p.walk.Client.Link
	if p.Masqueraded && (!h.IsPod(p.To.Addr()) || h.Named(p.Out).Kind == "wireguard") {
		return false // Such tunnels often carry the hosts' own addresses too.
	} else if home == "" || p.Masqueraded {
		home = h.owner(p.Source)
	}
	// IPv6 has no reverse-path filter in its routing.
	return p.Source.Is4() && h.Named(p.Out).Overlay && !h.Named(home).Overlay && !h.IsPod(p.Source) && (p.Translated() || h.IsPod(p.To.Addr()))
}

// LeaksPodAddress reports whether the packet takes a pod's address to a machine
// that is no pod, and so may have no route back.
func (p *Packet) LeaksPodAddress() bool {
	h := p.walk.host
	return p.Out != "" && !p.Masqueraded && h.IsPod(p.Source) && !h.IsPod(p.To.Addr()) && !h.Named(p.Out).Overlay && !h.Named(p.Out).IsGuestBridge()
}
