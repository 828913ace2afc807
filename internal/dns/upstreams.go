package dns

import (
	"crypto/rand"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"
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
	warned   bool // that there is no server
}

// track is the record of a server that has failed.
type track struct {
	failedAt, tracedAt, loopedAt time.Time
	tracer                       string // a name that only this server was asked for
}

func newUpstreamList(resolvConf string, ownPort uint16) *upstreamList {
	return &upstreamList{resolvConf: resolvConf, ownPort: ownPort, records: map[netip.AddrPort]*track{}}
}

// choose returns the servers in their given order, those that lately failed last.
func (u *upstreamList) choose(z *zone) []netip.AddrPort {
	u.mu.Lock()
	defer u.mu.Unlock()
	given := z.Settings.Upstreams
	if len(given) == 0 {
		given = u.hostServers()
	}
	var sound, failed []netip.AddrPort
	for _, server := range given {
		switch t := u.records[server]; {
		case u.isSelf(z, server), t != nil && time.Since(t.loopedAt) < penalty:
		case t != nil && time.Since(t.failedAt) < penalty:
			failed = append(failed, server)
		default:
			sound = append(sound, server)
		}
	}
	slices.SortStableFunc(failed, func(a, b netip.AddrPort) int { return u.records[a].failedAt.Compare(u.records[b].failedAt) })
	none := len(sound)+len(failed) == 0
	if none && !u.warned {
		slog.Warn("names outside the cluster do not resolve, as there is no DNS server to ask but this one: set upstream in [dns]")
	}
	u.warned = none
	return append(sound, failed...)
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

func (u *upstreamList) answered(server netip.AddrPort) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if t := u.records[server]; t != nil {
		t.failedAt = time.Time{}
	}
}

// failed puts a server last. It may be silent because it hands its queries
// back to us, so it is sent a name that cameBack will know.
func (u *upstreamList) failed(server netip.AddrPort) {
	u.mu.Lock()
	defer u.mu.Unlock()
	t := u.records[server]
	if t == nil {
		t = new(track)
		u.records[server] = t
	}
	t.failedAt = time.Now()
	if time.Since(t.tracedAt) < penalty {
		return
	}
	// Not under .invalid or .test, which resolvers answer by themselves.
	t.tracedAt, t.tracer = t.failedAt, rand.Text()+".stillproxy-loop-check."
	if conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(server)); err == nil {
		_ = (&dns.Conn{Conn: conn}).WriteMsg(new(dns.Msg).SetQuestion(t.tracer, dns.TypeHINFO))
		conn.Close()
	}
}

// cameBack reports whether a question is one that failed sent out, and if so
// sets aside the server that it was sent to.
func (u *upstreamList) cameBack(q dns.Question) bool {
	if q.Qtype != dns.TypeHINFO {
		return false
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	for server, t := range u.records {
		if !strings.EqualFold(q.Name, t.tracer) {
			continue
		}
		if t.loopedAt.IsZero() {
			slog.Warn("an upstream DNS server hands queries back to this one, and is set aside: name another in upstream in [dns]", "server", server)
		}
		t.loopedAt = time.Now()
		return true
	}
	return false
}
