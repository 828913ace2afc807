package plan

import (
	"net/netip"
	"slices"

	"stillproxy/services"
)

// Source says whom the targets see, at a frontend of a service with source_address.
//
// Like masquerading, it keeps the client's port where that is free. A client that
// uses a port again makes conntrack forget the old connection, while the server may
// still hold that in TIME_WAIT. With random ports, another connection then gets the
// forgotten one, and the server rejects its SYN as old.
type Source struct {
	// Pool is empty where the client's address is kept. Otherwise a fixed hash of
	// the client's address and port picks from it, so all nodes pick alike.
	Pool []netip.Addr
	// ByClient leaves the port out of that hash. FTP, for one, refuses a data
	// connection from another address than the control connection's.
	ByClient bool
	// The host's own connections are masqueraded if Host is set, and so are those
	// on the paths in Except. Their replies might not come back through the host.
	Host   bool
	Except []Path
	// Mark is the bit to clear in the packet mark.
	Mark uint32
}

// Path is the connections from one range to another or, with Leaves, to anywhere else.
type Path struct {
	From, To netip.Prefix
	Leaves   bool
}

// Masquerades reports whether a connection gets the host's address after all.
func (s *Source) Masquerades(h *Host, client, target netip.Addr) bool {
	return s.Host && h.Owns(client) ||
		slices.ContainsFunc(s.Except, func(p Path) bool { return p.From.Contains(client) && p.To.Contains(target) != p.Leaves })
}

func (p *Plan) addSources(s *services.Service, planned *Service) {
	atFloating, atOthers := p.source(s, true), p.source(s, false)
	for _, at := range planned.places() {
		switch {
		case at.Kind == ClusterIP:
		case services.InSorted(p.Host.Floating, at.Address):
			at.Source = atFloating
		default:
			at.Source = atOthers
		}
	}
}

// source returns nil where the traffic policy decides.
func (p *Plan) source(s *services.Service, atFloating bool) *Source {
	if s.SourceAddress.Client {
		return p.clientSource(s)
	}
	h, pool := p.Host, addressesIn(p.Family, s.SourceAddress.Pool)
	if len(pool) == 0 {
		return nil
	}
	anywhere := netip.PrefixFrom(pool[0], 0).Masked()
	floats := func(addr netip.Addr) bool { return services.InSorted(h.Floating, addr) }
	// A list may name addresses of several nodes. One that answers for none may still be their router.
	if slices.ContainsFunc(pool, h.Owns) || slices.ContainsFunc(pool, floats) {
		pool = slices.DeleteFunc(pool, h.LeavesUnanswered)
	}
	// Outsiders reach a floating address only at its holder, which holds the pool too.
	// So those rules stand ready on every node, and a fail-over need not wait for them.
	if !atFloating {
		pool = slices.DeleteFunc(pool, func(addr netip.Addr) bool { return services.InSorted(h.Elsewhere, addr) })
	}
	if len(pool) == 0 {
		return &Source{Mark: h.Mark(), Except: []Path{{From: anywhere, To: anywhere}}}
	}
	if h.NoHash {
		pool = pool[:1]
	}
	source := &Source{Mark: h.Mark(), Pool: pool, Host: slices.ContainsFunc(pool, floats)}
	source.ByClient = s.Balance == services.BalanceSource || s.StickyFor() > 0 ||
		slices.ContainsFunc(s.Ports, func(port services.Port) bool { return port.Last() > port.Port })
	if source.Host {
		for _, pods := range h.PodRanges {
			source.Except = append(source.Except, Path{From: pods, To: anywhere})
		}
	}
	return source
}

func (p *Plan) clientSource(s *services.Service) *Source {
	h := p.Host
	source := &Source{Mark: h.Mark(), Host: true}
	for _, subnet := range h.Subnets {
		if slices.ContainsFunc(s.Endpoints, func(e services.Endpoint) bool { return subnet.Contains(e.Address) }) {
			source.Except = append(source.Except, Path{From: subnet, To: subnet})
		}
	}
	for _, e := range s.Endpoints {
		// Behind a router, all that is known of its subnet is the endpoint itself. Another node's pod never comes here.
		addr := e.Address
		if p.Family.Has(addr) && !services.InRanges(h.Subnets, addr) && (h.mayHost(&e) || !services.InRanges(h.PodRanges, addr)) {
			self := netip.PrefixFrom(addr, addr.BitLen())
			source.Except = append(source.Except, Path{From: self, To: self})
		}
	}
	slices.SortFunc(source.Except, func(a, b Path) int { return a.From.Compare(b.From) })
	// Only pods have a route to a pod.
	for _, pods := range h.PodRanges {
		if pods.Bits() > 0 {
			source.Except = append(source.Except, Path{From: pods, To: pods, Leaves: true})
		}
	}
	return source
}

// shows reports whether a connection's target sees the source that a new one would get.
func (at place) shows(h *Host, c services.Flow) bool {
	client, target := c.Client.Addr(), c.Target.Addr()
	switch s := at.Source; {
	case at.Kind == ClusterIP || c.Target == c.Dialled || h.Owns(target) || !c.Source.IsValid():
		return true
	case s == nil:
		return h.Owns(c.Source) || at.Policy == services.PolicyLocal && c.Source == client
	case s.Masquerades(h, client, target):
		return h.Owns(c.Source)
	case len(s.Pool) == 0:
		return c.Source == client
	default:
		return slices.Contains(s.Pool, c.Source)
	}
}

// LeavesUnanswered reports whether neighbours would ask for an address by ARP or NDP,
// and get no answer from this host.
func (h *Host) LeavesUnanswered(addr netip.Addr) bool {
	return services.InRanges(h.Subnets, addr) && !h.Owns(addr) && !services.InSorted(h.Floating, addr)
}
