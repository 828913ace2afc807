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
	tcpIdle                 = 10 * time.Second
	maxConnections          = 512
	maxConnectionsPerClient = 128
)

// tcpClients counts connections, so that one client cannot shut out the others.
type tcpClients struct {
	mu    sync.Mutex
	open  map[netip.Addr]int
	total int
}

func (c *tcpClients) admit(client netip.Addr) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.total >= maxConnections || c.open[client] >= maxConnectionsPerClient {
		return false
	}
	if c.open == nil {
		c.open = map[netip.Addr]int{}
	}
	c.open[client]++
	c.total++
	return true
}

func (c *tcpClients) release(client netip.Addr) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.total--
	if c.open[client]--; c.open[client] == 0 {
		delete(c.open, client)
	}
}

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
		if !s.zone.Load().serves(client) || !s.clients.admit(client) {
			conn.Close()
			continue
		}
		s.working.Go(func() {
			defer s.clients.release(client)
			s.converse(conn, client)
		})
	}
}

// converse answers the queries of one connection. They may overtake each
// other, so a cluster name never waits behind one that went upstream.
func (s *Server) converse(conn *net.TCPConn, client netip.Addr) {
	defer conn.Close()
	defer context.AfterFunc(s.ctx, func() { conn.Close() })()
	framed := dns.Conn{Conn: conn}
	// A client may close its half as soon as it has asked.
	var unanswered sync.WaitGroup
	defer unanswered.Wait()
	send := func(reply []byte) {
		_ = conn.SetWriteDeadline(time.Now().Add(tcpIdle))
		if _, err := framed.Write(reply); err != nil {
			conn.Close()
		}
	}
	for {
		_ = conn.SetReadDeadline(time.Now().Add(tcpIdle))
		query, err := framed.ReadMsgHeader(nil)
		z := s.zone.Load()
		if err != nil || !isQuery(query) || !z.serves(client) {
			return
		}
		if r := s.respond(z, query, overTCP); r.await != nil {
			unanswered.Go(func() { send(r.await()) })
		} else {
			send(r.packed)
		}
	}
}
