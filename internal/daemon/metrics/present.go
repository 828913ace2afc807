package metrics

import (
	"cmp"
	"slices"
	"strconv"
	"time"
	"unicode/utf8"

	"github.com/prometheus/client_golang/prometheus"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/health"
	"stillproxy/services"
)

// MaxSeries bounds each metric that names what is broken, so that an outage of
// everything does not take Prometheus down too.
const MaxSeries = 200

// Collector says how things stand at the moment of a scrape.
type Collector func(Scrape)

// Describe names nothing, so that the daemon is not asked before it has started.
func (Collector) Describe(chan<- *prometheus.Desc) {}

// Collect is called for each scrape.
func (c Collector) Collect(out chan<- prometheus.Metric) { c(out) }

// Scrape takes samples. Their names get the prefix "stillproxy_".
type Scrape chan<- prometheus.Metric

// Sample adds the value of one series, given the values of its labels.
type Sample func(value float64, labels ...string)

// Gauge declares a gauge with these labels.
func (out Scrape) Gauge(name, help string, labels ...string) Sample {
	return out.declare(prometheus.GaugeValue, name, help, labels)
}

// Counter declares a counter with these labels.
func (out Scrape) Counter(name, help string, labels ...string) Sample {
	return out.declare(prometheus.CounterValue, name, help, labels)
}

func (out Scrape) declare(kind prometheus.ValueType, name, help string, labels []string) Sample {
	desc := prometheus.NewDesc("stillproxy_"+name, help, labels, nil)
	return func(value float64, labels ...string) {
		for i, label := range labels {
			if !utf8.ValidString(label) { // a file's name can be any bytes
				labels[i] = strconv.Quote(label)
			}
		}
		out <- prometheus.MustNewConstMetric(desc, kind, value, labels...)
	}
}

// OneIf is the value of a gauge that says yes or no.
func OneIf(yes bool) float64 {
	if yes {
		return 1
	}
	return 0
}

// Health adds the totals of the health checks.
func (out Scrape) Health(totals health.Totals) {
	endpoints := out.Gauge("health_endpoints", "Probed endpoints, by health status.", "state")
	endpoints(float64(totals.Up), "up")
	endpoints(float64(totals.Down), "down")
	endpoints(float64(totals.Unknown), "unknown")
	out.Counter("health_probes_total", "Health probes made.")(float64(totals.Probes))
	out.Counter("health_probe_failures_total", "Health probes that failed.")(float64(totals.Failures))
	out.Counter("passive_check_removals_total", "Times that a passive check took a target out.")(float64(totals.TakenOut))
}

// Report adds what the status command shows.
func (out Scrape) Report(r *control.Report) {
	state := out.Gauge("state", "1 for the state that the daemon is in.", "state")
	for _, s := range []control.State{control.Starting, control.Failing, control.Degraded, control.OK} {
		state(OneIf(s == r.State), string(s))
	}
	out.Gauge("build_info", "The running version.", "version")(1, r.Version)
	out.Gauge("revision_info", "The hash of the active service definitions.", "revision")(1, r.Revision)
	if r.SourceRevision > 0 {
		const help = "The etcd revision of the published file whose rules are in the kernel."
		out.Gauge("source_revision", help)(float64(r.SourceRevision))
	}
	if !r.LastSync.IsZero() {
		const help = "When the kernel's rules last matched the active configuration."
		out.Gauge("last_sync_timestamp_seconds", help)(float64(r.LastSync.UnixMilli()) / 1000)
	}
	out.Gauge("services", "Active services.")(float64(r.ServiceCount))
	out.Gauge("endpoints", "Endpoints of the active services.")(float64(r.EndpointCount))
	out.Gauge("problems", "Problems that the status command lists.")(float64(len(r.Problems)))
	out.Gauge("warnings", "Warnings that the status command lists.")(float64(len(r.Warnings)))

	counts := map[conditions.Code]float64{}
	for _, c := range slices.Concat(r.Problems, r.Warnings) {
		counts[c.Code]++
	}
	condition := out.Gauge("condition", "Problems and warnings that have the code.", "code")
	for _, code := range conditions.Codes() {
		if code.Effect() != conditions.Unavailable {
			condition(counts[code], string(code))
		}
	}

	announced := out.Gauge("announced", "1 while this node holds the floating address.", "address")
	metric := out.Gauge("route_metric", "The metric of this node's route for the address, while it has one.", "address")
	for _, f := range r.Floating {
		if f.Metric > 0 {
			metric(float64(f.Metric), f.Address.String())
		}
		if !f.Bound {
			announced(OneIf(services.InSorted(r.Announced, f.Address)), f.Address.String())
		}
	}
	peerUp := out.Gauge("announce_peer_up", "1 while the peer is in touch, or restarting.", "peer")
	for _, peer := range r.Peers {
		peerUp(OneIf(peer.Up), peer.Address.String())
	}

	rejected := out.Gauge("source_rejected", "1 while the file's content is rejected.", "file")
	defined := out.Gauge("source_services", "Services that the file defines.", "file")
	age := out.Gauge("source_age_seconds", "Time since the file was last written.", "file", "format")
	for _, source := range notable(r.Sources) {
		rejected(OneIf(source.Rejected), source.Path)
		defined(float64(source.Services), source.Path)
		if !source.Modified.IsZero() {
			age(time.Since(source.Modified).Seconds(), source.Path, source.Format)
		}
	}
}

// notable returns the files that get series. Of very many, those are the exports and the
// largest, whose age an alert may watch, and as many again of the rejected ones.
func notable(all []control.Source) []control.Source {
	list := slices.Clone(all)
	slices.SortStableFunc(list, func(a, b control.Source) int {
		return cmp.Or(cmp.Compare(OneIf(b.IsExport()), OneIf(a.IsExport())), b.Services-a.Services)
	})
	first := min(len(list), MaxSeries)
	rejected := slices.DeleteFunc(list[first:], func(s control.Source) bool { return !s.Rejected })
	return list[:first+min(len(rejected), MaxSeries)]
}
