package dns

import (
	"net/netip"
	"time"
)

const (
	// costly is some twenty times what an ordinary answer takes. One for a
	// headless service with thousands of endpoints takes milliseconds.
	costly = 250 * time.Microsecond
	// allowance is what one client's costly answers may take of each second.
	allowance = 250 * time.Millisecond
)

// cpuBudget knows which clients keep a UDP socket's one goroutine busy.
type cpuBudget struct {
	since time.Time
	spent map[netip.Addr]time.Duration
}

func (e *cpuBudget) charge(client netip.Addr, took time.Duration) {
	if took < costly {
		return
	}
	if time.Since(e.since) >= time.Second {
		*e = cpuBudget{time.Now(), map[netip.Addr]time.Duration{}}
	}
	e.spent[client] += took
}

func (e *cpuBudget) usedUp(client netip.Addr) bool {
	return e.spent[client] > allowance && time.Since(e.since) < time.Second
}
