package explain

import (
	"net/netip"
	"slices"
	"strings"

	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/plan"
	"stillproxy/render"
	"stillproxy/services"
)

// find returns the frontend that the files have at a target, or the zero value.
func (e *Explainer) find(target tracer.Target) (found frontend) {
	addr, number := target.To.Addr(), target.To.Port()
	for _, s := range e.in.Catalog.Services() {
		for _, f := range frontends(s, services.FamilyOf(addr)) {
			switch {
			case f.Protocol != target.Protocol || number < f.First || number > f.Last:
			case f.Address == addr:
				return f
			case f.Kind == plan.NodePort && e.host.IsLocal(addr):
				found = f
			}
		}
	}
	return found
}

// dispatched returns the service and port that our rules name on the way, if any.
func (w *walk) dispatched() (service, port string) {
	for i := range w.ways {
		for s := w.ways[i].Trail; s != nil; s = s.Previous {
			if s.By != nil && s.By.Chain.Role == render.RoleDispatch && s.By.Comment != "" {
				service, port, _ = strings.Cut(s.By.Comment, ":")
				return service, port
			}
		}
	}
	return "", ""
}

// compareWithFiles says why each other endpoint gets nothing, and notices rules
// that have fallen behind the files.
func (e *Explainer) compareWithFiles(f *Flow, at frontend, w *walk) {
	var picked *tracer.Step
	for i := 0; picked == nil && i < len(w.ways); i++ {
		picked = w.ways[i].Last(render.RolePick, render.RolePickLocal)
	}
	s, family, policy := at.service, services.FamilyOf(w.To.Addr()), services.PolicyCluster
	local := picked != nil && picked.Chain.Role == render.RolePickLocal
	if local {
		policy = services.PolicyLocal
	}
	// A connection to a range of ports keeps its place in the range.
	offset := w.To.Port() - at.First
	var usable []netip.AddrPort
	for _, t := range plan.Targets(s, at.port, family, policy, e.in.Failing[s.Name], &e.host.Locality) {
		usable = append(usable, netip.AddrPortFrom(t.Address.Addr(), t.Address.Port()+offset))
	}
	first := &w.ways[0]
	bound := first.Sticky || first.Hashed
	switch barred := first.Decision(); {
	case picked == nil && len(f.endpoints) == 0:
		f.endpoints = usable
		if len(f.Warnings) == 0 && w.isUnserved() {
			f.warn(unserved, e.whyUnserved(at, w))
		}
		return
	case picked == nil, barred != nil && barred.Chain.Role == render.RoleAllow:
		return
	case !bound && !slices.Equal(usable, f.endpoints):
		f.warn(rulesDiffer, `the rules and the files differ in this service's endpoints: see "stillproxy diff"`)
	}
	for _, endpoint := range s.Endpoints {
		port, serves := endpoint.Serves(at.port)
		to := netip.AddrPortFrom(endpoint.Address, port+offset)
		_, used := slices.BinarySearchFunc(f.endpoints, to, netip.AddrPort.Compare)
		if serves && !used && family.Has(to.Addr()) {
			f.Unused = append(f.Unused, Unused{to, e.whyUnused(s, &endpoint, local, bound)})
		}
	}
}

// isUnserved tells a missing rule from a packet that was stopped before it came to ours.
func (w *walk) isUnserved() bool {
	p := &w.ways[0]
	return p.Last(render.RoleFirewall) == nil && !p.EndedBy.Foreign() && (!w.Client.Unsent() || w.Client.Name == tracer.ThisHost)
}

// whyUnserved says why no rule takes a frontend of the files.
func (e *Explainer) whyUnserved(at frontend, w *walk) string {
	addr := w.To.Addr()
	switch {
	case w.Client.Unsent():
		return `the files have this service, and the host has no route for it: see "stillproxy doctor"`
	case e.host.IsLocal(addr) && slices.Contains(e.in.Settings.ProtectedPorts, w.To.Port()):
		return "the port is in protected_ports, so no service takes it at this host's own addresses"
	case at.Kind == plan.NodePort && addr.IsLoopback():
		return "node ports do not answer at loopback addresses: use another of this host's"
	case at.Kind == plan.NodePort && !plan.InNodePortRanges(addr, e.host.NodePortRanges):
		return addr.String() + " is outside nodeport_addresses, so node ports do not answer there"
	}
	return `the files have this service, and no rule serves it here: see "stillproxy diff"`
}

// whyUnused says why an endpoint gets nothing. local means that a Local policy applies.
func (e *Explainer) whyUnused(s *services.Service, endpoint *services.Endpoint, local, bound bool) string {
	fails := s.Fails(endpoint, e.in.Failing[s.Name])
	switch {
	case endpoint.State == services.Down:
		return "down"
	case endpoint.Maintenance:
		return "in maintenance"
	case local && !e.host.Locality.IsLocal(endpoint):
		return "on another node"
	case fails && s.ChecksPassively():
		return "taken out by a passive check"
	case fails:
		return "fails its health check"
	case endpoint.State == services.Draining:
		return "draining"
	case endpoint.Backup:
		return "a backup"
	case bound:
		return "for other clients"
	case !local && endpoint.Hints != nil:
		return "hinted for another node or zone"
	}
	return "not in the rules"
}
