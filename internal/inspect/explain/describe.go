package explain

import (
	"cmp"
	"net/netip"
	"slices"

	"stillproxy/internal/conditions"
	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/screen"
	"stillproxy/render"
	"stillproxy/services"
)

// describe puts the packets' ways into words.
func (e *Explainer) describe(w *walk) *Flow {
	ways, c := w.ways, w.Client
	f := &Flow{
		Destination: w.To, Protocol: w.Protocol.String(), target: w.Target,
		Client: c.Name, Source: w.Client.Source, Route: Route{c.Interface, c.Via, c.Link}, Hooks: hooksOf(ways),
		leaks: map[netip.AddrPort]string{},
	}
	at, name := e.find(w.Target), ""
	// Built-in DNS comes ahead of a service at its address.
	if at.service != nil && ways[0].Last(render.RoleDNS) == nil {
		name = at.service.Name.String()
	}
	f.Service, f.Port = w.dispatched()
	inFiles := name != "" && cmp.Or(f.Service, name) == name
	if inFiles {
		f.Service, f.Port = name, at.label
		f.File, f.Line = at.service.Origin.File, at.service.Origin.Line
		f.HealthCheck = at.service.HealthCheck.Summary()
	} else if f.Service != "" {
		f.warn(rulesDiffer, "the rules serve "+f.Service+` here, and the files do not: see "stillproxy diff"`)
	}
	meant := f.Service != "" || services.InRanges(e.in.ServiceRanges, w.To.Addr())
	places := map[Path]int{}
	for i := range ways {
		path := w.pathOf(&ways[i], meant)
		place, known := places[path]
		if !known {
			place, places[path] = len(f.Paths), len(f.Paths)
			f.Paths = append(f.Paths, path)
		}
		f.Paths[place].Share += ways[i].Share
		if ways[i].LeaksPodAddress() {
			f.leaks[ways[i].To] = ways[i].Out
		}
		w.warnOf(f, &ways[i], meant)
	}
	slices.SortStableFunc(f.Paths, func(a, b Path) int { return a.Endpoint.Compare(b.Endpoint) })
	for _, path := range f.Paths {
		if path.Endpoint.IsValid() {
			f.endpoints = append(f.endpoints, path.Endpoint)
		}
	}
	f.endpoints = slices.Compact(f.endpoints)
	if inFiles {
		e.compareWithFiles(f, at, w)
	}
	f.Unjudged = append(f.Unjudged, screen.Texts(w.Doubts)...)
	f.Summary = f.summary()
	return f
}

// warn gives each warning once, and only the first few, but never hides that rules were not seen.
func (f *Flow) warn(code conditions.Code, warning string) {
	const maxWarnings = 7
	if (len(f.Warnings) < maxWarnings || code == unjudgedRules) && !slices.Contains(f.Warnings, warning) {
		f.Warnings, f.WarningCodes = append(f.Warnings, warning), append(f.WarningCodes, code)
	}
}

// hooksOf lists the chains in the order in which the ways first enter them. A
// built-in chain with no rules is left out.
func hooksOf(ways []tracer.Packet) []Hook {
	hooks := []Hook{}
	places, listed := map[*tracer.Chain]int{}, map[[2]*tracer.Chain]bool{}
	for i := range ways {
		var steps []*tracer.Step
		for s := ways[i].Trail; s != nil; s = s.Previous {
			steps = append(steps, s)
		}
		var base *tracer.Chain
		for _, s := range slices.Backward(steps) {
			if s.By == nil {
				base = s.Chain
			}
			pair := [2]*tracer.Chain{base, s.Chain}
			if listed[pair] || len(base.Rules()) == 0 && !base.Drops {
				continue
			}
			listed[pair] = true
			if s.By == nil {
				places[base] = len(hooks)
				hooks = append(hooks, Hook{Table: base.Table.Name})
			}
			hooks[places[base]].Chains = append(hooks[places[base]].Chains, s.Chain.Name)
		}
	}
	return hooks
}

// pathOf leaves the share out. meant says that the address is a service's.
func (w *walk) pathOf(p *tracer.Packet, meant bool) Path {
	path := Path{Outcome: p.Outcome, Cause: cmp.Or(p.Cause, w.causeOf(p)), Affinity: p.Sticky, Hashed: p.Hashed}
	translated := p.Translated() || p.DirectedBy != nil && p.DirectedBy.Action == tracer.Translate
	if translated {
		path.Endpoint = p.To
	}
	if p.Outcome != tracer.Delivered && p.Outcome != tracer.Unanswered {
		return path
	}
	path.Interface, path.Via = cmp.Or(p.Out, tracer.Loopback), p.Via
	path.Masqueraded, path.Source, path.Why = p.Masqueraded, p.Source, w.whySource(p)
	if meant && !translated && p.Out != "" {
		path.Outcome, path.Cause = tracer.Untranslated, "no rule translates the address, so the packet leaves by "+p.Out+" as it is"
	}
	return path
}

