package dns

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// limiter shares a fixed number of slots among clients. When it is full, the
// client that holds the most gives up the one that has been quiet for longest,
// so a client that asks for too much only ever loses its own.
type limiter struct {
	size int
	// grace is how long a slot is safe from clients that hold as many.
	grace   time.Duration
	dropped prometheus.Counter

	mu      sync.Mutex
	slots   []*slot // the quietest first
	clients map[netip.Addr]*holder
}

type holder struct {
	address netip.Addr
	held    int
}

type slot struct {
	holder *holder
	since  time.Time
	end    context.CancelFunc
}

// enter returns a slot, and a context that ends when it is taken away. The
// slot is nil if the client has its share already.
func (r *limiter) enter(ctx context.Context, client netip.Addr) (context.Context, *slot) {
	r.mu.Lock()
	defer r.mu.Unlock()
	h := r.clients[client]
	if h == nil {
		h = &holder{address: client}
	}
	if len(r.slots) >= r.size {
		r.dropped.Inc()
		// Of several that are equal, MaxFunc returns the first.
		loser := slices.MaxFunc(r.slots, func(a, b *slot) int { return a.holder.held - b.holder.held })
		if loser.holder.held <= h.held && time.Since(loser.since) < r.grace {
			return ctx, nil
		}
		r.remove(loser)
	}
	if r.clients == nil {
		r.clients = map[netip.Addr]*holder{}
	}
	ctx, end := context.WithCancel(ctx)
	p := &slot{h, time.Now(), end}
	h.held++
	r.clients[client], r.slots = h, append(r.slots, p)
	return ctx, p
}

// touch notes that a slot is in use.
func (r *limiter) touch(p *slot) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if i := slices.Index(r.slots, p); i >= 0 {
		p.since = time.Now()
		r.slots = append(slices.Delete(r.slots, i, i+1), p)
	}
}

// leave gives a slot back, unless it has been taken away.
func (r *limiter) leave(p *slot) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.remove(p)
}

func (r *limiter) remove(p *slot) {
	if i := slices.Index(r.slots, p); i >= 0 {
		r.slots = slices.Delete(r.slots, i, i+1)
		if p.holder.held--; p.holder.held == 0 {
			delete(r.clients, p.holder.address)
		}
		p.end()
	}
}
