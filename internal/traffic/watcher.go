// Package traffic tells what becomes of real TCP connections to services.
//
//	rules log samples ─▶ NFLOG ─▶ judge, a round later, asks conntrack ─▶ Event
//
//	sample            its conntrack entry     event
//	a further SYN     still waits             Unanswered
//	a reset           has gone                Refused
//	an ICMP error     still waits             Refused or Unanswered
//	a first SYN       was never made          Dropped, if the plan gives it an endpoint
//	a SYN-ACK                                 none; see Watcher.LastAnswer
//
// plan.Sample lists the samples and their limits. The table is never dumped.
package traffic

import (
	"maps"
	"net/netip"
	"sync"
	"time"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// Watcher hands out the kernel's reports. The zero Watcher is ready, and any goroutine may use it.
type Watcher struct {
	mu          sync.Mutex
	subscribers []func(Event)
	answered    map[netip.AddrPort]time.Time
	plans       [2]*plan.Plan
	since       [2]time.Time
}

// Subscribe has handle called for each event, from one goroutine. It must not block.
func (w *Watcher) Subscribe(handle func(Event)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.subscribers = append(w.subscribers, handle)
}

func (w *Watcher) publish(e Event) {
	w.mu.Lock()
	subscribers := w.subscribers
	w.mu.Unlock()
	for _, handle := range subscribers {
		handle(e)
	}
}

// Follow tells which plan the kernel now holds for each family. Either may be nil.
func (w *Watcher) Follow(plans [2]*plan.Plan) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for family, p := range plans {
		if p != w.plans[family] {
			w.plans[family], w.since[family] = p, time.Now()
		}
	}
}

// served returns the plan of a packet's family, and since when the kernel holds it.
func (w *Watcher) served(p *packet) (*plan.Plan, time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	family := services.FamilyOf(p.to.Addr())
	return w.plans[family], w.since[family]
}

// LastAnswer returns when an endpoint last accepted a real client's connection through a
// service, or the zero time if not in the last ten minutes. It may be a second too early.
func (w *Watcher) LastAnswer(endpoint netip.AddrPort) time.Time {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.answered[endpoint]
}

// LastAnswerToOthers is LastAnswer at any port, for connections whose source was not an address of this node.
func (w *Watcher) LastAnswerToOthers(endpoint netip.Addr) time.Time {
	return w.LastAnswer(anyPort(endpoint))
}

func anyPort(addr netip.Addr) netip.AddrPort { return netip.AddrPortFrom(addr, 0) }

func (w *Watcher) noteAnswer(endpoint netip.AddrPort, at time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.answered == nil {
		w.answered = map[netip.AddrPort]time.Time{}
	}
	if at.After(w.answered[endpoint]) {
		w.answered[endpoint] = at
	}
}

func (w *Watcher) forgetAnswers(now time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	maps.DeleteFunc(w.answered, func(_ netip.AddrPort, at time.Time) bool { return now.Sub(at) > 10*time.Minute })
}
