package dns

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/miekg/dns"
)

const (
	resolvConfAge = time.Second
	// penalty is how long a server that failed is asked last, and one that
	// leads back to us is not asked at all.
	penalty = 30 * time.Second
)

// upstreamList knows which servers to ask, and in what order.
type upstreamList struct {
	resolvConf string
	ownPort    uint16

	mu       sync.Mutex
	fromFile []netip.AddrPort
	readAt   time.Time
	records  map[netip.AddrPort]*track
}

// track is the record of a server that has been asked.
type track struct {
	failedAt, answeredAt, tracedAt, loopedAt time.Time

	known  request // the last that it answered
	tracer string  // a name that only this server was asked for

	suspected fault // from a query that failed since the last check
	fault     fault // from a check
	watched   bool
}

func (t *track) loops() bool { return time.Since(t.loopedAt) < penalty }

// track needs mu.
func (u *upstreamList) track(server netip.AddrPort) *track {
	if u.records[server] == nil {
		u.records[server] = &track{known: rootServers}
	}
	return u.records[server]
}

// given returns the servers of the settings, or else the host's. It needs mu.
func (u *upstreamList) given(z *zone) []netip.AddrPort {
	if len(z.Settings.Upstreams) > 0 {
		return z.Settings.Upstreams
	}
	return u.hostServers()
}

// servers is given, for those who do not hold mu.
func (u *upstreamList) servers(z *zone) []netip.AddrPort {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.given(z)
}

// choose returns the servers in their given order, those that lately failed last.
func (u *upstreamList) choose(z *zone) []netip.AddrPort {
	u.mu.Lock()
	defer u.mu.Unlock()
	var sound, failed, dead []netip.AddrPort
	for _, server := range u.given(z) {
		switch t := u.track(server); {
		case u.isSelf(z, server), t.loops():
		case t.fault == silent:
			dead = append(dead, server)
		case time.Since(t.failedAt) < penalty:
			failed = append(failed, server)
		default:
			sound = append(sound, server)
		}
	}
	slices.SortStableFunc(failed, func(a, b netip.AddrPort) int { return u.records[a].failedAt.Compare(u.records[b].failedAt) })
	return slices.Concat(sound, failed, dead)
}

// faults has an entry for each server.
func (u *upstreamList) faults(z *zone) map[netip.AddrPort]fault {
	u.mu.Lock()
	defer u.mu.Unlock()
	faults := map[netip.AddrPort]fault{}
	for _, server := range u.given(z) {
		switch t := u.track(server); {
		case u.isSelf(z, server):
		case t.loops():
			faults[server] = looping
		default:
			faults[server] = t.fault
		}
	}
	return faults
}

func (u *upstreamList) isSelf(z *zone, server netip.AddrPort) bool {
	addr := server.Addr().Unmap()
	return server.Port() == 53 && slices.Contains(z.Settings.Addresses, addr) ||
		server.Port() == u.ownPort && (z.isHost(addr) || addr.IsUnspecified())
}

// hostServers follows resolv.conf, which DHCP may rewrite at any time.
func (u *upstreamList) hostServers() []netip.AddrPort {
	if time.Since(u.readAt) < resolvConfAge {
		return u.fromFile
	}
	u.readAt = time.Now()
	config, err := dns.ClientConfigFromFile(u.resolvConf)
	if err != nil {
		return u.fromFile // it is being replaced
	}
	u.fromFile = nil
	for _, server := range config.Servers {
		if addr, err := netip.ParseAddr(server); err == nil {
			u.fromFile = append(u.fromFile, netip.AddrPortFrom(addr, 53))
		}
	}
	return u.fromFile
}
