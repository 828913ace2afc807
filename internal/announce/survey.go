package announce

import (
	"maps"
	"net/netip"
	"slices"
	"time"
)

// surveyTime bounds a survey, whose questions are paced as the daemon's are. It is enough
// for some 25 addresses. Of more, each survey takes another sample.
const surveyTime = 10 * time.Second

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
	n := newLAN()
	defer n.attach(nil, nil, nil)
	for _, err := range n.attach(on, nil, nil) {
		return nil, err
	}
	var silent []netip.Addr
	left := slices.Collect(maps.Keys(on))
	for began := time.Now(); len(left) > 0 && time.Since(began) < surveyTime; left = left[1:] {
		if !n.answers(on[left[0]], left[0]) {
			silent = append(silent, left[0])
		}
	}
	slices.SortFunc(silent, netip.Addr.Compare)
	return silent, nil
}

// answers asks for an address, and then asks the machine that was named, as a switch may have answered for it.
func (n *lan) answers(l *link, addr netip.Addr) bool {
	q := query{link: l, addr: addr}
	for misses := 0; misses < probesToTake; misses++ {
		n.ask(q)
		time.Sleep(frameGap)
		for _, s := range n.news().seen[addr] {
			if s.firstHand || q.to != "" {
				return true
			}
			q.to, misses = s.mac, -1
		}
	}
	return false
}
