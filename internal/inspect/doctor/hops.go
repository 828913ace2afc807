package doctor

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/screen"
	"stillproxy/route"
	"stillproxy/services"
)

// A nextHop is a neighbour to which this host hands the packets of services.
type nextHop struct {
	route.Neighbour
	// gateway is false for an endpoint itself.
	gateway bool
	// endpoints are behind it, and service is the first one's. A default gateway may have none.
	endpoints []netip.Addr
	service   services.Name
}

// underlay is what lies below IP on the way to the endpoints.
type underlay struct {
	*route.Neighbours
	host  *tracer.Host
	hops  []*nextHop
	ports map[*route.Link][]route.Port // of the hops' bridges
}

// readUnderlay follows a VXLAN link on to the next hop of its own packets.
func (e *exam) readUnderlay() *underlay {
	u := &underlay{Neighbours: e.host.Neighbours(), host: e.host, ports: map[*route.Link][]route.Port{}}
	known := map[route.Neighbour]*nextHop{}
	add := func(to netip.Addr, service services.Name, endpoints ...netip.Addr) (at route.Neighbour) {
		hop := e.host.Hop(to)
		if hop.Link == nil || hop.IsLocal() || hop.Link.Has(unix.IFF_LOOPBACK) || !hop.Via.IsValid() && len(endpoints) == 0 {
			return at
		}
		at = route.Neighbour{Link: hop.Link, Addr: cmp.Or(hop.Via, to)}
		if known[at] == nil {
			known[at] = &nextHop{Neighbour: at, service: service}
			u.hops = append(u.hops, known[at])
		}
		h := known[at]
		h.endpoints, h.gateway = append(h.endpoints, endpoints...), h.gateway || !slices.Contains(endpoints, at.Addr)
		if _, read := u.ports[at.Link]; !read && at.Link.IsBridge() {
			u.ports[at.Link], _ = at.Link.ReadPorts() // The hairpin check reports an error.
		}
		return at
	}
	seen := map[netip.Addr]bool{}
	e.eachEndpoint(func(s *services.Service, endpoint *services.Endpoint) {
		addr := endpoint.Address
		if seen[addr] || !e.speaks(services.FamilyOf(addr)) {
			return
		}
		seen[addr] = true
		if at := add(addr, s.Name, addr); at.Link != nil && at.Link.Kind == "vxlan" {
			if far := u.FarEnd(at.Link, u.MAC(at)); far.IsGlobalUnicast() {
				add(far, s.Name, addr)
			}
		}
	})
	for _, family := range e.served {
		add(route.FarAway[family], services.Name{})
	}
	return u
}

// obstacle says what certainly keeps packets from a next hop, if anything does.
func (u *underlay) obstacle(h *nextHop) (cause string, f fix) {
	link, ports, port := h.Link, u.ports[h.Link], u.Port(h.Neighbour)
	if link.Master.IsBridge() {
		return fmt.Sprintf("%s is a port of %s, which takes all its frames, and yet a route leads out of it", link.Name, link.Master.Name),
			byHand("move its addresses and routes to %s", link.Master.Name)
	}
	for _, p := range ports {
		if p.Link == port && isBlocked(p) {
			return blockedPort(p)
		}
	}
	far := u.FarEnd(link, u.MAC(h.Neighbour))
	switch vxlan, _ := link.Details.(*netlink.Vxlan); {
	case link.IsBridge() && len(link.Ports) == 0:
		return "the bridge " + link.Name + " has no ports", plugIn(link)
	case len(ports) > 0 && !slices.ContainsFunc(ports, func(p route.Port) bool { return p.Forwards }):
		return fmt.Sprintf("no port of the bridge %s (%s) forwards", link.Name, screen.Some(link.Ports.Names(), 3)),
			byHand(`see "bridge link" for the ports' carrier and spanning tree state`)
	case !link.Has(unix.IFF_LOWER_UP):
		return link.Name + " has no carrier", byHand("check its cable, and what is at the other end")
	case far.IsGlobalUnicast() && u.host.Hop(far).Link == nil && !u.host.Hop(far).Unasked():
		return "no route leads to the other nodes of the overlay " + link.Name, byHand("see that the uplink is up, and has its address and routes")
	case vxlan == nil || u.Err != nil || vxlan.FlowBased || vxlan.L2miss || vxlan.L3miss || u.FarEnd(link, make([]byte, 6)).IsValid():
		// It floods what it does not know, or asks a program.
	case len(u.MAC(h.Neighbour)) == 0:
		return fmt.Sprintf(`the overlay %s has no neighbour entry for %s ("ip neigh")`, link.Name, h.Addr), restartPodNetwork
	case !far.IsValid():
		return fmt.Sprintf(`the overlay %s has no forwarding entry for %s ("bridge fdb")`, link.Name, h.Addr), restartPodNetwork
	}
	return "", fix{}
}

var restartPodNetwork = byHand("restart the pod network (such as flanneld) here, and see that it runs on the endpoints' nodes")

func plugIn(bridge *route.Link) fix {
	return byHand(`plug in its uplink: "ip link set dev CARD up master %s"`, bridge.Name)
}

func isBlocked(p route.Port) bool { return !p.Forwards && p.Has(unix.IFF_RUNNING) }

func blockedPort(p route.Port) (string, fix) {
	return fmt.Sprintf("the port %s of %s is blocked", p.Name, p.Master.Name),
		run("%s", shell("bridge", "link", "set", "dev", p.Name, "state", "3")).and("If the spanning tree blocks it, remove the loop instead.")
}

// isVital is false where an obstacle may only mean that a container or virtual machine has stopped.
func (e *exam) isVital(h *nextHop) bool {
	return len(h.endpoints) > 0 && (h.gateway || h.Link.Overlay || h.Link.IsUplink() && !e.host.IsPod(h.Addr))
}

// reportHops makes one finding of all hops with one cause.
func reportHops(hops []*nextHop, report func(fix, string, ...any), describe func(*nextHop) (string, fix)) {
	var order []string
	fixes, behind := map[string]fix{}, map[string]*nextHop{}
	for _, h := range hops {
		cause, f := describe(h)
		if cause == "" {
			continue
		}
		if behind[cause] == nil {
			order, fixes[cause], behind[cause] = append(order, cause), f, &nextHop{service: h.service}
		}
		behind[cause].endpoints = append(behind[cause].endpoints, h.endpoints...)
	}
	for _, cause := range order {
		lost := "clients behind the default gateway"
		if h := behind[cause]; len(h.endpoints) > 0 {
			lost = fmt.Sprintf("%s (%s, of %s)", screen.Count(len(h.endpoints), "endpoint"), screen.Some(h.endpoints, 3), h.service)
		}
		report(fixes[cause], "%s, so no packet reaches %s", cause, lost)
	}
}

// checkNextHops sends nothing, and reports only what is certain.
func checkNextHops(e *exam) {
	u := e.readUnderlay()
	reportHops(slices.DeleteFunc(u.hops, func(h *nextHop) bool { return !e.isVital(h) }), e.found, u.obstacle)
}
