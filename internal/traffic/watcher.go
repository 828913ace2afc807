// Package traffic tells what becomes of real TCP connections to services.
package traffic

import (
	"net/netip"
	"sync"
	"time"
)

// Watcher hands out the kernel's reports. The zero Watcher is ready, and any goroutine may use it.
type Watcher struct {
	mu          sync.Mutex
	subscribers []func(Event)
	answered    map[netip.AddrPort]time.Time
}

// Subscribe has handle called for each event, from one goroutine. It must not block.
func (w *Watcher) Subscribe(handle func(Event)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.subscribers = append(w.subscribers, handle)
}

// LastAnswer returns when an endpoint last accepted a real client's connection through a
// service, or the zero time if not in the last ten minutes. It may be a second too early.
func (w *Watcher) LastAnswer(endpoint netip.AddrPort) time.Time {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.answered[endpoint]
}
