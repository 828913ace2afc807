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

func (s *Server) serveTCP(listener *net.TCPListener) {
	for {
		conn, err := listener.AcceptTCP()
		if err != nil {
			select {
			case <-s.ctx.Done():
				return
			case <-time.After(50 * time.Millisecond): // out of descriptors
				continue
			}
		}
		client := conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap()
		if !s.zone.Load().serves(client) {
			conn.Close()
			continue
		}
		// This room has no grace, so it turns nobody away.
		ctx, place := s.connections.enter(s.ctx, client)
		s.working.Go(func() {
			defer s.connections.leave(place)
			defer conn.Close()
			defer context.AfterFunc(ctx, func() { conn.Close() })()
			s.converse(conn, client, place)
		})
	}
}

// converse answers the queries of one connection. They may overtake each
// other, so a cluster name never waits behind one that went upstream.
func (s *Server) converse(conn *net.TCPConn, client netip.Addr, place *place) {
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
		s.connections.touch(place)
		if r := s.respond(z, query, client, overTCP); r.await != nil {
			unanswered.Go(func() { send(r.await()) })
		} else {
			send(r.packed)
		}
	}
}
