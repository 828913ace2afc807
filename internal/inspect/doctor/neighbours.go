package doctor

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"stillproxy/internal/screen"
	"stillproxy/route"
	"stillproxy/services"
)

const (
	// answerTime lets the kernel ask three times.
	answerTime = 2500 * time.Millisecond
	// maxAsked keeps the questions within what a switch with ARP inspection allows in a second.
	maxAsked = 12
)

// checkNeighbours finds what checkNextHops cannot be sure of. It sends packets, and waits for answers.
func checkNeighbours(e *exam) {
	u, before := e.readUnderlay(), len(e.report.Findings)
	var asked []route.Neighbour
	var obstructed, stopped []*nextHop
	// Gateways come first, as the most depends on them.
	for _, gateways := range []bool{true, false} {
		for _, h := range u.hops {
			switch cause, _ := u.obstacle(h); {
			case h.gateway != gateways || cause != "" && e.isVital(h):
			case cause != "" && (h.gateway || u.Knows(h.Neighbour) && !e.host.IsPod(h.Addr)):
				obstructed = append(obstructed, h)
			case cause == "" && !h.Link.Has(unix.IFF_NOARP|unix.IFF_POINTOPOINT) && (h.gateway || u.Knows(h.Neighbour)):
				asked = append(asked, h.Neighbour)
			}
		}
	}
	reportHops(obstructed, e.found, u.obstacle)
	reportHops(u.hops, e.found, u.arpOff)
	e.checkPorts(u)
	e.checkDefaultWay()
	explained := len(e.report.Findings) > before

	// A neighbour with no address in the table has been silent lately, and so is worth a question.
	slices.SortStableFunc(asked, func(a, b route.Neighbour) int { return len(u.MAC(a)) - len(u.MAC(b)) })
	silent := e.host.Silent(asked[:min(len(asked), maxAsked)], answerTime)
	var lost []*nextHop
	for _, h := range u.hops {
		switch {
		case !slices.Contains(silent, h.Neighbour):
		case h.gateway || !e.host.IsPod(h.Addr) || !explained && u.Port(h.Neighbour) != nil:
			// A pod that has only stopped takes its port with it.
			lost = append(lost, h)
		case !explained:
			stopped = append(stopped, h)
		}
	}
	reportHops(lost, e.found, u.silence)
	reportHops(stopped, e.suggest, u.silence)
}

// arpOff finds a link that sends frames to its own hardware address, as it may not ask for the neighbour's.
func (u *underlay) arpOff(h *nextHop) (string, fix) {
	link := h.Link
	needsARP := link.Has(unix.IFF_BROADCAST) && slices.Contains([]string{"device", "bond", "vlan", "bridge", "veth"}, link.Kind)
	if !needsARP || !link.Has(unix.IFF_NOARP) || len(u.MAC(h.Neighbour)) > 0 && !slices.Equal(u.MAC(h.Neighbour), link.HardwareAddr) {
		return "", fix{}
	}
	return "ARP is off on " + link.Name, run("%s", shell("ip", "link", "set", "dev", link.Name, "arp", "on"))
}

// silence says that a next hop does not answer, and where to look.
func (u *underlay) silence(h *nextHop) (string, fix) {
	question, f := "ARP", byHand("see that it is up, and on the same LAN or VLAN")
	if h.Addr.Is6() {
		question = "neighbour discovery"
		f.text += ", and that the firewalls here and there accept ICMPv6 types 135 and 136"
	}
	cause := fmt.Sprintf("%s does not answer %s on %s", h.Addr, question, h.Link.Name)
	uplink := h.Link.UplinkPort()
	works := func(p route.Port) bool { return p.Link == uplink && p.Forwards }
	switch {
	case !h.Link.IsBridge() || slices.ContainsFunc(u.ports[h.Link], works):
	case uplink != nil:
		return cause + ", whose uplink " + uplink.Name + " does not forward", byHand(`see "bridge link" for its carrier and spanning tree state`)
	case h.gateway:
		return cause + ", a bridge with no uplink among its ports", plugIn(h.Link)
	}
	return cause, f
}

