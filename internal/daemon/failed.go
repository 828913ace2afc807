package daemon

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/daemon/failures"
	"stillproxy/internal/inspect/doctor"
	"stillproxy/internal/plan"
	"stillproxy/internal/traffic"
	"stillproxy/services"
)

const (
	reviewPeriod = 250 * time.Millisecond
	// rest is how many times as long as it has worked each of the two jobs then pauses.
	rest = 40
	// maxBlamed bounds the ways that the tracer follows in one run.
	maxBlamed = 64
)

// verdict is what one run of the tracer was asked and found, and when it has rested enough.
type verdict struct {
	asked  map[failures.Way]doctor.Failure
	causes map[failures.Way]doctor.Cause
	rested time.Time
}

// due reports whether the tracer should run again. For something new it may cut its rest short, and makes up for that later.
func (v verdict) due(suspects map[failures.Way]doctor.Failure) bool {
	const advance = 20 * time.Second
	for way, f := range suspects {
		was, known := v.asked[way]
		if left := time.Until(v.rested); left <= 0 || left < advance && (!known || f.Dark && !was.Dark) {
			return true
		}
	}
	return false
}

// watchFailures turns real connections that fail into conditions: of their
// service if none gets through, and of the node if the cause lies here.
func (d *daemon) watchFailures(ctx context.Context) {
	var (
		ledger   failures.Ledger
		last     verdict
		verdicts chan verdict // nil unless the tracer runs
		listed   map[services.Name]conditions.Condition
	)
	d.traffic.Subscribe(ledger.Add)
	for pause := reviewPeriod; ; {
		select {
		case <-time.After(pause):
		case last = <-verdicts:
			verdicts = nil
		case <-ctx.Done():
			return
		}
		began, shown := time.Now(), d.shown.Load()
		var plans []*plan.Plan
		for _, rules := range shown.rules {
			plans = append(plans, rules.Plan)
		}
		ports := ledger.Review(began, plans, d.traffic.LastAnswer)
		suspects := suspectsOf(ports)
		maps.DeleteFunc(last.causes, func(way failures.Way, c doctor.Cause) bool {
			f, fails := suspects[way]
			return !fails || c.Code == doctor.PathSilent && !f.Dark
		})
		if verdicts == nil && last.due(suspects) {
			verdicts = make(chan verdict, 1)
			go blame(ctx, shown, suspects, last.rested, verdicts)
		}

		dark := darkServices(plans, ports)
		d.logOutages(shown, listed, dark)
		listed = dark
		all := nodeFaults(ports, last.causes)
		if slices.ContainsFunc(shown.report.Problems, func(c conditions.Condition) bool { return doctor.Watched(c.Code) }) {
			// Doctor's checks say it better. Only fail-over may need more.
			all = slices.DeleteFunc(all, func(c conditions.Condition) bool { return !touches(c, shown.facts.Floating) })
		}
		for _, name := range slices.SortedFunc(maps.Keys(dark), services.Name.Compare) {
			all = append(all, dark[name])
		}
		d.conditions.Set("traffic", all...)
		pause = min(max(reviewPeriod, rest*time.Since(began)), time.Second)
	}
}

// suspectsOf picks the failures that this node could be the cause of. A refusal is the endpoint's own.
func suspectsOf(ports []failures.Port) map[failures.Way]doctor.Failure {
	suspects := map[failures.Way]doctor.Failure{}
	for _, dark := range []bool{true, false} {
		for _, p := range ports {
			for _, s := range p.Streaks {
				if p.Dark == dark && (dark || s.Lasts()) && s.Kind != traffic.Refused && len(suspects) < maxBlamed {
					suspects[s.Way] = doctor.Failure{
						Clients: s.Clients, Dialled: s.Dialled, Endpoint: s.Endpoint, Sent: s.Kind == traffic.Unanswered, Dark: dark,
					}
				}
			}
		}
	}
	return suspects
}

func blame(ctx context.Context, shown *snapshot, suspects map[failures.Way]doctor.Failure, rested time.Time, result chan<- verdict) {
	began := time.Now()
	// The order decides which paths are probed, so it must not change from run to run.
	list := slices.SortedFunc(maps.Values(suspects), func(a, b doctor.Failure) int { return a.Endpoint.Compare(b.Endpoint) })
	causes, waited := doctor.Blame(ctx, shown.host, shown.input, list)
	pause := max(0, time.Until(rested)) + max(time.Second, rest*(time.Since(began)-waited))
	v := verdict{suspects, map[failures.Way]doctor.Cause{}, time.Now().Add(pause)}
	for i, f := range list {
		if causes[i].Code != "" {
			v.causes[failures.Way{Dialled: f.Dialled, Endpoint: f.Endpoint}] = causes[i]
		}
	}
	result <- v
}

// nodeFaults gives one condition for each cause. Its At has the addresses that
// it keeps outside clients from, for fail-over.
func nodeFaults(ports []failures.Port, causes map[failures.Way]doctor.Cause) (list []conditions.Condition) {
	at := map[conditions.Condition][]string{}
	for _, p := range ports {
		for _, s := range p.Streaks {
			if c, found := causes[s.Way]; found && c.Outsiders {
				at[c.Condition] = append(at[c.Condition], s.Dialled.Addr().String())
			} else if found {
				at[c.Condition] = append(at[c.Condition], "local clients")
			}
		}
	}
	for c, places := range at {
		slices.Sort(places)
		c.At = strings.Join(slices.Compact(places), ", ")
		list = append(list, c)
	}
	slices.SortFunc(list, func(a, b conditions.Condition) int { return strings.Compare(a.Message, b.Message) })
	return list
}

func touches(c conditions.Condition, addresses []netip.Addr) bool {
	at := strings.Split(c.At, ", ")
	return slices.ContainsFunc(addresses, func(addr netip.Addr) bool { return slices.Contains(at, addr.String()) })
}

// darkServices gives a condition for each service with a port at which no connection gets through.
func darkServices(plans []*plan.Plan, ports []failures.Port) map[services.Name]conditions.Condition {
	reasons, at := map[services.Name]conditions.Code{}, map[services.Name][]plan.Socket{}
	for _, p := range ports {
		if !p.Dark {
			continue
		}
		reasons[p.Service] = control.OnlyRefusals
		if slices.ContainsFunc(p.Streaks, func(s failures.Streak) bool { return s.Kind != traffic.Refused }) {
			reasons[p.Service] = control.NoAnswer
		}
		for _, f := range p.Frontends {
			at[p.Service] = append(at[p.Service], f.Socket)
		}
	}
	dark := map[services.Name]conditions.Condition{}
	for name, reason := range reasons {
		frontends := 0
		for _, p := range plans {
			if s := p.Service(p.Catalog.Find(name)); s != nil {
				for _, port := range s.Ports {
					frontends += len(port.Frontends)
				}
			}
		}
		dark[name] = unavailableAt(name, reason, at[name], frontends)
	}
	return dark
}

func (d *daemon) logOutages(shown *snapshot, was, now map[services.Name]conditions.Condition) {
	lines := 0
	for name, c := range now {
		if was[name].Code == "" && lines < logLimit {
			lines++
			d.log.Warn("service cannot answer", "service", c.Service, "reason", c.Message)
		}
	}
	for name, c := range was {
		if now[name].Code == "" && lines < logLimit && shown.catalog.Find(name) != nil {
			lines++
			d.log.Info("connections to the service no longer fail", "service", c.Service)
		}
	}
}
