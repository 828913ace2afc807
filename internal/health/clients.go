package health

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"stillproxy/services"
)

// Clients tells how real clients fare at a target.
type Clients struct {
	// LastAnswer returns when a target last accepted a connection through a service.
	LastAnswer func(target netip.AddrPort) time.Time
	// EachFlow visits the connections that conntrack knows.
	EachFlow func(services.Family, func(services.Flow)) error

	mu     sync.Mutex
	tables [2]*flowTable // by family; nil when it is too old
}

// flowTable is one reading of the translated TCP connections. It never changes.
// A target cannot tell masqueraded clients apart, so they count by the source that it sees.
type flowTable struct {
	accepted    map[netip.Addr]map[visit]bool // by endpoint
	masquerades map[netip.Addr][]netip.Addr   // by client
}

// visit is a source at one port of an endpoint.
type visit struct {
	source netip.Addr
	port   uint16
}

// reuseFactor keeps the reading of a large conntrack table to a fiftieth of a core.
const reuseFactor = 50

func (c *Clients) table(family services.Family) *flowTable {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.tables[family] == nil {
		began := time.Now()
		t := &flowTable{map[netip.Addr]map[visit]bool{}, map[netip.Addr][]netip.Addr{}}
		_ = c.EachFlow(family, t.add) // If it fails, LastAnswer alone speaks for the clients.
		c.tables[family] = t
		time.AfterFunc(reuseFactor*time.Since(began), func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.tables[family] = nil
		})
	}
	return c.tables[family]
}

func (t *flowTable) add(f services.Flow) {
	if f.Protocol != services.TCP || f.Target == f.Dialled {
		return
	}
	client, endpoint := f.Client.Addr(), f.Target.Addr()
	if f.Source != client && !slices.Contains(t.masquerades[client], f.Source) {
		t.masquerades[client] = append(t.masquerades[client], f.Source)
	}
	if !f.Accepted {
		return
	}
	if t.accepted[endpoint] == nil {
		t.accepted[endpoint] = map[visit]bool{}
	}
	t.accepted[endpoint][visit{f.Source, f.Target.Port()}] = true
}

// servedAt returns the sources that have, or lately had, a connection to a target.
func (t *flowTable) servedAt(target netip.AddrPort, span uint16) map[netip.Addr]bool {
	sources := map[netip.Addr]bool{}
	for v := range t.accepted[target.Addr()] {
		if v.port-target.Port() <= span {
			sources[v.source] = true
		}
	}
	return sources
}

// sourcesOf returns the addresses under which targets may see a client.
func (t *flowTable) sourcesOf(client netip.Addr) []netip.Addr {
	return append([]netip.Addr{client}, t.masquerades[client]...)
}

// lastAnswer is LastAnswer over all ports of a range.
func (c *Clients) lastAnswer(target netip.AddrPort, span uint16) (last time.Time) {
	for i := range int(span) + 1 {
		if at := c.LastAnswer(netip.AddrPortFrom(target.Addr(), target.Port()+uint16(i))); at.After(last) {
			last = at
		}
	}
	return last
}
