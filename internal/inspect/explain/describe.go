package explain

import (
	"cmp"
	"slices"

	"stillproxy/render"
	"stillproxy/services"
)

// describe puts the packets' ways into words.
func (e *Explainer) describe(w *walker, ways []packet) *Flow {
	f := &Flow{
		Destination: w.target.To, Protocol: w.target.Protocol.String(), target: w.target,
		Client: w.client.name, Source: w.client.source, Route: w.client.route, Hooks: hooksOf(ways),
	}
	defined := e.definition(w.target, f, ways)
	meant := f.Service != "" || services.InRanges(e.in.ServiceRanges, w.target.To.Addr())
	places := map[Path]int{}
	for i := range ways {
		path := w.pathOf(&ways[i], meant)
		place, known := places[path]
		if !known {
			place, places[path] = len(f.Paths), len(f.Paths)
			f.Paths = append(f.Paths, path)
		}
		f.Paths[place].Share += ways[i].share
		for _, warning := range w.warningsOf(&ways[i], meant) {
			if len(f.Warnings) < maxWarnings && !slices.Contains(f.Warnings, warning) {
				f.Warnings = append(f.Warnings, warning)
			}
		}
	}
	slices.SortStableFunc(f.Paths, func(a, b Path) int { return a.Endpoint.Compare(b.Endpoint) })
	for _, path := range f.Paths {
		if path.Endpoint.IsValid() {
			f.endpoints = append(f.endpoints, path.Endpoint)
		}
	}
	f.endpoints = slices.Compact(f.endpoints)
	if defined.service != nil {
		e.compareWithFiles(f, defined, ways)
	}
	for _, r := range w.doubts {
		f.Unjudged = append(f.Unjudged, r.String())
	}
	f.Verdict = f.verdict()
	return f
}

const maxWarnings = 5

// hooksOf lists the chains in the order in which the ways first enter them. A
// built-in chain with no rules is left out.
func hooksOf(ways []packet) []Hook {
	hooks := []Hook{}
	places, listed, walked := map[*chain]int{}, map[[2]*chain]bool{}, map[*step]*chain{}
	var list func(s *step) (root *chain)
	list = func(s *step) *chain {
		if root, done := walked[s]; done || s == nil {
			return root
		}
		root := list(s.previous)
		if s.by == nil {
			root = s.chain
		}
		walked[s] = root
		if len(root.rules) == 0 && root.policy != "DROP" || listed[[2]*chain{root, s.chain}] {
			return root
		}
		listed[[2]*chain{root, s.chain}] = true
		if s.by == nil {
			places[root] = len(hooks)
			hooks = append(hooks, Hook{Table: root.table})
		}
		hooks[places[root]].Chains = append(hooks[places[root]].Chains, s.chain.name)
		return root
	}
	for i := range ways {
		list(ways[i].trail)
	}
	return hooks
}

// pathOf leaves the share out. meant says that the address is a service's.
func (w *walker) pathOf(p *packet, meant bool) Path {
	path := Path{Outcome: p.outcome, Cause: cmp.Or(p.cause, w.causeOf(p)), Affinity: p.sticky}
	translated := p.to != w.target.To || p.directedBy != nil && p.directedBy.target == "DNAT"
	if translated {
		path.Endpoint = p.to
	}
	if p.outcome != Delivered && p.outcome != Unanswered {
		return path
	}
	path.Interface, path.Via = cmp.Or(p.out, loopback), p.via
	path.Masqueraded, path.Source, path.Why = p.masqueraded, p.source, w.whySource(p)
	if meant && !translated && p.out != "" {
		path.Outcome, path.Cause = Untranslated, "no rule translates the address, so the packet leaves by "+p.out+" as it is"
	}
	return path
}

