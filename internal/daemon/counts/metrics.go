package counts

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"stillproxy/internal/daemon/metrics"
	"stillproxy/services"
)

// A reading is kept for minAge, or for restFactor times as long as it took, so
// that no rate of scrapes can keep the host busy.
const (
	minAge     = 5 * time.Second
	restFactor = 10
)

// Collector gives the counts of every service as metrics. The zero value is ready to use.
type Collector struct {
	mu    sync.Mutex
	last  reading
	until time.Time
}

// reading never changes. A map that could not be read is nil.
type reading struct {
	total, open map[services.Name]uint64
}

// Collect adds the counts to a scrape.
func (c *Collector) Collect(ctx context.Context, src Source, out metrics.Scrape) {
	c.recent(func() reading { return src.readAll(ctx) }).add(out)
}

func (r reading) add(out metrics.Scrape) {
	total := out.Counter("service_connections_total",
		"Connections that this node has sent to the service's endpoints.", "service")
	for name, n := range r.total {
		total(float64(n), name.String())
	}
	open := out.Gauge("service_open_connections", "Connections to the service that conntrack holds as open.", "service")
	for name, n := range r.open {
		open(float64(n), name.String())
	}
	const help = "1 if the last reading of the connection counts was complete."
	out.Gauge("connection_counts_success", help)(metrics.OneIf(r.total != nil && r.open != nil))
}

func (c *Collector) recent(read func() reading) reading {
	c.mu.Lock()
	defer c.mu.Unlock()
	if began := time.Now(); !began.Before(c.until) {
		c.last = read()
		c.until = time.Now().Add(max(minAge, restFactor*time.Since(began)))
	}
	return c.last
}

func (src Source) readAll(ctx context.Context) reading {
	ctx, cancel := context.WithTimeout(ctx, totalsLimit)
	defer cancel()
	r := reading{total: map[services.Name]uint64{}, open: map[services.Name]uint64{}}
	list := src.Catalog.Services()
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
	return r
}
