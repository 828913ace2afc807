package dns

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// room shares a fixed number of places among clients. When it is full, the
// client that holds the most gives up the one that has been quiet for longest,
// so a client that asks for too much only ever loses its own.
type room struct {
	size int
	// grace is how long a place is safe from clients that hold as many.
	grace   time.Duration
	dropped prometheus.Counter

	mu      sync.Mutex
	places  []*place // the quietest first
	clients map[netip.Addr]*holder
}

type holder struct {
	address netip.Addr
	held    int
}

type place struct {
	holder *holder
	since  time.Time
	end    context.CancelFunc
}

// enter returns a place, and a context that ends when it is taken away. The
// place is nil if the client has its share already.
func (r *room) enter(ctx context.Context, client netip.Addr) (context.Context, *place) {
	r.mu.Lock()
	defer r.mu.Unlock()
	h := r.clients[client]
	if h == nil {
		h = &holder{address: client}
	}
	if len(r.places) >= r.size {
		r.dropped.Inc()
		// Of several that are equal, MaxFunc returns the first.
		loser := slices.MaxFunc(r.places, func(a, b *place) int { return a.holder.held - b.holder.held })
		if loser.holder.held <= h.held && time.Since(loser.since) < r.grace {
			return ctx, nil
		}
		r.remove(loser)
	}
	if r.clients == nil {
		r.clients = map[netip.Addr]*holder{}
	}
	ctx, end := context.WithCancel(ctx)
	p := &place{h, time.Now(), end}
	h.held++
	r.clients[client], r.places = h, append(r.places, p)
	return ctx, p
}

// touch notes that a place is in use.
func (r *room) touch(p *place) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if i := slices.Index(r.places, p); i >= 0 {
		p.since = time.Now()
		r.places = append(slices.Delete(r.places, i, i+1), p)
	}
}

// leave gives a place back, unless it has been taken away.
func (r *room) leave(p *place) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.remove(p)
}

func (r *room) remove(p *place) {
	if i := slices.Index(r.places, p); i >= 0 {
		r.places = slices.Delete(r.places, i, i+1)
		if p.holder.held--; p.holder.held == 0 {
			delete(r.clients, p.holder.address)
		}
		p.end()
	}
}