// checkPorts finds containers that their bridge keeps from the others.
func (e *exam) checkPorts(u *underlay) {
	if len(e.served) == 0 || len(e.host.PodBridges()) == 0 {
		return
	}
	for _, link := range e.host.Where((*route.Link).IsStray) {
		if !slices.ContainsFunc(e.host.MainRoutes(), func(r route.Route) bool { return r.Link == link && r.Range.Addr().IsGlobalUnicast() }) {
			f := byHand("start that container again, or put the link into its bridge")
			if bridges := e.host.PodBridges(); len(bridges) == 1 {
				f = run("%s && %s", shell("ip", "link", "set", "dev", link.Name, "master", bridges[0].Name), e.sync())
			}
			e.found(f, "%s leads to a container, but is in no bridge and has no route: that container is cut off", link.Name)
		}
	}
	for _, bridge := range e.host.PodBridges() {
		ports, _ := bridge.ReadPorts() // The hairpin check reports an error.
		for _, p := range ports {
			switch {
			case !p.Up && p.IsPair():
				e.found(run("%s", shell("ip", "link", "set", "dev", p.Name, "up")), "the port %s of %s is down: its container is cut off", p.Name, bridge.Name)
			case isBlocked(p) && p.IsPair():
				cause, f := blockedPort(p)
				e.found(f, "%s: its container is cut off", cause)
			case p.Isolated && slices.ContainsFunc(u.hops, func(h *nextHop) bool { return h.Link == bridge }):
				e.found(run("%s", shell("bridge", "link", "set", "dev", p.Name, "isolated", "off")),
					"the port %s of %s is isolated: through a service, it reaches neither itself nor another isolated port", p.Name, bridge.Name)
			}
		}
	}
}

// checkDefaultWay tries endpoints that only the default route leads to, where there
// is reason to think that they had a route of their own. Only the gateway knows whether it reaches them.
func (e *exam) checkDefaultWay() {
	bare := e.bareLinks()
	var tried []netip.AddrPort
	e.eachEndpoint(func(s *services.Service, endpoint *services.Endpoint) {
		addr := endpoint.Address
		if len(tried) == maxAsked || bare == "" && !e.host.IsPod(addr) || !e.host.ByDefault(e.host.Hop(addr)) {
			return
		}
		for _, port := range s.Ports {
			if number, ok := endpoint.Serves(port); ok && port.Protocol == services.TCP {
				tried = append(tried, netip.AddrPortFrom(addr, number))
				return
			}
		}
	})
	if slices.ContainsFunc(e.report.Findings, func(f Finding) bool { return f.Check == "endpoint-route" }) {
		return
	}
	var group errgroup.Group
	lost := make([]netip.AddrPort, len(tried))
	for i, to := range tried {
		group.Go(func() error {
			conn, err := (&net.Dialer{Timeout: answerTime}).DialContext(e.ctx, "tcp", to.String())
			if err == nil {
				return conn.Close()
			} else if !errors.Is(err, unix.ECONNREFUSED) {
				lost[i] = to
			}
			return nil
		})
	}
	_ = group.Wait()
	if lost = slices.DeleteFunc(lost, func(to netip.AddrPort) bool { return !to.IsValid() }); len(lost) > 0 {
		e.found(byHand("restore the route or address that led there; for pods, restart the pod network (such as flanneld)"),
			"only the default route leads to the endpoints %s, and they do not answer%s", screen.Some(lost, 3), bare)
	}
}

// bareLinks names the links that may have lost their addresses, and their routes with them.
func (e *exam) bareLinks() string {
	bare := e.host.Where(func(l *route.Link) bool {
		return l.LacksAddress() && e.host.Find(func(upper *route.Link) bool { return upper.ParentIndex == l.Index && !upper.IsPair() }) == nil
	})
	if len(bare) == 0 {
		return ""
	}
	return "; there is no address on " + screen.Some(bare.Names(), 3)
}
