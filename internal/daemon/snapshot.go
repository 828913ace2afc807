package daemon

import (
	"cmp"
	"fmt"
	"net/netip"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/daemon/httpserver"
	"stillproxy/internal/daemon/systemd"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/resolve"
	"stillproxy/internal/screen"
	"stillproxy/internal/source"
	"stillproxy/services"
)

// snapshot is what other goroutines may see of the loop. It never changes.
type snapshot struct {
	result  *source.Result
	report  control.Report
	catalog *services.Catalog
	input   dataplane.Input // of the last sync
	rules   dataplane.Serving
	failing services.Failing
	down    map[endpointOf]string // nil before the first sync
	facts   control.Facts
	host    *dataplane.Host // nil before the first sync
	here    services.Locality
	answers resolve.Answers
	// lookingUp means that a host name awaits its first answer.
	lookingUp   bool
	maintenance []resolve.Target
	// ready means that systemd has been told so.
	ready bool
	// healthyUntil is when a failure will have lasted too long for /healthz. It is zero without one.
	healthyUntil time.Time
}

// publish shows the loop's state to commands, HTTP, the log and systemd.
func (d *daemon) publish() {
	d.noteStalledReads()
	before, now := d.shown.Load(), d.takeSnapshot()
	now.ready = before.ready || now.report.State.Healthy()
	view := httpserver.View{
		Node: now.report.Node, Healthy: now.ready, HealthyUntil: now.healthyUntil, Maintenance: d.stage.InMaintenance(),
		Catalog: cmp.Or(d.sync.served, now.catalog), Failing: now.failing, Locality: &now.here,
		NodePortRanges: d.result.Settings.NodePortAddresses, ProxyMode: d.result.Settings.ProxyMode,
	}
	if now.host != nil {
		view.NodePortRanges = now.host.NodePortRanges
	}
	d.web.Update(view)
	d.recordHistory(before, now)
	d.logConditions(&before.report, &now.report)
	d.shown.Store(now)
	d.traffic.Follow(now.rules.Plans())
	go d.followOutages()

	line := now.statusLine()
	if now.ready && !before.ready {
		systemd.Ready(line)
	} else if line != before.statusLine() {
		systemd.Status(line)
	}
}

func (s *snapshot) statusLine() string {
	r := &s.report
	line := fmt.Sprintf("%s: %s, revision %s", r.State, screen.Count(r.ServiceCount, "service"), r.Revision)
	if len(r.Problems) > 0 {
		line += "; " + r.Problems[0].Error()
	}
	return line
}

func (d *daemon) takeSnapshot() *snapshot {
	result, in, size := d.result, &d.sync.input, d.result.Catalog.Size()
	s := &snapshot{
		result: result, input: *in, host: d.sync.host, rules: d.syncer.Serving(),
		catalog: cmp.Or(in.Catalog, result.Catalog), failing: in.Failing,
		answers: d.memory.Answers, lookingUp: d.stage.Pending(), maintenance: d.stage.Maintenance(),
		facts: control.Facts{
			RunDir: d.started.RunDir, ConfigPath: d.options.ConfigPath, Flags: d.options.Flags,
			Failing: in.Failing, DNSPort: in.DNSPort, Floating: in.Floating, Elsewhere: in.Elsewhere,
			Names: d.memory.Answers.Addresses(), Earlier: d.memory.Earlier,
		},
		here: services.Locality{NodeName: result.Settings.NodeName},
		report: control.Report{
			Node: d.node(), ServiceCount: size.Services, EndpointCount: size.Endpoints,
			Sources: append([]control.Source{}, result.Sources...), Routes: []string{},
		},
	}
	if s.host != nil {
		s.facts.FlannelNetworks, s.facts.Overlays, s.here = s.host.Flannel.Networks, s.host.Overlays, s.host.Locality
	}
	r := &s.report
	r.Routes = append(r.Routes, screen.Texts(d.sync.outcome.Routes)...)
	if v := d.announced; len(result.Settings.Announce.Addresses) > 0 {
		r.Announced, r.Floating, r.Peers = append([]netip.Addr{}, v.Held...), v.Addresses, v.Peers
	}
	d.noteHostNames()

	// This snapshot shows every change so far, so none of them needs another.
	d.conditionsChanged.Clear()
	if d.sync.tried {
		d.tellAnnouncer()
	}
	r.Problems, r.Warnings = conditions.Split(d.conditions.All())
	r.State = stateOf(r.Problems)
	if !d.sync.tried {
		r.State = control.Starting
	} else if r.State == control.Failing {
		// kube-proxy allows two sync periods. The bounds keep an odd period from
		// draining a node over one retry, or hiding an outage for hours.
		patience := min(max(2*result.Settings.SyncPeriod, 5*time.Second), time.Minute)
		s.healthyUntil = r.Problems[0].Since.Add(patience)
	}
	return s
}
