package announce

import (
	"maps"
	"net/netip"
	"slices"
	"time"
)

// Unanswered asks the LAN for those of the addresses that lie in one of the
// host's subnets, and returns the ones that no other machine answers for.
func Unanswered(addrs []netip.Addr) ([]netip.Addr, error) {
	all, err := readLinks()
	if err != nil {
		return nil, err
	}
	on := map[netip.Addr]*link{}
	for _, addr := range addrs {
		if l, err := all.find(addr, ""); err == nil && !all.have(addr) && len(on) < maxAddresses {
			on[addr] = l
		}
	}
	n := newLAN(func() {})
	defer n.attach(nil, nil, nil)
	for _, err := range n.attach(on, nil, nil) {
		return nil, err
	}
	for round := 0; round < 2*probesToTake && len(on) > 0; round++ {
		for addr, l := range on {
			n.ask(l, addr)
		}
		time.Sleep(tick)
		seen := n.sightings()
		maps.DeleteFunc(on, func(addr netip.Addr, _ *link) bool { return seen[addr].mac != "" })
	}
	return slices.SortedFunc(maps.Keys(on), netip.Addr.Compare), nil
}
