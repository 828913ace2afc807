package trace

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
	"stillproxy/route"
	"stillproxy/services"
)

// Report is what a trace saw.
type Report struct {
	Connections []*Connection `json:"connections"`
	// Links are the links' counts of lost frames that rose.
	Links []Counter `json:"links"`
	// Skipped counts the first packets of connections that were over the rate limit.
	Skipped uint64   `json:"skipped"`
	Notes   []string `json:"notes"`
}

// Outcome is what became of a connection on this host.
type Outcome string

// The outcomes.
const (
	Answered   Outcome = "answered"
	Refused    Outcome = "refused" // by a TCP reset or an ICMP error
	Unanswered Outcome = "unanswered"
	Dropped    Outcome = "dropped" // a packet of either direction, on this host
)

// Connection is the traced packets of one client address and port to one destination.
type Connection struct {
	Time     time.Time `json:"time"`
	Protocol string    `json:"protocol"`
	Outcome  Outcome   `json:"outcome"`
	Request  *Leg      `json:"request"`
	Reply    *Leg      `json:"reply,omitempty"`
	// Refusal is the TCP reset or ICMP error that came back.
	Refusal string `json:"refusal,omitempty"`
	// Counters and Hint may say why no reply came.
	Counters []Counter `json:"counters,omitempty"`
	Hint     string    `json:"hint,omitempty"`
}

// Leg is one direction of a connection: the way of its first dropped packet, or else of its first.
type Leg struct {
	From netip.AddrPort `json:"from"`
	To   netip.AddrPort `json:"to"`
	// In is empty for this host's own packets. Out is empty for packets to this host, and for those that were never routed.
	In             string         `json:"in,omitempty"`
	Out            string         `json:"out,omitempty"`
	TranslatedFrom netip.AddrPort `json:"translated_from,omitzero"`
	TranslatedTo   netip.AddrPort `json:"translated_to,omitzero"`
	Packets        int            `json:"packets"`
	Drop           *Drop          `json:"drop,omitempty"`
}

// Drop is where and why packets were dropped.
type Drop struct {
	Packets int    `json:"packets"`
	Where   string `json:"where"`
	// Rule is the one that the kernel named. Otherwise Suspects has the rules of
	// iptables-legacy at that place that dropped packets meanwhile.
	Rule     *Rule     `json:"rule,omitempty"`
	Suspects []*Rule   `json:"suspects,omitempty"`
	Counters []Counter `json:"counters,omitempty"`
}

// Count returns how many connections had an outcome.
func (r *Report) Count(outcome Outcome) (n int) {
	for _, c := range r.Connections {
		if c.Outcome == outcome {
			n++
		}
	}
	return n
}

// reporter has what is known of the host at the end of a trace.
type reporter struct {
	legacy     []*legacyTable
	counters   counters
	lostEvents bool
	host       *route.Host
	silent     map[netip.Addr]bool // neighbours that do not answer
}

func newReport(f *follower, rules *ruleFinder, risen counters, skipped uint64) *Report {
	r := reporter{rules.legacy, risen, f.lostEvents, &route.Host{}, map[netip.Addr]bool{}}
	r.host.Links, _ = route.ReadLinks() // Without them, links go by their numbers.
	neighbours, _ := netlink.NeighList(0, unix.AF_UNSPEC)
	for _, n := range neighbours {
		if n.State&(unix.NUD_FAILED|unix.NUD_INCOMPLETE) != 0 {
			r.silent[netfilter.Addr(n.IP)] = true
		}
	}
	report := &Report{Connections: []*Connection{}, Links: risen.ofLinks(), Skipped: skipped, Notes: []string{}}
	for _, c := range f.connections {
		report.Connections = append(report.Connections, r.connection(c))
	}
	note := func(applies bool, text string) {
		if applies {
			report.Notes = append(report.Notes, text)
		}
	}
	note(len(r.legacy) > 0, "this host has iptables-legacy rules, which give no trace events: the table that drops a packet is seen, and the rule is found by its counter")
	note(skipped > 0, fmt.Sprintf("only %d new connections a second are traced, so %d attempts were not; --from picks one client", connectionRate, skipped))
	note(f.lostEvents, "events were lost, so a drop is shown only where a rule was seen to make it, and a reply may be missing; is another program tracing?")
	return report
}

