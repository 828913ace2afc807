package dns

import (
	"sync/atomic"

	"github.com/miekg/dns"
	"github.com/prometheus/client_golang/prometheus"
)

// The counts belong to the process, as a server comes and goes with the settings.
var (
	queries          = counters("queries_total", "DNS queries from the host and its pods.", "protocol")
	responses        = counters("responses_total", "DNS replies, by status.", "rcode")
	cacheLookups     = counters("cache_lookups_total", "Queries for names outside the cluster.", "result")
	shed             = counters("shed_total", "What was taken from the busiest client, to keep room for others.", "what")
	upstreamQueries  = counters("upstream_queries_total", "Queries sent to an upstream server.", "server")
	upstreamFailures = counters("upstream_failures_total", "Queries that an upstream server left unanswered, or answered with an error.", "server")
	upstreamDuration = prometheus.NewHistogram(prometheus.HistogramOpts{
		Name: "stillproxy_dns_upstream_duration_seconds", Help: "Time that upstream servers took to reply.",
		Buckets: prometheus.ExponentialBuckets(0.001, 2, 13),
	})
	upstreamUp = prometheus.NewDesc("stillproxy_dns_upstream_up", "0 while there is a warning about an upstream server.", []string{"server"}, nil)

	// These series exist from the start, as increase() misses the first step of one that does not.
	udpQueries, tcpQueries = queries.WithLabelValues("udp"), queries.WithLabelValues("tcp")
	cacheHits, cacheMisses = cacheLookups.WithLabelValues("hit"), cacheLookups.WithLabelValues("miss")
	shedToTCP              = shed.WithLabelValues("udp_answer")
	byRcode                = func() (list []prometheus.Counter) {
		for rcode := range dns.RcodeRefused + 1 {
			list = append(list, responses.WithLabelValues(dns.RcodeToString[rcode]))
		}
		return append(list, responses.WithLabelValues("other"))
	}()

	// running is the server that Listen started, until it is closed.
	running atomic.Pointer[Server]
)

func counters(name, help, label string) *prometheus.CounterVec {
	return prometheus.NewCounterVec(prometheus.CounterOpts{Name: "stillproxy_dns_" + name, Help: help}, []string{label})
}

func countResponse(rcode int) { byRcode[min(rcode, len(byRcode)-1)].Inc() }

// Collector gives Prometheus the metrics of built-in DNS, while a server runs.
type Collector struct{}

// Describe names nothing, as the metrics come and go.
func (Collector) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (Collector) Collect(out chan<- prometheus.Metric) {
	s := running.Load()
	if s == nil {
		return
	}
	for server, fault := range s.upstreams.faults(s.zone.Load()) {
		up := 0.0
		if fault == noFault {
			up = 1
		}
		out <- prometheus.MustNewConstMetric(upstreamUp, prometheus.GaugeValue, up, server.String())
		// These too must start at zero.
		upstreamQueries.WithLabelValues(server.String())
		upstreamFailures.WithLabelValues(server.String())
	}
	for _, c := range []prometheus.Collector{
		queries, responses, cacheLookups, shed, upstreamQueries, upstreamFailures, upstreamDuration,
	} {
		c.Collect(out)
	}
}
