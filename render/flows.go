package render

import (
	"net/netip"
	"slices"

	"stillproxy/services"
)

// frontend is a spot, and the targets at which its flows may stay.
type frontend struct {
	spot
	targets []netip.AddrPort // sorted
	service *services.Service
}

// admits reports whether the frontend takes new connections from the client.
func (front frontend) admits(h *Host, client netip.Addr) bool {
	s := front.service
	if len(s.AllowFrom) > 0 && !services.InRanges(s.AllowFrom, client) && !h.owns(client) {
		return false
	}
	ranges := services.FamilyOf(client).Ranges(s.LoadBalancerSourceRanges)
	if len(ranges) == 0 || !slices.Contains(s.LoadBalancerIPs, front.address) || slices.Contains(s.ClusterIPs, front.address) {
		return true
	}
	return services.InRanges(ranges, client) ||
		slices.Contains(s.LoadBalancerIPs, client) && slices.ContainsFunc(h.Addresses, func(a netip.Addr) bool { return services.InRanges(ranges, a) })
}

// keptTargets adds to the targets in use those that are draining.
func (w *portWriter) keptTargets(inUse []services.Target) []netip.AddrPort {
	var kept []netip.AddrPort
	for _, t := range inUse {
		kept = append(kept, t.Address)
	}
	draining := w.service.Usable(w.failing, func(e *services.Endpoint) bool { return e.State == services.Draining })
	for _, e := range draining {
		if port, serves := e.Serves(w.port); serves {
			kept = append(kept, netip.AddrPortFrom(e.Address, port))
		}
	}
	slices.SortFunc(kept, netip.AddrPort.Compare)
	return kept
}

// MovesFlows reports whether going from previous to p can leave a
// flow at the wrong place. With no previous plan, anything may have changed.
func (p *Plan) MovesFlows(previous *Plan) bool {
	return previous == nil ||
		previous.host.DNSPort != p.host.DNSPort ||
		!slices.Equal(previous.host.DNSAddresses, p.host.DNSAddresses) ||
		!slices.Equal(previous.host.ServiceRanges, p.host.ServiceRanges) ||
		len(p.frontends) > 0 && !sameNodePortAddresses(previous.host, p.host) ||
		!slices.EqualFunc(previous.frontends, p.frontends, func(a, b frontend) bool {
			return a.spot == b.spot && slices.Equal(a.targets, b.targets) &&
				slices.Equal(a.service.AllowFrom, b.service.AllowFrom) && slices.Equal(a.service.LoadBalancerIPs, b.service.LoadBalancerIPs) &&
				slices.Equal(a.service.LoadBalancerSourceRanges, b.service.LoadBalancerSourceRanges)
		})
}

func sameNodePortAddresses(a, b *Host) bool {
	return slices.Equal(a.Addresses, b.Addresses) && slices.Equal(a.NodePortRanges, b.NodePortRanges) && slices.Equal(a.ProtectedPorts, b.ProtectedPorts)
}

// Stale reports whether conntrack sends a UDP or SCTP flow, or an unanswered TCP
// handshake, somewhere that the plan does not. Such a flow never meets the nat table again for as long as its
// client keeps sending. previous is the plan of the last clean-up, or nil.
func (p *Plan) Stale(previous *Plan, f services.Flow) bool {
	if f.Protocol == services.TCP && !f.Unanswered || p.host.protects(f.Dialled) {
		return false
	}
	if p.servesDNS(f) {
		return f.Target.Port() != p.host.DNSPort
	}
	if front, found := p.frontendOf(f); found {
		target := f.Target
		if front.last > front.first {
			if target.Port() != f.Dialled.Port() {
				return true
			}
			target = netip.AddrPortFrom(target.Addr(), front.first)
		}
		_, kept := slices.BinarySearchFunc(front.targets, target, netip.AddrPort.Compare)
		return !kept || !front.admits(p.host, f.Client.Addr())
	}
	if f.Target == f.Dialled {
		// It began before the range was ours.
		return services.InRanges(p.host.ServiceRanges, f.Dialled.Addr()) && !p.host.owns(f.Dialled.Addr())
	}
	if previous == nil {
		return f.Mark&(1<<p.host.MarkBit) != 0
	}
	_, was := previous.frontendOf(f)
	return was || previous.servesDNS(f)
}

func (p *Plan) servesDNS(f services.Flow) bool {
	return f.Protocol != services.SCTP && f.Dialled.Port() == dnsPort && slices.Contains(p.host.DNSAddresses, f.Dialled.Addr())
}

func (p *Plan) frontendOf(f services.Flow) (frontend, bool) {
	front, found := p.frontendAt(f.Dialled.Addr(), f)
	if !found && p.host.answersNodePortsAt(f.Dialled.Addr()) {
		return p.frontendAt(netip.Addr{}, f)
	}
	return front, found
}

func (p *Plan) frontendAt(addr netip.Addr, f services.Flow) (frontend, bool) {
	port := f.Dialled.Port()
	i, found := slices.BinarySearchFunc(p.frontends, spot{addr, f.Protocol, port, port}, func(front frontend, at spot) int {
		if front.first <= port && port <= front.last {
			at.first = front.first
		}
		return front.compare(at)
	})
	if !found {
		return frontend{}, false
	}
	return p.frontends[i], true
}
