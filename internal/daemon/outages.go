package daemon

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/health"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

// outages finds the services that cannot answer. It works beside the loop, and
// whoever needs the result first brings it up to the last snapshot.
type outages struct {
	mu    sync.Mutex
	plans [2]*plan.Plan // by family
	known map[services.Name]conditions.Condition
	// told is the start of the newest that a reload has warned of. What was so at the start is no news.
	told time.Time
}

// followOutages plans only the services that have changed since its last call.
func (d *daemon) followOutages() {
	o := &d.outages
	o.mu.Lock()
	defer o.mu.Unlock()
	shown := d.shown.Load()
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
	o.plans = plans
	first, changes := o.known == nil, 0
	if first {
		o.known = map[services.Name]conditions.Condition{}
	}
	for name := range touched {
		was, now := o.known[name], outage(plans, name)
		if now == was {
			continue
		}
		changes++
		o.known[name] = now
		if now.Code == "" {
			delete(o.known, name)
		}
		switch {
		case first, changes > logLimit, now.Code == was.Code:
		case now.Code != "":
			d.log.Warn("service cannot answer", "service", now.Service, "reason", now.Message)
		case shown.catalog.Find(name) != nil:
			d.log.Info("service can answer again", "service", was.Service)
		}
	}
	if changes > 0 {
		d.conditions.Set("outages", slices.Collect(maps.Values(o.known))...)
	}
	if first {
		o.told = time.Now()
	}
}

// outage gives the gravest reason for which a service cannot answer, or the zero value.
func outage(plans [2]*plan.Plan, name services.Name) conditions.Condition {
	at, frontends := map[conditions.Code][]plan.Socket{}, 0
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
				frontends++
				var reason conditions.Code
				switch {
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
	for _, reason := range []conditions.Code{control.AllFailing, control.NoEndpoints, control.NoLocalEndpoint} {
		if len(at[reason]) > 0 {
			return unavailableAt(name, reason, at[reason], frontends)
		}
	}
	return conditions.Condition{}
}

// unavailableAt names the sockets only if they are not all of the service's frontends.
func unavailableAt(name services.Name, reason conditions.Code, at []plan.Socket, frontends int) conditions.Condition {
	u := control.Unavailable{Reason: reason}
	if len(at) < frontends {
		u.At = socketWords(at)
	}
	return conditions.Condition{Code: reason, Service: name.String(), At: strings.Join(u.At, ", "), Message: u.Why()}
}

func socketWords(sockets []plan.Socket) (words []string) {
	for _, s := range sockets {
		where := "node"
		if s.Address.IsValid() {
			where = s.Address.String()
		}
		text := where + " port " + services.Port{Protocol: s.Protocol, Port: s.First, EndPort: s.Last}.String()
		// A node port is in the plans of both families.
		if !slices.Contains(words, text) {
			words = append(words, text)
		}
	}
	return words
}

// unavailable lists the services that cannot answer. Lists are cut short, so the
// newest come first, and last those that other nodes serve.
func (d *daemon) unavailable() []control.Unavailable {
	d.followOutages()
	list, gravest := []control.Unavailable{}, map[string]conditions.Condition{}
	for _, c := range d.conditions.All() {
		// What the plan says comes first, and explains what real connections meet.
		if was := gravest[c.Service].Code; c.Code.Effect() == conditions.Unavailable && (was == "" || was == control.NoLocalEndpoint) {
			gravest[c.Service] = c
		}
	}
	for _, c := range gravest {
		name, _ := services.ParseName(c.Service)
		u := control.Unavailable{Service: name, Reason: c.Code, Since: c.Since}
		if c.At != "" {
			u.At = strings.Split(c.At, ", ")
		}
		list = append(list, u)
	}
	rank := map[conditions.Code]int{control.NoLocalEndpoint: 1}
	slices.SortFunc(list, func(a, b control.Unavailable) int {
		return cmp.Or(rank[a.Reason]-rank[b.Reason], b.Since.Compare(a.Since), a.Service.Compare(b.Service))
	})
	return list
}

// freshOutages returns a warning for each service that has become unavailable
// since the last call. A file is usually applied before its reload is asked for.
func (d *daemon) freshOutages() (warnings []conditions.Condition) {
	list, catalog := d.unavailable(), d.shown.Load().catalog
	d.outages.mu.Lock()
	defer d.outages.mu.Unlock()
	told := d.outages.told
	for _, u := range list {
		if u.Since.After(d.outages.told) {
			d.outages.told = u.Since
		}
		// The other reasons do not follow from the files.
		ofFiles := u.Reason == control.NoEndpoints || u.Reason == control.NoLocalEndpoint
		if s := catalog.Find(u.Service); s != nil && u.Since.After(told) && ofFiles {
			warnings = append(warnings, s.Condition(u.Reason, services.KeyEndpoints,
				`it now cannot answer (%s): see "stillproxy history %s"`, u.Why(), u.Service))
		}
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
			if service.Fails(e, set) {
				if v, _ := d.checker.Status(service, e); v.State != health.Waiting && v.LastError != "" {
					down[endpointOf{name, e.String()}] = v.LastError
				}
			}
		}
	}
	return down
}
