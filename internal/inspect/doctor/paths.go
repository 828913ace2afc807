package doctor

import (
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/screen"
	"stillproxy/route"
	"stillproxy/services"
)

// A stop is where a leg's packet, or its reply, certainly ends.
type stop struct {
	*leg
	way *tracer.Packet
	// rule is the other program's that stops or takes it; nil for a route.
	rule *tracer.Rule
}

// walked is what all legs met.
type walked struct {
	stops []stop
	// leaks take a pod's address to a machine outside the pod network.
	leaks []stop
	// unjudged are the rules of native tables that might stop a leg.
	unjudged []*tracer.Rule
	// open has the addresses at which some outside client gets through, or may.
	open map[netip.Addr]bool
}

// maxSteps bounds the work on a host with both many services and many other rules.
const maxSteps = 30_000_000

// walkLegs reports only what is certain: a rule that cannot be judged raises no alarm.
func (e *exam) walkLegs() (all walked) {
	all.open = map[netip.Addr]bool{}
	for _, family := range e.served {
		rules := e.rules[family].Ruleset
		if rules == nil || !e.speaks(family) {
			continue
		}
		legs, steps := e.legs(family, rules, all.open), 0
		// The few that concern every service come before the limit can.
		order := slices.SortedStableFunc(slices.Values(legs), func(a, b *leg) int { return int(b.kind) - int(a.kind) })
		found := map[*leg][]stop{}
		for i, l := range order {
			if steps > maxSteps {
				e.note("other programs have so many rules that only %d of %d ways to a service were tried against them", i, len(legs))
				for _, untried := range order[i:] {
					all.open[untried.To.Addr()] = true
				}
				break
			}
			ways := l.Follow(e.host, rules)
			steps, all.unjudged = steps+l.Steps, append(all.unjudged, l.Doubts...)
			for i := range ways {
				s, stopped := e.stopOf(l, &ways[i])
				passes := ways[i].Translated() && !stopped || !ways[i].Certain()
				if passes && e.fromOutside(s) {
					all.open[l.To.Addr()] = true
				}
				switch {
				case ways[i].Outcome == tracer.Unknown:
					all.unjudged = append(all.unjudged, ways[i].EndedBy)
				case stopped && ways[i].Certain():
					found[l] = append(found[l], s)
				case l.kind == toService && ways[i].Translated() && ways[i].LeaksPodAddress() && len(l.Doubts) == 0:
					all.leaks = append(all.leaks, s)
				}
			}
		}
		for _, l := range legs {
			all.stops = append(all.stops, found[l]...)
		}
	}
	return all
}

func (e *exam) stopOf(l *leg, p *tracer.Packet) (s stop, stopped bool) {
	s = stop{l, p, p.EndedBy}
	taker := p.TakenBy()
	switch {
	case taker != nil && (l.kind == toService || p.Translated()):
		// A published port is the shadowed-port check's matter.
		s.rule = taker
		return s, !taker.Chain.OfKubeProxy() && !e.hostAnswers(l.Target, p) && e.publisherOf(l.Target, e.withoutOurs(l.Target)) == nil
	case s.rule != nil:
		// What our own rules stop is meant.
		return s, s.rule.Foreign() && !s.rule.Chain.OfKubeProxy()
	}
	return s, slices.Contains([]tracer.Outcome{tracer.Dropped, tracer.Unreachable, tracer.Unanswered}, p.Outcome)
}

// hostAnswers reports whether a program of the host has taken a service's address
// and port on purpose, as NodeLocal DNSCache does: the host holds the address, the
// program listens, and a NOTRACK rule keeps the packets from our rules. Such rules
// come in pairs, also for a program that needs one protocol alone.
func (e *exam) hostAnswers(at tracer.Target, p *tracer.Packet) bool {
	addr, port := at.To.Addr(), at.To.Port()
	listeners := slices.Concat(e.host.Listeners[services.TCP]()[port], e.host.Listeners[services.UDP]()[port])
	return p.ExemptedBy != nil && e.owns(addr) && slices.ContainsFunc(listeners, func(l tracer.Listener) bool { return l.Hears(addr) })
}