// causeOf says why a rule ended a packet's way.
func (w *walk) causeOf(p *tracer.Packet) string {
	r, by := p.EndedBy, p.Decision()
	switch {
	case r == nil:
		return ""
	case p.Reply && p.Outcome != tracer.Unknown:
		return "the reply is stopped by " + r.String()
	case r.Text == "":
		return "no rule accepts it, and " + r.String() + " is DROP"
	case p.Outcome == tracer.Unknown:
		return "it meets the rule " + r.String()
	case r.Foreign():
		return "by another program's rule " + r.String()
	case r != by && r.Chain.Role != render.RoleDeny && r.Chain.Role != render.RoleRefuse:
		return "by the rule " + r.String()
	case by == nil || by.Chain.Base && by != r:
		if s := p.Last(render.RolePick, render.RolePickLocal); s != nil {
			return "no rule of " + s.Chain.Name + " picks an endpoint"
		}
		return "the rules have no service at this address and port"
	}
	refused := p.Last(render.RoleRefuse) != nil
	switch from := by.Chain.Role; {
	case from == render.RoleDNS:
		return "built-in DNS answers only this host and the pod ranges"
	case from == render.RoleAllow:
		return w.Client.Source.String() + " is not in the service's allow_from"
	case from == render.RoleFirewall:
		return w.Client.Source.String() + " is not in the service's load_balancer_source_ranges"
	case from != render.RolePickLocal && (from != render.RolePick || !refused):
		return "by the rule " + by.String()
	case refused:
		return "the service has no usable endpoint for this port"
	case p.Last(render.RoleExternal) != nil:
		return "external_traffic_policy is Local, and no usable endpoint is on this node"
	}
	return "internal_traffic_policy is Local, and no usable endpoint is on this node"
}

// whySource says why a packet is masqueraded, or why not.
func (w *walk) whySource(p *tracer.Packet) string {
	by, decider := p.MasqueradedBy, p.Last(render.RoleCluster, render.RoleExternal)
	external := decider != nil && decider.Chain.Role == render.RoleExternal
	local := external && decider.Chain.KeepsLocal()
	chosen := p.Last(render.RoleSource) != nil
	switch {
	case by.Foreign():
		return "by another program's rule " + by.String()
	case by == nil && p.Out == "" && !p.Looped:
		return "the packet ends on this host"
	case by == nil && chosen:
		return `source_address is "client", so the endpoint's replies must come back through this node`
	case chosen && p.SourceNamed:
		return "source_address lists that address"
	case by == nil && local:
		return "external_traffic_policy is Local"
	case by == nil && decider != nil && !external && w.Client.Forwarded() && w.host.IsPod(p.Source):
		return "the client is in a pod range"
	case by == nil:
		return "no rule masquerades it"
	case by.Chain.Role == render.RoleHairpin && p.To.Addr() == w.Client.Source:
		return "the endpoint is the client itself (hairpin)"
	case chosen:
		return "source_address does not apply to this client, as the reply might not come back through this node"
	case decider == nil:
		return "by the rule " + by.String()
	case external && !local:
		return "external_traffic_policy is Cluster, and the reply must come back through this node"
	case !w.Client.Forwarded():
		return "the host itself sends it, and its source address may not suit the way out"
	case !slices.ContainsFunc(decider.Chain.Rules(), func(r *tracer.Rule) bool { return r.Action == tracer.Return }):
		return "masquerade_all is on, or no pod range is known"
	}
	return "the client is outside the pod ranges"
}

func (w *walk) warnOf(f *Flow, p *tracer.Packet, meant bool) {
	translated, passedOver := p.Translated(), p.Last(render.RoleDispatch) == nil && w.rules.HasOurs()
	switch r := p.DirectedBy; {
	case meant && p.ExemptedBy != nil && p.Outcome == tracer.Delivered && p.Out == "":
		f.warn(foreignRule, "the host answers in place of the service, as a node-local DNS cache does: "+
			"it holds the address, and has the rule "+p.ExemptedBy.String())
	case meant && p.ExemptedBy != nil:
		f.warn(foreignRule,
			"another program's rule takes the packet first, and keeps it from being translated: "+p.ExemptedBy.String())
	case r.Foreign() && passedOver && (meant || translated):
		f.warn(foreignRule, "another program's rule takes the packet first: "+r.String())
	case r.Foreign() && translated:
		f.warn(foreignRule, "another program's rule translates the packet: "+r.String())
	}
	lacksAccepts := func() bool { return w.rules.HasOurs() && w.rules.Dump.HasFirewall() && !w.rules.Dump.HasOurs() }
	if translated && p.EndedBy.Foreign() && p.EndedBy.Chain.Table.Name == "filter" && lacksAccepts() {
		f.warn(rulesDiffer, `iptables has a firewall, and lacks stillproxy's accepts for it: see "stillproxy diff"`)
	}
	if p.Outcome == tracer.Unanswered && !p.Masqueraded && p.EntersOverlayFromLAN() {
		f.warn(notMasqueraded, "the source "+p.Source.String()+" is kept on the way into the overlay. "+
			"Masquerade this traffic: stillproxy's own rules for a cluster IP do, and so does kube-proxy with --masquerade-all")
	}
}
