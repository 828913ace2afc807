// Package dns answers for service names from the catalog that the rules are
// made of, and hands other names to upstream servers.
//
// The server listens on one port of every address. The rules redirect port 53
// of the configured address to it, so it never competes for port 53 itself.
package dns

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"

	"stillproxy/internal/conditions"
	"stillproxy/internal/config"
	"stillproxy/services"
)

// usualPort is tried first, so that the rules stay the same across restarts.
const usualPort = 10053

// View is what the server answers from. Nothing in it may change afterwards.
type View struct {
	Settings      config.DNS
	Catalog       *services.Catalog
	Failing       services.Failing
	ServiceRanges []netip.Prefix
	PodRanges     []netip.Prefix
	HostAddresses []netip.Addr
}

// Server is a DNS server on UDP and TCP. It answers nobody before the first Update.
type Server struct {
	tcp         *net.TCPListener
	udp         []*net.UDPConn // one for each family
	zone        atomic.Pointer[zone]
	upstreams   *forwarder
	connections limiter

	ctx     context.Context
	cancel  context.CancelFunc
	working sync.WaitGroup
}

// Listen starts a server, on port 10053 if that is free and else on any.
func Listen(report conditions.Reporter) (*Server, error) {
	s, err := listen("", usualPort, "/etc/resolv.conf")
	if err == nil {
		running.Store(s)
		s.working.Go(func() { s.reportUpstreams(report) })
	}
	return s, err
}

// listen binds to the IPv4 address host, or to all addresses if that is empty.
func listen(host string, port int, resolvConf string) (*Server, error) {
	s := &Server{connections: limiter{size: maxConnections, dropped: shed.WithLabelValues("connection")}}
	err := s.bind(host, port)
	// A port that is free for TCP may be taken for UDP.
	for tries := 0; errors.Is(err, syscall.EADDRINUSE) && tries < 20; tries++ {
		err = s.bind(host, 0)
	}
	if err != nil {
		return nil, fmt.Errorf("starting the DNS server: %w", err)
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.upstreams = newForwarder(s, resolvConf)
	s.Update(View{})
	for _, conn := range s.udp {
		s.working.Go(func() { s.serveUDP(conn) })
	}
	s.working.Go(s.serveTCP)
	return s, nil
}

// bind opens all the sockets on one port, or none.
func (s *Server) bind(host string, port int) (err error) {
	ip := net.ParseIP(host)
	s.tcp, err = net.ListenTCP("tcp", &net.TCPAddr{IP: ip, Port: port})
	if err != nil {
		return err
	}
	for _, network := range []string{"udp4", "udp6"} {
		conn, err := listenUDP(network, ip, int(s.Port()))
		if errors.Is(err, syscall.EAFNOSUPPORT) {
			break // booted with ipv6.disable=1
		} else if err != nil {
			s.closeSockets()
			return err
		}
		s.udp = append(s.udp, conn)
		if host != "" {
			break
		}
	}
	return nil
}

func (s *Server) closeSockets() {
	s.tcp.Close()
	for _, conn := range s.udp {
		conn.Close()
	}
	s.udp = nil
}

// Port returns the port to which the rules must redirect.
func (s *Server) Port() uint16 { return s.tcp.Addr().(*net.TCPAddr).AddrPort().Port() }

// Update replaces what the server answers from. Its cost does not depend on
// the number of services.
func (s *Server) Update(view View) { s.zone.Store(newZone(view, s.zone.Load())) }

// Close frees the port, and drops the queries under way.
func (s *Server) Close() {
	running.CompareAndSwap(s, nil)
	s.cancel()
	s.closeSockets()
	s.working.Wait()
}
