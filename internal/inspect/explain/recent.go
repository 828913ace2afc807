package explain

import (
	"net/netip"
	"os"
	"time"

	"stillproxy/internal/dataplane/iptables"
)

// recent judges "-m recent" by the kernel's own list, so that a client with
// session affinity is told the endpoint that it really has.
func (w *walker) recent(all options, p *packet) truth {
	list, _ := all.find("--name")
	addr := p.source
	if all.has("--rdest") {
		addr = p.to.Addr()
	}
	for _, o := range all {
		t := yes
		switch o.name {
		case "--set":
			p.listed = list
		case "--rcheck", "--update", "--remove":
			t = seen(all, list, addr, p.listed == list)
		default:
			continue
		}
		if o.negated {
			return -t
		}
		return t
	}
	return unknown
}

func seen(all options, list string, addr netip.Addr, justListed bool) truth {
	if mask, masked := all.find("--mask"); masked && mask != "255.255.255.255" && mask != "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff" {
		return unknown
	}
	text, err := os.ReadFile("/proc/self/net/xt_recent/" + list)
	if err != nil || all.has("--rttl") {
		return unknown
	}
	seconds, limited := all.find("--seconds")
	hits := 0
	if justListed {
		hits++
	}
	for _, age := range iptables.RecentClients(string(text))[addr] {
		if !limited || age <= time.Duration(number(seconds))*time.Second {
			hits++
		}
	}
	needed, _ := all.find("--hitcount")
	return truthOf(hits >= max(1, int(number(needed))))
}
