package doctor

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
	"stillproxy/route"
	"stillproxy/services"
)

const (
	probeWait    = 1200 * time.Millisecond // in which the kernel asks a neighbour twice
	probeRounds  = 3
	maxWitnesses = maxAsked
	maxPaths     = 4 // in one run
)

// A passage is a link, and the next hop on it if there is one.
type passage struct {
	link   *route.Link
	via    netip.Addr
	family services.Family
	// strayed is for pods that only the default route leads to. That the gateway lives says nothing of them.
	strayed bool
}

func (b *blamer) pathTo(addr netip.Addr) passage {
	hop := b.host.Hop(addr)
	if hop.IsLocal() {
		return passage{}
	}
	return passage{hop.Link, hop.Via, services.FamilyOf(addr), b.host.IsPod(addr) && b.host.ByDefault(hop)}
}

// silence names the path to a silent endpoint, if nothing else on it answers either.
func (b *blamer) silence(endpoint netip.Addr) string {
	p := b.pathTo(endpoint)
	// This host's own containers may well all be gone.
	if p.link == nil || b.isLocalPod(endpoint) || p.link.IsGuestBridge() {
		return ""
	}
	if text, known := b.silent[p]; known || len(b.silent) == maxPaths {
		return text
	}
	witnesses, text := b.witnesses(p, endpoint), ""
	switch {
	case !p.link.Has(unix.IFF_RUNNING):
		text = "the link " + p.link.Name + " has no carrier"
	case len(witnesses) < 2 && !p.strayed, b.anyAnswers(p, witnesses):
	case p.strayed:
		text = fmt.Sprintf("the route to other pods is missing: they are sought behind the default gateway %s on %s, where none answers", p.via, p.link.Name)
	case p.via.IsValid():
		text = fmt.Sprintf("nothing answers at or behind the next hop %s on %s", p.via, p.link.Name)
	default:
		text = "nothing answers on the link " + p.link.Name
	}
	b.silent[p] = text
	return text
}

// witnesses lists some of the machines that an answer could come from by the path.
func (b *blamer) witnesses(p passage, endpoint netip.Addr) (list []netip.Addr) {
	add := func(addr netip.Addr) {
		if len(list) < maxWitnesses && addr.IsValid() && p.family.Has(addr) && !slices.Contains(list, addr) {
			list = append(list, addr)
		}
	}
	add(endpoint)
	for _, r := range b.host.MainRoutes() {
		if r.Device == p.link.Name && !p.via.IsValid() {
			add(r.Via)
		}
	}
	if !p.strayed {
		add(p.via)
	}
	b.eachEndpoint(func(_ *services.Service, e *services.Endpoint) {
		if len(list) < maxWitnesses && b.pathTo(e.Address) == p {
			add(e.Address)
		}
	})
	return list
}

// anyAnswers asks by ARP or NDP where the link has that, as many machines ignore a ping.
func (b *blamer) anyAnswers(p passage, machines []netip.Addr) bool {
	began := time.Now()
	defer func() { b.waited += time.Since(began) }()
	if p.strayed || p.link.Overlay || p.link.Has(unix.IFF_NOARP|unix.IFF_POINTOPOINT) {
		return p.answersPing(machines)
	}
	var asked []route.Neighbour
	for _, addr := range machines {
		if !p.via.IsValid() || addr == p.via {
			asked = append(asked, route.Neighbour{Link: p.link, Addr: addr})
		}
	}
	return len(b.host.Silent(asked, probeWait)) < len(asked)
}

// answersPing reports whether any of the machines does. In doubt it says yes.
func (p passage) answersPing(machines []netip.Addr) bool {
	socket, err := net.ListenPacket([...]string{"ip4:1", "ip6:58"}[p.family], "")
	if err != nil {
		return true
	}
	defer socket.Close()
	request := icmp.Message{Type: [...]icmp.Type{ipv4.ICMPTypeEcho, ipv6.ICMPTypeEchoRequest}[p.family], Body: &icmp.Echo{}}
	echo, _ := request.Marshal(nil)
	for range probeRounds {
		_ = socket.SetDeadline(time.Now().Add(probeWait / probeRounds))
		for _, addr := range machines {
			_, _ = socket.WriteTo(echo, &net.IPAddr{IP: addr.AsSlice(), Zone: p.link.Name})
		}
		// Any ICMP message from one of them will do, such as a firewall's rejection.
		for buffer := make([]byte, 128); ; {
			_, from, err := socket.ReadFrom(buffer)
			if err != nil {
				break
			} else if slices.Contains(machines, netfilter.Addr(from.(*net.IPAddr).IP).Unmap()) {
				return true
			}
		}
	}
	return false
}
