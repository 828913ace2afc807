package daemon

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"stillproxy/internal/daemon/metrics"
)

// collect says how things stand at the moment of a scrape.
func (d *daemon) collect(ctx context.Context, out metrics.Scrape) {
	shown := d.shown.Load()
	out.Report(&shown.report)
	out.Health(d.checker.Totals())
	if shown.ready && shown.result.Settings.ConnectionMetrics {
		d.counts.Collect(ctx, shown.counted(), out)
	}

	omitted := out.Gauge("series_omitted", "Series that the metric's cap leaves out.", "metric")
	capped := func(name string, series int) int {
		omitted(float64(max(0, series-metrics.MaxSeries)), name)
		return min(series, metrics.MaxSeries)
	}
	list := d.unavailable()
	unavailable := out.Gauge("service_unavailable", "1 while the service cannot answer on this node.", "service", "reason")
	for _, u := range list[:capped("service_unavailable", len(list))] {
		unavailable(1, u.Service.String(), string(u.Reason))
	}
	down := sortedEndpoints(shown.down, nil)
	failing := out.Gauge("endpoint_failing", "1 while the endpoint fails the service's health check, or a passive check.", "service", "endpoint")
	for _, e := range down[:capped("endpoint_failing", len(down))] {
		failing(1, e.service.String(), e.endpoint)
	}
	findings := d.checker.TakenOut()
	takenOut := out.Gauge("passive_check_out", "1 while a passive check keeps the target out.", "service", "target", "reason")
	for _, f := range findings[:capped("passive_check_out", len(findings))] {
		takenOut(1, f.Service.String(), f.Address.String(), string(f.Reason))
	}

	refused := out.Counter("refused_total", "Connections refused for want of an endpoint, a port or a service.", "family")
	for _, rules := range shown.rules {
		if n, err := rules.Refused(); err == nil {
			refused(float64(n), rules.Family.String())
		}
	}
}

// sortedEndpoints lists those that are in one set and not in the other.
func sortedEndpoints(set, except map[endpointOf]string) []endpointOf {
	list := slices.DeleteFunc(slices.Collect(maps.Keys(set)), func(e endpointOf) bool { return except[e] != "" })
	return slices.SortedFunc(slices.Values(list), func(a, b endpointOf) int {
		return cmp.Or(a.service.Compare(b.service), cmp.Compare(a.endpoint, b.endpoint))
	})
}
