package plan

import (
	"net/netip"
	"reflect"
	"slices"
	"sync"

	"stillproxy/services"
)

// Index finds the frontend that a connection came through. Building it costs as
// much as the catalog, so that waits for the first question. Any goroutine may use it.
type Index struct {
	*Plan
	once sync.Once
	// Node ports stand under no address.
	sockets map[Socket]place
	ranges  map[netip.Addr][]place
	// An address that services share has no name.
	clusterIPs map[netip.Addr]services.Name
}

// place is a frontend, with its port and service.
type place struct {
	*Frontend
	port    *Port
	service *Service
}

// Index returns a new index. The plan does not keep it, as it is large.
func (p *Plan) Index() *Index { return &Index{Plan: p} }

func (x *Index) build() {
	x.sockets, x.ranges, x.clusterIPs = map[Socket]place{}, map[netip.Addr][]place{}, map[netip.Addr]services.Name{}
	for s := range x.Services() {
		x.add(s)
	}
}

func (x *Index) add(s *Service) {
	for _, at := range s.places() {
		if at.port.Span > 0 && at.Kind != NodePort {
			x.ranges[at.Address] = append(x.ranges[at.Address], at)
		} else {
			x.sockets[at.Socket] = at
		}
		if other, known := x.clusterIPs[at.Address]; known && other != s.Name {
			x.clusterIPs[at.Address] = services.Name{}
		} else if at.Kind == ClusterIP {
			x.clusterIPs[at.Address] = s.Name
		}
	}
}

func (x *Index) find(c services.Flow) (at place, found bool) {
	x.once.Do(x.build)
	addr, port := c.Dialled.Addr(), c.Dialled.Port()
	if at, found = x.sockets[Socket{addr, c.Protocol, port, port}]; found {
		return at, true
	}
	for _, at := range x.ranges[addr] {
		if at.Protocol == c.Protocol && at.covers(port) {
			return at, true
		}
	}
	at, found = x.sockets[Socket{Protocol: c.Protocol, First: port, Last: port}]
	return at, found && x.Host.AnswersNodePortsAt(addr)
}

// target returns a connection's target as the plan writes it.
func (at place) target(c services.Flow) netip.AddrPort {
	if at.port.Span > 0 && c.Target.Port() == c.Dialled.Port() {
		return netip.AddrPortFrom(c.Target.Addr(), at.First)
	}
	return c.Target
}

// Owner names the service that a connection was made to, and its target.
func (x *Index) Owner(c services.Flow) (name services.Name, target netip.AddrPort, found bool) {
	at, found := x.find(c)
	switch {
	case x.servesDNS(c):
	case found:
		// One that was not translated went past the rules, unless it dialled the target itself.
		return at.service.Name, at.target(c), c.Target != c.Dialled || at.keeps(at.target(c))
	case c.Target != c.Dialled:
		// Connections outlive the port that they came through.
		name = x.clusterIPs[c.Dialled.Addr()]
	}
	return name, c.Target, name != services.Name{}
}

// keeps reports whether a connection through the frontend may stay at the target.
func (at place) keeps(target netip.AddrPort) bool {
	in := func(list []Target) bool {
		_, found := slices.BinarySearchFunc(list, target, func(t Target, a netip.AddrPort) int { return t.Address.Compare(a) })
		return found
	}
	local := at.Policy == services.PolicyLocal
	return local && in(at.port.Local.Targets) || (!local || at.Kind != ClusterIP) && in(at.port.Cluster) || slices.Contains(at.port.Draining, target)
}

// limits returns the lists of sources that a client of the frontend must be in. Each may be nil.
func (at place) limits() (allowed, balancer *Sources) {
	if at.Kind == BalancerIP {
		balancer = at.port.External.Balancer
	}
	return at.service.AllowFrom, balancer
}

func (at place) admits(h *Host, client netip.Addr) bool {
	allowed, balancer := at.limits()
	return (allowed == nil || services.InRanges(*allowed, client) || h.Owns(client)) && (balancer == nil || services.InRanges(*balancer, client))
}

func (p *Plan) servesDNS(c services.Flow) bool {
	return c.Protocol != services.SCTP && c.Dialled.Port() == DNSPort && slices.Contains(p.Host.DNSAddresses, c.Dialled.Addr())
}

// Movable reports whether a connection can go on at another target: all but a
// TCP connection that has been answered.
func Movable(c services.Flow) bool { return c.Protocol != services.TCP || c.Unanswered }

