package daemon

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/health"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

// outages knows which services cannot answer. Whoever asks brings it up to the
// last snapshot, so the loop does none of the work.
type outages struct {
	mu    sync.Mutex
	plans [2]*plan.Plan // by family
	known map[services.Name]control.Unavailable
	// fresh holds those that no reload has warned of. What was so at the start is no news.
	fresh map[services.Name]bool
}

// followOutages costs as much as the change since its last call. The caller holds the lock.
func (d *daemon) followOutages() {
	o, shown := &d.outages, d.shown.Load()
	var plans [2]*plan.Plan
	for _, rules := range shown.rules {
		plans[rules.Family] = rules.Plan
	}
	if plans == o.plans || len(shown.rules) == 0 {
		return
	}
	touched := map[services.Name]bool{}
	for family, p := range plans {
		was := o.plans[family]
		switch {
		case p != nil && was != nil && slices.Equal(p.Host.DNSSockets(), was.Host.DNSSockets()):
			for _, c := range p.Since(was).Services {
				touched[c.Name] = true
			}
			// When the last endpoints fail, the rules may well stay as they are.
			for _, failing := range []services.Failing{was.Failing, p.Failing} {
				for name := range failing {
					touched[name] = true
				}
			}
		case p != nil || was != nil:
			for _, s := range cmp.Or(p, was).Catalog.Services() {
				touched[s.Name] = true
			}
			for name := range o.known {
				touched[name] = true
			}
		}
	}
	started, now, lines := o.known != nil, time.Now(), 0
	if o.plans = plans; !started {
		o.known, o.fresh = map[services.Name]control.Unavailable{}, map[services.Name]bool{}
	}
	for name := range touched {
		was, u := o.known[name], unavailable(plans, name)
		if u.Since = was.Since; u.Reason != was.Reason {
			u.Since, o.fresh[name] = now, started
			if lines++; started && lines <= logLimit {
				d.logOutage(u)
			}
		}
		if o.known[name] = u; u.Reason == "" {
			delete(o.known, name)
			delete(o.fresh, name)
		}
	}
}

func (d *daemon) logOutage(u control.Unavailable) {
	if u.Reason != "" {
		d.log.Warn("service cannot answer", "service", u.Service.String(), "reason", u.Why())
	} else if d.shown.Load().catalog.Find(u.Service) != nil {
		d.log.Info("service can answer again", "service", u.Service.String())
	}
}

// unavailable gives the gravest reason for which a service cannot answer, or none.
func unavailable(plans [2]*plan.Plan, name services.Name) control.Unavailable {
	at, frontends := map[control.Reason][]plan.Socket{}, 0
	for _, p := range plans {
		if p == nil {
			continue
		}
		definition := p.Catalog.Find(name)
		s := p.Service(definition)
		if s == nil {
			continue
		}
		allFail, failsOpen := definition.AllFail(p.Failing[name]), definition.FailsOpen(p.Failing[name])
		for _, port := range s.Ports {
			for _, f := range port.Frontends {
				var reason control.Reason
				switch frontends++; {
				case slices.Contains(p.Host.DNSSockets(), f.Socket): // built-in DNS answers there
				case len(port.Cluster) == 0 && (failsOpen || !allFail):
					reason = control.NoEndpoints
				case allFail:
					reason = control.AllFailing
				case f.Policy == services.PolicyLocal && len(port.Local.Targets) == 0:
					reason = control.NoLocalEndpoint
				}
				at[reason] = append(at[reason], f.Socket)
			}
		}
	}
	u := control.Unavailable{Service: name}
	for _, reason := range []control.Reason{control.NoLocalEndpoint, control.NoEndpoints, control.AllFailing} {
		if len(at[reason]) > 0 {
			u.Reason = reason
		}
	}
	if sockets := at[u.Reason]; u.Reason != "" && len(sockets) < frontends {
		for _, s := range sockets {
			port := services.Port{Protocol: s.Protocol, Port: s.First, EndPort: s.Last}
			text := fmt.Sprintf("%s port %s", s.Address, port)
			if !s.Address.IsValid() {
				text = "node port " + port.String()
			}
			if !slices.Contains(u.At, text) {
				u.At = append(u.At, text)
			}
		}
	}
	return u
}

// unavailable lists the services that cannot answer. Lists are cut short, so the
// newest come first, and last those that other nodes serve.
func (d *daemon) unavailable() []control.Unavailable {
	d.outages.mu.Lock()
	d.followOutages()
	list := slices.AppendSeq([]control.Unavailable{}, maps.Values(d.outages.known))
	d.outages.mu.Unlock()
	rank := map[control.Reason]int{control.NoLocalEndpoint: 1}
	slices.SortFunc(list, func(a, b control.Unavailable) int {
		return cmp.Or(rank[a.Reason]-rank[b.Reason], b.Since.Compare(a.Since), a.Service.Compare(b.Service))
	})
	return list
}

// freshOutages returns a warning for each service that has become unavailable
// since the last call. A file is usually applied before its reload is asked for.
func (d *daemon) freshOutages() (warnings []conditions.Condition) {
	list := d.unavailable()
	d.outages.mu.Lock()
	defer d.outages.mu.Unlock()
	catalog := d.shown.Load().catalog
	for _, u := range list {
		// That all fail is a warning for as long as it lasts.
		if s := catalog.Find(u.Service); s != nil && d.outages.fresh[u.Service] && u.Reason != control.AllFailing {
			warnings = append(warnings, s.Problem(services.KeyEndpoints, `it now cannot answer (%s): see "stillproxy history %s"`, u.Why(), u.Service))
		}
		delete(d.outages.fresh, u.Service)
	}
	return warnings
}

type endpointOf struct {
	service  services.Name
	endpoint string
}

// down returns the endpoints that fail their health check, each with its error.
// Those that only wait for their first probe are left out.
func (d *daemon) down(s *snapshot) map[endpointOf]string {
	down := map[endpointOf]string{}
	for name, set := range s.failing {
		service := s.catalog.Find(name)
		for i := 0; service != nil && len(set) > 0 && i < len(service.Endpoints); i++ {
			e := &service.Endpoints[i]
			if at, _ := service.ProbeAddress(e); set[at] {
				if v, _ := d.checker.Status(service, e); v.State != health.Waiting && v.LastError != "" {
					down[endpointOf{name, e.String()}] = v.LastError
				}
			}
		}
	}
	return down
}
