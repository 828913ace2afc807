package health

import (
	"net/netip"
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

	mu       sync.Mutex
	accepted [2]map[netip.Addr]map[visit]bool // by family and endpoint; nil when it is too old
}

// visit is a client at one port of an endpoint.
type visit struct {
	client, source netip.Addr
	port           uint16
}

// reuseFactor keeps the reading of a large conntrack table to a fiftieth of a core.
const reuseFactor = 50

// answeredAt returns the source addresses from which a target has, or lately had, a connection through
// a service. A target cannot tell masqueraded clients apart, so sourcesOf leads from a client to those.
func (c *Clients) answeredAt(target netip.AddrPort, span uint16) (sources map[netip.Addr]bool, sourcesOf map[netip.Addr][]netip.Addr) {
	c.mu.Lock()
	defer c.mu.Unlock()
	family := services.FamilyOf(target.Addr())
	if c.accepted[family] == nil {
		c.read(family)
	}
	sources, sourcesOf = map[netip.Addr]bool{}, map[netip.Addr][]netip.Addr{}
	for v := range c.accepted[family][target.Addr()] {
		if v.port-target.Port() <= span {
			sources[v.source], sourcesOf[v.client] = true, append(sourcesOf[v.client], v.source)
		}
	}
	// A refusal may be reported under the source address.
	for source := range sources {
		sourcesOf[source] = append(sourcesOf[source], source)
	}
	return sources, sourcesOf
}

func (c *Clients) read(family services.Family) {
	began, accepted := time.Now(), map[netip.Addr]map[visit]bool{}
	// If the table cannot be read, LastAnswer alone speaks for the clients.
	_ = c.EachFlow(family, func(f services.Flow) {
		if f.Protocol != services.TCP || !f.Accepted || f.Target == f.Dialled {
			return
		}
		if accepted[f.Target.Addr()] == nil {
			accepted[f.Target.Addr()] = map[visit]bool{}
		}
		accepted[f.Target.Addr()][visit{f.Client.Addr(), f.Source, f.Target.Port()}] = true
	})
	c.accepted[family] = accepted
	time.AfterFunc(reuseFactor*time.Since(began), func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.accepted[family] = nil
	})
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
