package httpserver

import (
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"stillproxy/internal/control"
	"stillproxy/internal/health"
)

// maxScrapes bounds the scrapes at work at once; others get 503.
const maxScrapes = 4

// Metrics counts what the daemon does. Any goroutine may call it.
type Metrics struct {
	registry *prometheus.Registry

	syncs, failures, rejections prometheus.Counter
	repairs                     *prometheus.CounterVec
	duration                    prometheus.Histogram

	// kube-proxy's, so that its dashboards go on working.
	kubeDuration           prometheus.Histogram
	kubeSynced, kubeQueued prometheus.Gauge
	kubeFailures           prometheus.Counter
}

// New returns metrics that call report and totals at each scrape, from the
// scrape's goroutine. report may return nil while there is nothing to say.
func NewMetrics(report func() *control.Report, totals func() health.Totals) *Metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		present{report, totals},
	)
	add := promauto.With(registry)
	counter := func(name, help string) prometheus.Counter {
		return add.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	gauge := func(name, help string) prometheus.Gauge {
		return add.NewGauge(prometheus.GaugeOpts{Name: name, Help: help})
	}
	durations := func(name string) prometheus.Histogram {
		return add.NewHistogram(prometheus.HistogramOpts{
			Name: name, Help: "Time taken by successful syncs.", Buckets: prometheus.ExponentialBuckets(0.001, 2, 15),
		})
	}
	m := &Metrics{
		registry:   registry,
		syncs:      counter("stillproxy_syncs_total", "Syncs that succeeded."),
		failures:   counter("stillproxy_sync_failures_total", "Syncs that failed."),
		rejections: counter("stillproxy_file_rejections_total", "Times that a file was rejected."),
		duration:   durations("stillproxy_sync_duration_seconds"),
		repairs: add.NewCounterVec(prometheus.CounterOpts{
			Name: "stillproxy_repairs_total", Help: "Times that rules or routes changed by another program were put back.",
		}, []string{"what"}),

		kubeDuration: durations("kubeproxy_sync_proxy_rules_duration_seconds"),
		kubeSynced:   gauge("kubeproxy_sync_proxy_rules_last_timestamp_seconds", "When the last sync succeeded."),
		kubeQueued:   gauge("kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds", "When a sync was last asked for."),
		kubeFailures: counter("kubeproxy_sync_proxy_rules_iptables_restore_failures_total", "Syncs that failed."),
	}
	// increase() misses the first step of a series that does not start at zero.
	m.repairs.WithLabelValues("rules")
	m.repairs.WithLabelValues("route")
	return m
}

// Handler serves /metrics. One collector's error does not hide the others.
func (m *Metrics) Handler() http.Handler {
	return promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{
		ErrorHandling: promhttp.ContinueOnError, MaxRequestsInFlight: maxScrapes,
	})
}

// Register adds a collector. It panics if one of its names is taken.
func (m *Metrics) Register(c prometheus.Collector) { m.registry.MustRegister(c) }

// Queued notes that a sync has been asked for.
func (m *Metrics) Queued() { m.kubeQueued.SetToCurrentTime() }

// Synced notes a sync that succeeded.
func (m *Metrics) Synced(took time.Duration) {
	m.syncs.Inc()
	m.duration.Observe(took.Seconds())
	m.kubeDuration.Observe(took.Seconds())
	m.kubeSynced.SetToCurrentTime()
}

// SyncFailed notes a sync that failed.
func (m *Metrics) SyncFailed() {
	m.failures.Inc()
	m.kubeFailures.Inc()
}

// FileRejected notes that a file's new content was not made active.
func (m *Metrics) FileRejected() { m.rejections.Inc() }

// Repaired notes that "rules" or a "route" had to be put back.
func (m *Metrics) Repaired(what string) { m.repairs.WithLabelValues(what).Inc() }