// causeOf says why a rule ended a packet's way.
func (w *walker) causeOf(p *packet) string {
	switch r := p.endedBy; {
	case r == nil:
		return ""
	case p.outcome == Unknown:
		return "it meets the rule " + r.String()
	case r.isForeign():
		return "by another program's rule " + r.String()
	case r.chain.role != render.RoleDeny:
		return "by the rule " + r.String()
	}
	decision := p.last(render.RoleRefuse, render.RoleDrop)
	if decision == nil {
		if s := p.last(render.RolePick, render.RolePickLocal); s != nil {
			return "no rule of " + s.chain.name + " picks an endpoint"
		}
		return "the rules have no service at this address and port"
	}
	switch from := decision.by.chain.role; {
	case from == render.RoleDNS:
		return "built-in DNS answers only this host and the pod ranges"
	case from == render.RoleAllow:
		return w.client.source.String() + " is not in the service's allow_from"
	case from == render.RoleFirewall:
		return w.client.source.String() + " is not in the service's load_balancer_source_ranges"
	case from != render.RolePickLocal && (from != render.RolePick || decision.chain.role == render.RoleDrop):
		return "by the rule " + decision.by.String()
	case decision.chain.role == render.RoleRefuse:
		return "the service has no usable endpoint for this port"
	case p.last(render.RoleExternal) != nil:
		return "external_traffic_policy is Local, and no usable endpoint is on this node"
	}
	return "internal_traffic_policy is Local, and no usable endpoint is on this node"
}

// whySource says why a packet is masqueraded, or why not.
func (w *walker) whySource(p *packet) string {
	by, decider := p.masqueradedBy, p.last(render.RoleCluster, render.RoleExternal)
	external := decider != nil && decider.chain.role == render.RoleExternal
	hasRule := func(is func(*rule) bool) bool { return slices.ContainsFunc(decider.chain.rules, is) }
	local := external && hasRule(func(r *rule) bool {
		role, _ := render.RoleOf(r.target)
		return role == render.RolePickLocal
	})
	switch {
	case by.isForeign():
		return "by another program's rule " + by.String()
	case by == nil && p.out == "" && !p.looped:
		return "the packet ends on this host"
	case by == nil && local:
		return "external_traffic_policy is Local"
	case by == nil && decider != nil && !external && w.client.forwarded() && w.host.isPod(p.source):
		return "the client is in a pod range"
	case by == nil:
		return "no rule masquerades it"
	case by.chain.role == render.RoleHairpin:
		return "the endpoint is the client itself (hairpin)"
	case decider == nil:
		return "by the rule " + by.String()
	case external && !local:
		return "external_traffic_policy is Cluster, and the answer must come back through this node"
	case !w.client.forwarded():
		return "the host itself sends it, and its source address may not suit the way out"
	case !hasRule(func(r *rule) bool { return r.target == "RETURN" }):
		return "masquerade_all is on, or no pod range is known"
	}
	return "the client is outside the pod ranges"
}

func (w *walker) warningsOf(p *packet, meant bool) (warnings []string) {
	translated, passedOver := p.to != w.target.To, p.last(render.RoleDispatch) == nil && w.rules.hasOurs()
	switch r := p.directedBy; {
	case meant && p.exemptedBy != nil && p.outcome == Delivered && p.out == "":
		warnings = append(warnings, "the host answers in place of the service, as a node-local DNS cache does: it holds the address, and has the rule "+p.exemptedBy.String())
	case meant && p.exemptedBy != nil:
		warnings = append(warnings, "another program's rule takes the packet first, and keeps it from being translated: "+p.exemptedBy.String())
	case r.isForeign() && passedOver && (meant || translated):
		warnings = append(warnings, "another program's rule takes the packet first: "+r.String())
	case r.isForeign() && translated:
		warnings = append(warnings, "another program's rule translates the packet: "+r.String())
	}
	if p.outcome == Unanswered && w.entersOverlayFromLAN(p, translated) {
		warnings = append(warnings, "the source "+p.source.String()+" is kept on the way into the overlay. Masquerade this traffic: "+
			"stillproxy's own rules for a cluster IP do, and so does kube-proxy with --masquerade-all")
	}
	return warnings
}

func (s *ruleSet) hasOurs() bool {
	for _, jump := range render.Jumps() {
		if _, exists := s.dump[jump.Table.String()].Chains[jump.To]; exists {
			return true
		}
	}
	return false
}
