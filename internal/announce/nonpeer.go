package announce

import (
	"net/netip"
	"time"
)

// nonPeer is a host that is no peer. If peers has a typo, every host is one, so
// it checks that someone answers. One address shows that, and spares the LAN.
type nonPeer struct {
	addr       netip.Addr
	link       *link  // nil if no address lies on a link of this host
	mac        string // that answered the last question
	asked      time.Time
	unanswered int
}

// choose picks the first address that can be asked for, and adds it to on.
func (o *nonPeer) choose(used []netip.Addr, all links, name func(netip.Addr) string, on map[netip.Addr]*link) {
	for _, addr := range used {
		if l, err := all.find(addr, name(addr)); err == nil && !all.have(addr) {
			if addr != o.addr {
				*o = nonPeer{addr: addr}
			}
			o.link, on[addr] = l, l
			return
		}
	}
	*o = nonPeer{}
}

// step follows an answer with a probe, as the answer may come from a switch's cache.
func (o *nonPeer) step(lan network, seen map[netip.Addr][]sighting, now time.Time) {
	for _, s := range seen[o.addr] {
		o.mac = s.mac
		if s.firstHand {
			o.unanswered = 0
		}
	}
	period := askPeriod
	if o.unanswered == 0 {
		period = watchPeriod
	}
	if o.link != nil && now.Sub(o.asked) >= period {
		lan.ask(query{link: o.link, addr: o.addr, to: o.mac, probe: o.mac != ""})
		o.mac, o.asked = "", now
		o.unanswered++
	}
}

// overdue means that a peer should long have taken the address.
func (o *nonPeer) overdue() bool { return o.unanswered > int((checkWait+reportDelay)/askPeriod) }
