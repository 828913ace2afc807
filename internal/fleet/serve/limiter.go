package serve

import (
	"crypto/tls"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"syscall"
)

// maxConnections bounds the memory that clients can take.
var maxConnections uint64 = 10_000

// limiter keeps clients from using up the process's files. A new connection is always
// accepted. At the limit, the host that has the most loses its oldest.
type limiter struct {
	sync.Mutex
	free   int
	byHost map[netip.Addr][]net.Conn
}

func newLimiter() *limiter {
	files := syscall.Rlimit{Cur: 1024}
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files) // it fails only for an unknown resource
	return &limiter{free: int(min(files.Cur/4*3, maxConnections)), byHost: map[netip.Addr][]net.Conn{}}
}

func hostOf(conn net.Conn) netip.Addr { return conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr() }

func (l *limiter) track(conn net.Conn, state http.ConnState) {
	// Closing a TLS connection would wait to tell the client.
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	l.Lock()
	defer l.Unlock()
	switch state {
	case http.StateNew:
		if l.free == 0 {
			var most []net.Conn
			for _, conns := range l.byHost {
				if len(conns) > len(most) {
					most = conns
				}
			}
			_ = most[0].Close()
			l.forget(most[0])
		}
		l.byHost[hostOf(conn)] = append(l.byHost[hostOf(conn)], conn)
		l.free--
	case http.StateClosed:
		l.forget(conn)
	}
}

func (l *limiter) forget(conn net.Conn) {
	host := hostOf(conn)
	if i := slices.Index(l.byHost[host], conn); i >= 0 {
		l.byHost[host] = slices.Delete(l.byHost[host], i, i+1)
		l.free++
	}
	if len(l.byHost[host]) == 0 {
		delete(l.byHost, host)
	}
}
