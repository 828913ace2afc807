package daemon

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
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
	number   uint64 // counts up
	taken    time.Time
	result   *source.Result
	report   control.Report
	catalog  *services.Catalog
	rules    dataplane.Serving
	failing  services.Failing
	dnsPort  uint16
	floating []netip.Addr
	flannel  []netip.Prefix
	host     *dataplane.Host // nil before the first sync
	here     services.Locality
	polled   polled
	answers  resolve.Answers
	// lookingUp means that a host name awaits its first answer.
	lookingUp   bool
	maintenance []resolve.Target
	// counted means that connection_metrics is on.
	counted bool
	// ready means that systemd has been told so.
	ready bool
}

func (d *daemon) report() *control.Report { return &d.shown.Load().report }

// publish shows the loop's state to commands, HTTP, the log and systemd.
func (d *daemon) publish() {
	before, now := d.shown.Load(), d.takeSnapshot(d.web.Warnings())
	now.number = before.number + 1
	now.ready = before.ready || now.report.State.Healthy()
	locality := &services.Locality{NodeName: now.report.Node.Node}
	nodePortRanges := d.result.Settings.NodePortAddresses
	if d.sync.host != nil {
		locality, nodePortRanges = &d.sync.host.Locality, d.sync.host.NodePortRanges
	}
	d.web.Update(httpserver.View{
		Node: now.report.Node, Healthy: now.ready && !now.polled.overdue, Catalog: cmp.Or(d.sync.served, now.catalog), Failing: now.failing,
		Locality: locality, NodePortRanges: nodePortRanges, ProxyMode: d.result.Settings.ProxyMode,
	})
	d.logHealth(before, now)
	d.logProblems(&before.report, &now.report)
	d.shown.Store(now)
	offer(d.historian.snapshots, now)
	if line := now.statusLine(); now.ready && !before.ready {
		systemd.Ready(line)
	} else if line != before.statusLine() {
		systemd.Status(line)
	}
}

func (s *snapshot) statusLine() string {
	line := fmt.Sprintf("%s: %s, revision %s", s.report.State, screen.Count(s.report.ServiceCount, "service"), s.report.Revision)
	if len(s.report.Problems) > 0 {
		line += "; " + s.report.Problems[0].Error()
	}
	return line
}

func (d *daemon) takeSnapshot(portWarnings []conditions.Condition) *snapshot {
	result := d.result
	s := &snapshot{catalog: cmp.Or(d.sync.input.Catalog, result.Catalog), failing: d.sync.input.Failing, dnsPort: d.sync.input.DNSPort, counted: result.Settings.ConnectionMetrics}
	s.result, s.taken, s.host = result, time.Now(), d.sync.host
	s.polled, s.rules = d.poll(), d.syncer.Serving()
	if d.sync.host != nil {
		s.flannel, s.here = d.sync.host.Flannel.Networks, d.sync.host.Locality
	}
	s.report = control.Report{
		Node:         d.node(),
		ServiceCount: result.Catalog.Size().Services, EndpointCount: result.Catalog.Size().Endpoints,
		Problems: append(append(d.ownProblems(), s.polled.problems...), result.Problems...),
		Warnings: append(append(d.ownWarnings(), portWarnings...), slices.Concat(s.polled.warnings, result.Warnings)...),
		Sources:  append([]control.Source{}, result.Sources...),
		Routes:   []string{},
	}
	for _, r := range d.sync.outcome.Routes {
		s.report.Routes = append(s.report.Routes, r.String())
	}
	s.floating = d.sync.input.Floating
	d.reportFloating(&s.report)
	d.reportServed(s)
	problems, warnings := conditions.Split(d.conditions.All())
	s.report.Problems, s.report.Warnings = append(s.report.Problems, problems...), append(s.report.Warnings, warnings...)
	switch {
	case !d.sync.tried:
		s.report.State = control.Starting
	case d.sync.err != nil:
		s.report.State = control.Failing
	case len(s.report.Problems) > 0:
		s.report.State = control.Degraded
	default:
		s.report.State = control.OK
	}
	return s
}

func (d *daemon) ownProblems() []conditions.Condition {
	problems := []conditions.Condition{}
	if d.sync.err != nil {
		problems = append(problems, conditions.Condition{Message: "the kernel was not updated, and is tried again: " + strings.ReplaceAll(d.sync.err.Error(), "\n", "; ")})
	}
	for _, message := range d.sync.outcome.Problems {
		problems = append(problems, conditions.Condition{Message: message})
	}
	if d.sync.dnsErr != nil {
		problems = append(problems, conditions.Condition{Message: "built-in DNS is off: " + d.sync.dnsErr.Error()})
	}
	return problems
}

func (d *daemon) ownWarnings() []conditions.Condition {
	warnings := []conditions.Condition{}
	warn := func(format string, args ...any) {
		warnings = append(warnings, conditions.Condition{Message: fmt.Sprintf(format, args...)})
	}
	if d.result.Nothing {
		warn("there is no valid source and none is remembered, so the kernel is left as it is")
	}
	for _, message := range d.sync.outcome.Warnings {
		warn("%s", message)
	}
	was, now := d.started, d.result.Settings
	for _, setting := range [...][3]string{
		{"healthz_address", was.HealthzAddress, now.HealthzAddress},
		{"metrics_address", was.MetricsAddress, now.MetricsAddress},
		{"state_dir", was.StateDir, now.StateDir},
		{"run_dir", was.RunDir, now.RunDir},
	} {
		if setting[1] != setting[2] {
			warn("%s is now %q, which needs a restart: run \"systemctl restart stillproxy\"", setting[0], setting[2])
		}
	}
	first := len(warnings)
	for name, failing := range d.sync.input.Failing {
		if s := d.sync.input.Catalog.Find(name); s != nil && s.AllFail(failing) {
			effect := "new connections are refused"
			if s.FailsOpen(failing) {
				effect = "traffic is still sent to them"
			}
			warnings = append(warnings, s.Problem(services.KeyHealthCheck,
				`all endpoints are failing their health check; %s: see "stillproxy status %s"`, effect, name))
		}
	}
	slices.SortFunc(warnings[first:], func(a, b conditions.Condition) int { return strings.Compare(a.Service, b.Service) })
	return warnings
}
