package announce

import (
	"net/netip"
	"time"
)

// onlooker is a host that is no peer. If peers has a typo, every host is one, so
// it checks that someone answers. One address shows that, and spares the LAN.
type onlooker struct {
	addr       netip.Addr
	link       *link // nil if no address lies on a link of this host
	asked      time.Time
	unanswered int
}

// choose picks the first address that can be asked for, and adds it to on.
func (o *onlooker) choose(used []netip.Addr, all links, name string, on map[netip.Addr]*link) {
	for _, addr := range used {
		if l, err := all.find(addr, name); err == nil && !all.have(addr) {
			if addr != o.addr {
				*o = onlooker{addr: addr}
			}
			o.link, on[addr] = l, l
			return
		}
	}
	*o = onlooker{}
}

func (o *onlooker) step(n *lan, seen map[netip.Addr]sighting, now time.Time) {
	period := askPeriod
	if seen[o.addr].at.After(o.asked) {
		o.unanswered, period = 0, watchPeriod
	}
	if o.link != nil && now.Sub(o.asked) >= period {
		n.ask(o.link, o.addr)
		o.asked = now
		o.unanswered++
	}
}

// overdue means that a peer should long have taken the address.
func (o *onlooker) overdue() bool { return o.unanswered > int((gatherWait+patience)/askPeriod) }
