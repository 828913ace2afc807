package dns

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/miekg/dns"
)

const (
	maxConnections = 512
	tcpIdle        = 10 * time.Second
	// tcpStall is how long a reply waits for a client that has left tcpBuffer unread.
	tcpStall  = 2 * time.Second
	tcpBuffer = 64 << 10
)

func (s *Server) serveTCP() {
	for s.ctx.Err() == nil {
		conn, err := s.tcp.AcceptTCP()
		if err != nil {
			sleep(s.ctx, 50*time.Millisecond) // out of descriptors
			continue
		}
		client := conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap()
		if !s.zone.Load().serves(client) {
			conn.Close()
			continue
		}
		// A new connection is always accepted. At the limit, the idlest one of the busiest client is closed.
		ctx, slot := s.connections.enter(s.ctx, client)
		s.working.Go(func() {
			defer s.connections.leave(slot)
			defer conn.Close()
			defer context.AfterFunc(ctx, func() { conn.Close() })()
			s.serveConnection(conn, client, slot)
		})
	}
}

// serveConnection answers the queries of one connection. They may overtake each
// other, so a cluster name never waits behind one that went upstream.
func (s *Server) serveConnection(conn *net.TCPConn, client netip.Addr, slot *slot) {
	_ = conn.SetWriteBuffer(tcpBuffer)
	framed := dns.Conn{Conn: conn}
	// A client may close its half as soon as it has asked.
	var unanswered sync.WaitGroup
	defer unanswered.Wait()
	var sending sync.Mutex
	send := func(reply []byte) {
		sending.Lock()
		defer sending.Unlock()
		_ = conn.SetWriteDeadline(time.Now().Add(tcpStall))
		if _, err := framed.Write(reply); err != nil {
			conn.Close()
		}
	}
	for {
		// No query is read while a reply is stuck, or replies would pile up.
		sending.Lock()
		_ = conn.SetReadDeadline(time.Now().Add(tcpIdle))
		sending.Unlock()
		query, err := framed.ReadMsgHeader(nil)
		z := s.zone.Load()
		if err != nil || !isQuery(query) || !z.serves(client) {
			return
		}
		tcpQueries.Inc()
		s.connections.touch(slot)
		if reply, later := s.respond(z, query, client, overTCP); later != nil {
			unanswered.Go(func() { send(later()) })
		} else {
			send(reply)
		}
	}
}
