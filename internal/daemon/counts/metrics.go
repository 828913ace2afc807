package counts

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"stillproxy/services"
)

// A reading is kept for minAge, or for restFactor times as long as it took, so
// that no rate of scrapes can keep the host busy.
const (
	minAge     = 5 * time.Second
	restFactor = 10
)

var (
	totalDesc = prometheus.NewDesc("stillproxy_service_connections_total", "Connections that this node has sent to the service's endpoints.", []string{"service"}, nil)
	openDesc  = prometheus.NewDesc("stillproxy_service_open_connections", "Connections to the service that conntrack holds as open.", []string{"service"}, nil)
	readDesc  = prometheus.NewDesc("stillproxy_connection_counts_success", "1 if the last reading of the connection counts was complete.", nil, nil)
)

type collector struct {
	source func() (Source, bool)
	read   func(Source) reading

	mu    sync.Mutex
	last  reading
	until time.Time
}

// reading never changes. A map that could not be read is nil.
type reading struct {
	total, open map[services.Name]uint64
	err         error
}

// NewCollector returns the counts of every service as metrics, whenever source
// says that they are on. Readings end with ctx.
func NewCollector(ctx context.Context, source func() (src Source, on bool)) prometheus.Collector {
	return &collector{source: source, read: func(src Source) reading { return src.readAll(ctx) }}
}

func (*collector) Describe(out chan<- *prometheus.Desc) {
	out <- totalDesc
	out <- openDesc
	out <- readDesc
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	src, on := c.source()
	if !on {
		return
	}
	r := c.recent(src)
	for name, n := range r.total {
		out <- prometheus.MustNewConstMetric(totalDesc, prometheus.CounterValue, float64(n), name.String())
	}
	for name, n := range r.open {
		out <- prometheus.MustNewConstMetric(openDesc, prometheus.GaugeValue, float64(n), name.String())
	}
	success := 1.0
	if r.err != nil {
		success = 0
	}
	out <- prometheus.MustNewConstMetric(readDesc, prometheus.GaugeValue, success)
}

func (c *collector) recent(src Source) reading {
	c.mu.Lock()
	defer c.mu.Unlock()
	if began := time.Now(); !began.Before(c.until) {
		c.last = c.read(src)
		c.until = time.Now().Add(max(minAge, restFactor*time.Since(began)))
	}
	return c.last
}

func (src Source) readAll(ctx context.Context) reading {
	ctx, cancel := context.WithTimeout(ctx, totalsLimit)
	defer cancel()
	r, list := reading{total: map[services.Name]uint64{}, open: map[services.Name]uint64{}}, src.Catalog.Services()
	for _, s := range list {
		if s.Proxied() {
			r.total[s.Name], r.open[s.Name] = 0, 0
		}
	}
	totals, totalErr := src.Rules.Counters(ctx, list)
	for name, targets := range totals {
		for _, n := range targets {
			r.total[name] += n
		}
	}
	if totalErr != nil {
		r.total = nil
	}
	openErr := src.eachOpen(list, func(name services.Name, _ netip.AddrPort) { r.open[name]++ })
	if openErr != nil {
		r.open = nil
	}
	r.err = errors.Join(totalErr, openErr)
	return r
}
