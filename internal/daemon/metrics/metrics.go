// Package metrics gives Prometheus what the daemon has done, and how things stand
// at each scrape. The names are a promise to dashboards and alert rules.
package metrics

import (
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// maxScrapes bounds the scrapes at work at once; others get 503.
const maxScrapes = 4

// Metrics counts what the daemon does. Any goroutine may use it.
type Metrics struct {
	// Rejections counts the saves of a file that were turned down.
	Rejections prometheus.Counter
	// RuleRepairs and RouteRepairs count the times that another program's change was undone.
	RuleRepairs, RouteRepairs prometheus.Counter
	// Moves counts the floating addresses that changed hands.
	Moves prometheus.Counter
	// Queued is when a sync was last asked for.
	Queued prometheus.Gauge

	*prometheus.Registry
	syncs, failures, kubeFailures prometheus.Counter
	duration, kubeDuration        prometheus.Histogram
	kubeSynced                    prometheus.Gauge
}

// New returns metrics that call collect at each scrape, from the scrape's goroutine.
func New(collect Collector) *Metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		collect,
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
	repairs := add.NewCounterVec(prometheus.CounterOpts{
		Name: "stillproxy_repairs_total", Help: "Times that rules or routes changed by another program were put back.",
	}, []string{"what"})
	return &Metrics{
		Registry:     registry,
		Rejections:   counter("stillproxy_file_rejections_total", "Times that a file was rejected."),
		RuleRepairs:  repairs.WithLabelValues("rules"),
		RouteRepairs: repairs.WithLabelValues("route"),
		Moves:        counter("stillproxy_announce_moves_total", "Times that this node saw a floating address change hands."),
		syncs:        counter("stillproxy_syncs_total", "Syncs that succeeded."),
		failures:     counter("stillproxy_sync_failures_total", "Syncs that failed."),
		duration:     durations("stillproxy_sync_duration_seconds"),

		// These are kube-proxy's, so that its dashboards go on working.
		Queued:       gauge("kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds", "When a sync was last asked for."),
		kubeDuration: durations("kubeproxy_sync_proxy_rules_duration_seconds"),
		kubeSynced:   gauge("kubeproxy_sync_proxy_rules_last_timestamp_seconds", "When the last sync succeeded."),
		kubeFailures: counter("kubeproxy_sync_proxy_rules_iptables_restore_failures_total", "Syncs that failed."),
	}
}

// Handler serves /metrics. One collector's error does not hide the others.
func (m *Metrics) Handler() http.Handler {
	return promhttp.HandlerFor(m.Registry, promhttp.HandlerOpts{
		ErrorHandling: promhttp.ContinueOnError, MaxRequestsInFlight: maxScrapes,
	})
}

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
