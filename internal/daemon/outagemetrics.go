package daemon

import (
	"cmp"
	"maps"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
)

// maxSeries bounds each metric that names what is broken, so that an outage of
// everything does not take Prometheus down too.
const maxSeries = 200

var (
	unavailableDesc = prometheus.NewDesc("stillproxy_service_unavailable", "1 while the service cannot answer on this node.", []string{"service", "reason"}, nil)
	failingDesc     = prometheus.NewDesc("stillproxy_endpoint_failing", "1 while the endpoint fails the service's health check.", []string{"service", "endpoint"}, nil)
	omittedDesc     = prometheus.NewDesc("stillproxy_series_omitted", "Series that the metric's cap leaves out.", []string{"metric"}, nil)
	refusedDesc     = prometheus.NewDesc("stillproxy_refused_total", "Connections refused for want of an endpoint, a port or a service.", []string{"family"}, nil)
)

// outageMetrics names what is broken at the moment of a scrape.
type outageMetrics struct{ *daemon }

// Describe names nothing, so that the daemon is not asked before it has started.
func (outageMetrics) Describe(chan<- *prometheus.Desc) {}

func (m outageMetrics) Collect(out chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value int, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
	}
	list := m.unavailable()
	for _, u := range list[:min(len(list), maxSeries)] {
		gauge(unavailableDesc, 1, u.Service.String(), string(u.Reason))
	}
	gauge(omittedDesc, max(0, len(list)-maxSeries), "service_unavailable")

	shown := m.shown.Load()
	down := sortedEndpoints(m.down(shown))
	for _, e := range down[:min(len(down), maxSeries)] {
		gauge(failingDesc, 1, e.service.String(), e.endpoint)
	}
	gauge(omittedDesc, max(0, len(down)-maxSeries), "endpoint_failing")

	for _, rules := range shown.rules {
		if n, err := rules.Refused(); err == nil {
			out <- prometheus.MustNewConstMetric(refusedDesc, prometheus.CounterValue, float64(n), rules.Family.String())
		}
	}
}

func sortedEndpoints(set map[endpointOf]string) []endpointOf {
	return slices.SortedFunc(maps.Keys(set), func(a, b endpointOf) int {
		return cmp.Or(a.service.Compare(b.service), cmp.Compare(a.endpoint, b.endpoint))
	})
}