func (r *reporter) connection(c *connection) *Connection {
	request := c.requests[0]
	out := &Connection{Time: c.began, Protocol: request.first.protocol.String(), Request: r.leg(c.requests), Reply: r.leg(c.replies)}
	if c.icmp != "" {
		out.Refusal = fmt.Sprintf("ICMP %s from %s", c.icmp, c.icmpFrom)
	} else if len(c.replies) > 0 && c.replies[0].first.reset {
		out.Refusal = "TCP reset"
	}
	switch {
	case out.Request.Drop != nil || out.Reply != nil && out.Reply.Drop != nil:
		out.Outcome = Dropped
	case out.Refusal != "" && (out.Reply == nil || c.icmp == ""):
		out.Outcome = Refused
	case out.Reply != nil && c.replies[0].through() && c.replies[0].now.tuple != request.first.reversed():
		out.Outcome = Unanswered
		out.Hint = fmt.Sprintf("the reply was not translated back, so the client ignores it: it comes from %s. Look for a NOTRACK rule or a conntrack zone", c.replies[0].now.from)
	case out.Reply != nil:
		out.Outcome = Answered
	default:
		out.Outcome, out.Counters = Unanswered, r.counters.of(request.at.next, services.FamilyOf(request.now.to.Addr()))
	}
	// What no rule and no counter shows.
	to := request.now.to.Addr()
	hop, arrival := r.host.LookUp(route.Query{To: to}), r.host.Link(int(request.first.in))
	nextHop := cmp.Or(hop.Via, to)
	switch {
	case out.Reply != nil || request.stoppedBy != nil:
	case r.silent[nextHop]:
		out.Hint = fmt.Sprintf("%s does not answer ARP or neighbour discovery on %s", nextHop, cmp.Or(out.Request.Out, "its link"))
	case request.at.next == stageRouting && out.Outcome == Dropped && to == request.now.from.Addr():
		out.Hint = "the client was sent to itself, which takes hairpin mode on its bridge port"
	case request.at.next == stageRouting && out.Outcome == Dropped && arrival.IsBridge() && hop.Link == arrival && len(out.Request.Drop.Counters) == 0:
		out.Hint = fmt.Sprintf(`with bridge netfilter, %s itself forwards it, but not back out of the port that it came in by, `+
			`nor to a blocked or isolated one: run "stillproxy doctor"`, arrival.Name)
	case request.at.next == stageRouting && out.Outcome == Dropped && len(out.Request.Drop.Counters) == 0:
		out.Hint = fmt.Sprintf(`look for a blackhole or prohibit route, or such a routing rule: "ip route get %s", "ip rule"`, to)
	case out.Outcome == Unanswered && request.out != 0 && request.first.in == request.out && request.now.from == request.first.from && request.now.to != request.first.to:
		out.Hint = "it left by the link that it came in on with its source unchanged, so a reply may go straight to the client, which ignores it"
	case out.Outcome == Unanswered && arrival != nil && arrival.IsUplink() && hop.Link != nil && hop.Link.IsUplink() &&
		to != request.first.to.Addr() && r.host.Holder(request.now.from.Addr()) == nil:
		out.Hint = fmt.Sprintf("%s must send its reply to %s by way of this host: look at its gateway", to, request.now.from.Addr())
	}
	return out
}

func (r *reporter) dropped(p *packet) bool {
	return p.stoppedBy != nil || !p.through() && !r.lostEvents
}

func (r *reporter) leg(packets []*packet) *Leg {
	if len(packets) == 0 {
		return nil
	}
	dropped := slices.DeleteFunc(slices.Clone(packets), func(p *packet) bool { return !r.dropped(p) })
	p := slices.Concat(dropped, packets[:1])[0]
	leg := &Leg{From: p.first.from, To: p.first.to, In: r.link(p.first.in), Packets: len(packets)}
	// Until POSTROUTING, a packet of the host's own shows the link for its address before translation.
	if p.out != loopback && (p.at.hook == unix.NF_INET_FORWARD || p.at.hook == unix.NF_INET_POST_ROUTING) {
		leg.Out = r.link(p.out)
	}
	if p.now.from != p.first.from {
		leg.TranslatedFrom = p.now.from
	}
	if p.now.to != p.first.to {
		leg.TranslatedTo = p.now.to
	}
	if len(dropped) > 0 {
		leg.Drop = r.drop(p)
		leg.Drop.Packets = len(dropped)
	}
	return leg
}

func (r *reporter) link(index uint32) string {
	if index == 0 {
		return ""
	}
	if link := r.host.Link(int(index)); link != nil {
		return link.Name
	}
	return fmt.Sprint("link ", index)
}

func (r *reporter) drop(p *packet) *Drop {
	hook, family := hookNames[p.at.hook], services.FamilyOf(p.now.to.Addr())
	if p.stoppedBy != nil {
		return &Drop{Where: hook, Rule: p.stoppedBy}
	}
	d := &Drop{Where: hook, Counters: r.counters.of(p.at.next, family)}
	if p.at.next == stageRouting || p.at.next == stageConntrack {
		d.Where = string(p.at.next)
	}
	for _, t := range r.legacy {
		if t.family == family && t.name == p.at.next {
			d.Where, d.Suspects = fmt.Sprint(t.name, " ", hook), t.suspects(hook)
		}
	}
	return d
}
