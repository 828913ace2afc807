package explain

import (
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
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
	for _, stamp := range stampsOf(string(text), addr) {
		if !limited || age(stamp) <= time.Duration(number(seconds))*time.Second {
			hits++
		}
	}
	needed, _ := all.find("--hitcount")
	return truthOf(hits >= max(1, int(number(needed))))
}

// stampsOf reads a line such as "src=10.0.0.1 ttl: 64 last_seen: 7 oldest_pkt: 2 5, 7".
func stampsOf(list string, addr netip.Addr) (stamps []uint32) {
	for line := range strings.Lines(list) {
		fields := strings.Fields(strings.ReplaceAll(line, ",", ""))
		if len(fields) < 8 {
			continue
		}
		if listed, _ := netip.ParseAddr(strings.TrimPrefix(fields[0], "src=")); listed == addr {
			for _, field := range fields[7:] {
				stamp, _ := strconv.ParseUint(field, 10, 64)
				stamps = append(stamps, uint32(stamp))
			}
		}
	}
	return stamps
}

// age takes a stamp in jiffies. They tick with the coarse monotonic clock, and
// start five minutes before their 32 bits wrap.
func age(stamp uint32) time.Duration {
	var tick, now unix.Timespec
	if unix.ClockGetres(unix.CLOCK_MONOTONIC_COARSE, &tick) != nil || unix.ClockGettime(unix.CLOCK_MONOTONIC_COARSE, &now) != nil {
		return 0
	}
	jiffies := uint32((now.Nano() - int64(5*time.Minute)) / tick.Nano())
	return time.Duration(int64(int32(jiffies-stamp)) * tick.Nano())
}
