package render

import (
	"net/netip"
	"slices"
	"strconv"

	"stillproxy/services"
)

// pickChain sends a flow to one of the targets, or to otherwise if there is none.
func (w *portWriter) pickChain(prefix string, targets []services.Target, otherwise string) {
	var r rules
	r.Grow(128 * len(targets))
	if w.allow != "" {
		r.add("-j ", w.allow)
	}
	protocol := protocolMatch(w.port.Protocol)
	seconds := int(w.service.StickyFor().Seconds())
	total := 0
	for _, t := range targets {
		total += t.Endpoint.Share()
		if seconds > 0 {
			r.add(protocol, recent(w.family, "--update --seconds "+strconv.Itoa(seconds)+" --reap", w.endpointName(t)), w.sendTo(t))
		}
	}
	for _, t := range targets {
		var remember string
		if seconds > 0 {
			remember = recent(w.family, "--set", w.endpointName(t))
		}
		r.add(protocol, chance(t.Endpoint.Share(), total), remember, w.sendTo(t))
		total -= t.Endpoint.Share()
		if w.isOwnAddress(t.Address) {
			w.ownAddressChain(t)
		}
	}
	if len(targets) == 0 {
		r.add("-j ", otherwise)
	}
	w.chain(prefix+w.hash, &r)
}

func (w *portWriter) endpointName(t services.Target) string {
	return prefixEndpoint + suffix(w.name+w.port.Protocol.String()+t.Address.String())
}

func (w *portWriter) sendTo(t services.Target) string {
	if w.isOwnAddress(t.Address) {
		return "-g " + w.endpointName(t)
	}
	return w.translate(t)
}

func (w *portWriter) translate(t services.Target) string {
	if w.port.IsRange() {
		return "-j DNAT --to-destination " + t.Address.Addr().String()
	}
	return "-j DNAT --to-destination " + t.Address.String()
}

// isOwnAddress reports whether a client may have dialled the target itself, as
// with an ingress in the host's network whose address is also an external IP.
func (w *portWriter) isOwnAddress(target netip.AddrPort) bool {
	addr := target.Addr()
	if target.Port() == w.port.NodePort && w.host.answersNodePortsAt(addr) {
		return true
	}
	return target.Port() == w.port.Port && (addr == w.clusterIP || slices.Contains(w.externalIPs, addr) || slices.Contains(w.balancerIPs, addr))
}

// ownAddressChain gives up a flow whose translation changes nothing. Conntrack
// does not call that DNAT, so the filter table would take it for a refusal.
func (w *portWriter) ownAddressChain(t services.Target) {
	first := t.Address.Port()
	at := spot{t.Address.Addr(), w.port.Protocol, first, first + w.port.Last() - w.port.Port}
	var r rules
	r.add(at.match(), "-j ", chainRelease)
	r.add(protocolMatch(at.protocol), w.translate(t))
	w.chain(w.endpointName(t), &r)
	protected := slices.ContainsFunc(w.host.ProtectedPorts, func(p uint16) bool { return at.first <= p && p <= at.last })
	if w.host.owns(at.address) && !protected {
		w.open(openOwnTree, at)
	}
}