// reportStops makes one finding of all stops that have one fix. describe returns
// no cause for a stop that is not the check's.
func (e *exam) reportStops(describe func(s stop, what string) (cause string, f fix)) {
	var order []fix
	groups := map[fix][]stop{}
	for _, s := range e.walked().stops {
		if cause, f := describe(s, ""); cause != "" {
			if groups[f] == nil {
				order = append(order, f)
			}
			groups[f] = append(groups[f], s)
		}
	}
	for _, f := range order {
		first := slices.IndexFunc(groups[f], stop.matters)
		s, names := groups[f][max(first, 0)], map[services.Name]bool{}
		for _, other := range groups[f] {
			if other.service != s.service && other.service != (services.Name{}) {
				names[other.service] = true
			}
		}
		what := s.what
		if s.way.Reply {
			what = "the replies to " + what
		}
		others := screen.Count(len(names), "other service")
		if s.service == (services.Name{}) {
			others = "traffic to " + screen.Count(len(names), "service")
		}
		if len(names) > 0 && len(e.Catalog.Services()) > walkedInFull {
			what += " (and at least " + others + ")"
		} else if len(names) > 0 {
			what += " (and " + others + ")"
		}
		if cause, _ := describe(s, what); first >= 0 {
			e.found(f, "%s", cause)
		} else {
			e.suggest(f, "%s", cause)
		}
	}
}

// matters tells a finding from a note. A network policy is there to stop traffic.
func (s stop) matters() bool {
	if s.rule == nil {
		return !s.optional && !s.optionalRoute
	}
	return !s.optional && !isPolicy(s.rule)
}

var policyChain = regexp.MustCompile(`^(cali-(tw|fw|pi|po|pri|pro)-|KUBE-POD-FW-|KUBE-NWPLCY|WEAVE-NPC)`)

// isPolicy reports whether a rule is a network policy engine's.
func isPolicy(r *tracer.Rule) bool {
	return policyChain.MatchString(r.Chain.Name) || strings.HasSuffix(r.Chain.Table.Name, "-network-policies")
}

// checkPaths reports what the kernel's route lookups do to the legs.
func checkPaths(e *exam) {
	// What an earlier check has explained would only be said again, less well.
	explained := e.drifted || slices.ContainsFunc(e.report.Findings, func(f Finding) bool {
		return slices.Contains([]string{"service-route", "forwarding", "bridge-netfilter", "hairpin", "pod-range", "endpoint-route", "next-hop", "way-back"}, f.Check)
	})
	e.reportStops(func(s stop, what string) (string, fix) {
		cause, m := what+" fails: "+s.way.Cause, s.way.Misroute
		ip := ipProgram(services.FamilyOf(s.To.Addr()))
		switch {
		case s.rule != nil:
		case m != nil && m.Main.IsValid():
			return cause, run("%s rule add to %s lookup main pref 1", ip, e.host.PodRangeOf(m.Main)).
				and(`"%s rule" lists the rules. Add this one at boot too, or keep the range out of the other table.`, ip)
		case explained:
		case m != nil && m.Bridge != "":
			return cause, e.unfilter(e.host.Named(m.Bridge), services.FamilyOf(s.To.Addr()))
		case m != nil && m.Sysctl != "":
			return cause, run("%s", shell("sysctl", "-w", m.Sysctl)).and("Put the same in a file in /etc/sysctl.d, to keep it after a reboot.")
		default:
			return cause, byHand(`correct that rule, route or setting; "stillproxy explain" shows the packet's whole way`)
		}
		return "", fix{}
	})
	told := map[tracer.Traffic]bool{}
	for _, s := range e.walked().leaks {
		source := s.way.Source
		t := tracer.Traffic{Out: s.way.Out, From: e.host.PodRangeOf(netip.PrefixFrom(source, source.BitLen())), Mark: 1 << e.Settings.MasqueradeBit}
		// Where pods are routed over the LAN, so is the way back to them.
		routed := slices.ContainsFunc(e.podRoutes(), func(r route.Route) bool { return r.Device == t.Out && r.Via == s.way.To.Addr() })
		if !told[t] && !routed {
			told[t] = true
			f := run("%s", shell(tracer.Masquerading(t)...)).and("masquerade_all = true does so for good, for every cluster IP.")
			if e.native() {
				f = e.set("masquerade_all", "true").and("Endpoints of every cluster IP then see this node's address, and not the pod's.")
			}
			e.suggest(f, "on the way to %s, an endpoint of %s, the pod's address leaves by %s with no masquerading: that works only if the endpoint has a route back to %s",
				s.way.To, s.service, t.Out, t.From)
		}
	}
}
