package daemon

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/daemon/systemd"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/history"
	"stillproxy/internal/screen"
	"stillproxy/internal/source"
	"stillproxy/services"
)

// logLimit bounds the lines of one kind that one sync logs.
const logLimit = 20

func (d *daemon) logOutcome(out dataplane.Outcome) {
	if out.Repaired > 0 {
		d.metrics.RuleRepairs.Inc()
		d.log.Warn("repaired rules that someone else had changed", "chains_and_jumps", out.Repaired)
	}
	if out.RouteRepaired {
		d.metrics.RouteRepairs.Inc()
		d.log.Warn("repaired a service route that had gone")
	}
	for _, r := range out.Added {
		d.log.Info("route set", "range", r.Range.String(), "device", r.Device)
	}
	for _, r := range out.Removed {
		d.log.Info("route removed", "range", r.Range.String(), "device", r.Device)
	}
	for _, switched := range out.Switched {
		d.log.Info("set " + switched)
	}
}

// logSync says what changed, by service. A sync that wrote nothing is no news.
func (d *daemon) logSync(ctx context.Context, out dataplane.Outcome, took time.Duration) {
	catalog, first := d.result.Catalog, d.sync.last.IsZero()
	changes := catalog.ChangesSince(d.sync.catalog)
	settings := history.CompareSettings(d.sync.settings, d.result.Settings)
	for _, change := range settings {
		d.log.Info("setting " + change.String())
	}
	for i, change := range changes {
		level := slog.LevelInfo
		if i >= logLimit || first && len(changes) > logLimit {
			level = slog.LevelDebug
		}
		if !d.log.Enabled(ctx, level) {
			break
		}
		name := change.Name.String()
		d.log.Log(ctx, level, "service "+name+": "+oneLine(change.Differences()), systemd.Field("service", name))
	}
	level, changed := slog.LevelDebug, len(changes)+len(settings)
	if first || changed > 0 || out.Any() {
		level = slog.LevelInfo
	}
	fields := []any{
		"revision", catalog.Revision(), "services", catalog.Size().Services,
		"changed", changed, "chains_written", out.Chains,
	}
	if out.Elements > 0 {
		fields = append(fields, "elements_written", out.Elements)
	}
	if len(changes) > 0 {
		fields = append(fields, "read", d.result.Took.Round(100*time.Microsecond))
	}
	d.log.Log(ctx, level, "synced", append(fields, "took", took.Round(100*time.Microsecond))...)
}

// oneLine words the changes of one service, as many as suit a line of the log.
func oneLine(changes []services.Difference) string {
	const shown = 8
	words := screen.Texts(changes[:min(len(changes), shown)])
	if len(changes) > shown {
		words = append(words, fmt.Sprintf("and %d more", len(changes)-shown))
	}
	return strings.Join(words, "; ")
}

// logConditions tells each problem and warning once, when it appears.
func (d *daemon) logConditions(before, now *control.Report) {
	tell := func(log func(string, ...any), old, list []conditions.Condition) {
		told := map[conditions.Condition]bool{}
		for _, c := range old {
			told[c] = true
		}
		fresh := slices.DeleteFunc(slices.Clone(list), func(c conditions.Condition) bool { return told[c] })
		for _, c := range fresh[:min(len(fresh), logLimit)] {
			log(c.Error(), systemd.Field("code", string(c.Code)),
				systemd.Field("file", c.File), systemd.Field("service", c.Service))
		}
		if len(fresh) > logLimit {
			log(`there are more: "stillproxy status --json" lists them`, "more", len(fresh)-logLimit)
		}
	}
	tell(d.log.Error, before.Problems, now.Problems)
	tell(d.log.Warn, before.Warnings, now.Warnings)
	if before.State != now.State {
		d.log.Info("state is " + string(now.State))
	}
}

// countRejected counts each save of a file that was turned down.
func (d *daemon) countRejected(previous *source.Result) {
	for _, source := range d.result.Sources {
		if source.Rejected && (previous == nil || !slices.Contains(previous.Sources, source)) {
			d.metrics.Rejections.Inc()
		}
	}
}
