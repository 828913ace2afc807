package daemon

import (
	"context"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/services"
)

// The conditions that the loop itself finds.
var (
	syncFailed       = conditions.Define("sync-failed", conditions.Failing)
	dnsOff           = conditions.Define("dns-off", conditions.LosesTraffic)
	noSource         = conditions.Define("no-source", conditions.Note)
	restartNeeded    = conditions.Define("restart-needed", conditions.Note)
	endpointsFailing = conditions.Define("endpoints-failing", conditions.Note)
)

// stateOf sums up the problems, of which the gravest comes first.
func stateOf(problems []conditions.Condition) control.State {
	switch {
	case len(problems) == 0:
		return control.OK
	case problems[0].Code.Effect() == conditions.Failing:
		return control.Failing
	}
	return control.Degraded
}

// noteSources passes on what is wrong with the files as they were last read.
func (d *daemon) noteSources() {
	list := slices.Clone(d.result.Conditions)
	if d.result.Nothing {
		list = append(list, noSource.New("there is no valid source and none is remembered, so the kernel is left as it is"))
	}
	needsRestart := func(key, was, now string) {
		if was != now {
			const fix = "systemctl restart stillproxy"
			c := restartNeeded.New("%s is now %q, which needs a restart: run %q", key, now, fix)
			c.Fix = fix
			list = append(list, c)
		}
	}
	was, now := d.started, d.result.Settings
	needsRestart("healthz_address", was.HealthzAddress, now.HealthzAddress)
	needsRestart("metrics_address", was.MetricsAddress, now.MetricsAddress)
	needsRestart("state_dir", was.StateDir, now.StateDir)
	needsRestart("run_dir", was.RunDir, now.RunDir)
	d.conditions.Set("sources", list...)
}

// noteSync passes on what the last sync found. After a failure, what the last good one found still stands.
func (d *daemon) noteSync(err error) {
	var list []conditions.Condition
	for name, failing := range d.sync.input.Failing {
		s := d.sync.input.Catalog.Find(name)
		which, effect := "all", "new connections are refused"
		switch {
		case s == nil:
			continue
		case s.FailsOpen(failing):
			effect = "traffic is still sent to them"
		case s.AllFail(failing):
		case s.Usable(failing, func(e *services.Endpoint) bool { return e.HealthCheck == services.On }) == nil:
			which, effect = "all checked", "only those with health_check = false are used"
		default:
			continue
		}
		list = append(list, s.Condition(endpointsFailing, services.KeyHealthCheck,
			`%s endpoints are failing their health check; %s: see "stillproxy status %s"`, which, effect, name))
	}
	slices.SortFunc(list, func(a, b conditions.Condition) int { return strings.Compare(a.Service, b.Service) })
	d.conditions.Set("sync: health", list...)

	list = slices.Clone(d.sync.outcome.Conditions)
	if err != nil {
		cause := strings.ReplaceAll(err.Error(), "\n", "; ")
		list = append(list, syncFailed.New("the kernel was not updated, and is tried again: %s", cause))
	}
	d.conditions.Set("sync", list...)
}

// noteStalledReads is polled, as a read that hangs brings no event.
func (d *daemon) noteStalledReads() { d.conditions.Set("reads", d.watcher.Stalled()...) }

// watchAffinity looks for full lists beside the loop, as there may be thousands to read.
func (d *daemon) watchAffinity(ctx context.Context) {
	// A look may be slow only because it waited for a write, and the kernel forgets a full set after a minute.
	const period, longest = 3 * time.Second, 30 * time.Second
	for pause := period; ; {
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return
		}
		began := time.Now()
		d.conditions.Set("affinity", d.shown.Load().rules.FullAffinity()...)
		pause = min(max(period, 200*time.Since(began)), longest)
	}
}