// Stale reports whether conntrack sends a movable connection somewhere that the
// plan does not. It never meets the rules again for as long as its client keeps
// sending. was tells whether a
// translated connection to what is no frontend now was one of ours.
func (x *Index) Stale(c services.Flow, was func(services.Flow) bool) bool {
	h, dialled := x.Host, c.Dialled
	if !Movable(c) || h.protects(Socket{dialled.Addr(), c.Protocol, dialled.Port(), dialled.Port()}) {
		return false
	}
	if x.servesDNS(c) {
		return c.Target.Port() != h.DNSPort
	}
	if at, found := x.find(c); found {
		// Another program's rule may have picked the right target, and a source that gets no answer.
		foreign := c.Unanswered && c.Mark&h.Mark() == 0
		return foreign || at.port.Span > 0 && c.Target.Port() != dialled.Port() || !at.keeps(at.target(c)) ||
			!at.admits(h, c.Client.Addr()) || !at.shows(h, c)
	}
	if c.Target == dialled {
		// It began before the range was ours.
		return services.InRanges(h.ServiceRanges, dialled.Addr()) && !h.Owns(dialled.Addr())
	}
	return was(c)
}

// Closes reports whether close_connections ends an open connection. Where every endpoint is down
// and stays in use, only the change that takes one down does.
func (x *Index) Closes(c services.Flow, before *Index) bool {
	at, down := x.findDown(c)
	if !down || !at.keeps(at.target(c)) {
		return down
	}
	_, wasDown := before.findDown(c)
	return !wasDown
}

func (x *Index) findDown(c services.Flow) (at place, down bool) {
	at, found := x.find(c)
	return at, found && !c.Closed && slices.Contains(at.port.Down, at.target(c))
}

// Translations returns the targets that a new connection may be given. It is empty if
// the rules turn the connection away, or may leave it as it is.
func (x *Index) Translations(c services.Flow) (list []netip.AddrPort) {
	h, addr, port := x.Host, c.Dialled.Addr(), c.Dialled.Port()
	at, found := x.find(c)
	if !found || x.servesDNS(c) || h.protects(Socket{addr, c.Protocol, port, port}) || !at.admits(h, c.Client.Addr()) {
		return nil
	}
	// A cache on the node, such as NodeLocal DNSCache, takes a cluster IP for itself.
	if at.Kind == ClusterIP && h.Owns(addr) || at.Policy == services.PolicyLocal && len(at.port.Local.Targets) == 0 {
		return nil
	}
	for _, t := range at.port.Targets() {
		target := t.Address
		if at.port.Span > 0 {
			target = netip.AddrPortFrom(target.Addr(), port)
		}
		if target == c.Dialled {
			return nil
		} else if at.keeps(t.Address) {
			list = append(list, target)
		}
	}
	return list
}

// Covers reports whether the plan translates what a connection dialled.
func (x *Index) Covers(c services.Flow) bool {
	_, found := x.find(c)
	return found || x.servesDNS(c)
}

// Suspects returns a test for the connections that From made. It is narrow if it
// passes all that the change can concern, so that no other needs a look.
func (d Delta) Suspects() (test func(services.Flow) bool, narrow bool) {
	switch {
	case d.From == nil:
		// Their mark is all there is to go by.
		mark := d.To.Host.Mark()
		return func(c services.Flow) bool { return c.Mark&mark != 0 }, false
	case d.HostChanged():
		return d.From.Index().Covers, false
	}
	x := (&Plan{Host: d.From.Host}).Index()
	x.once.Do(x.build)
	for _, change := range d.Services {
		x.add(change.Before)
		x.add(change.After)
	}
	return x.Covers, true
}

// MovesConnections reports whether the change can leave a connection at the wrong place.
func (d Delta) MovesConnections() bool {
	if d.From == nil {
		return true
	}
	a, b := d.From.Host, d.To.Host
	return a.DNSPort != b.DNSPort || !slices.Equal(a.DNSAddresses, b.DNSAddresses) || !slices.Equal(a.ServiceRanges, b.ServiceRanges) ||
		d.To.Catalog.Size().Proxied[d.To.Family] > 0 &&
			(!slices.Equal(a.Addresses, b.Addresses) || !slices.Equal(a.NodePortRanges, b.NodePortRanges) || !slices.Equal(a.ProtectedPorts, b.ProtectedPorts)) ||
		slices.ContainsFunc(d.Services, Change.movesConnections)
}

func (c Change) movesConnections() bool {
	return !slices.EqualFunc(c.Before.places(), c.After.places(), func(was, now place) bool {
		lost := func(t netip.AddrPort) bool { return was.keeps(t) && !now.keeps(t) }
		wasAllowed, wasBalancer := was.limits()
		allowed, balancer := now.limits()
		return was.Socket == now.Socket && reflect.DeepEqual(was.Source, now.Source) &&
			wasAllowed.equal(allowed) && wasBalancer.equal(balancer) &&
			slices.Equal(was.port.Down, now.port.Down) && !slices.ContainsFunc(was.port.Draining, lost) &&
			!slices.ContainsFunc(was.port.Targets(), func(t Target) bool { return lost(t.Address) })
	})
}

func (s *Service) places() (list []place) {
	if s == nil {
		return nil
	}
	for i := range s.Ports {
		for j := range s.Ports[i].Frontends {
			list = append(list, place{&s.Ports[i].Frontends[j], &s.Ports[i], s})
		}
	}
	return list
}

func (s *Sources) equal(other *Sources) bool {
	return s == other || s != nil && other != nil && slices.Equal(*s, *other)
}
