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
	"io"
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
	port        uint16
	sockets     []io.Closer
	zone        atomic.Pointer[zone]
	upstreams   *forwarder
	connections room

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
func listen(host string, port uint16, resolvConf string) (*Server, error) {
	s := &Server{connections: room{size: maxConnections, dropped: shed.WithLabelValues("connection")}}
	err := s.bind(host, port)
	// A port that is free for UDP may be taken for TCP.
	for tries := 0; errors.Is(err, syscall.EADDRINUSE) && tries < 20; tries++ {
		err = s.bind(host, 0)
	}
	if err != nil {
		return nil, fmt.Errorf("starting the DNS server: %w", err)
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.upstreams = newForwarder(s, resolvConf)
	s.Update(View{})
	for _, socket := range s.sockets {
		switch socket := socket.(type) {
		case *udpSocket:
			s.working.Go(func() { s.serveUDP(socket) })
		case *net.TCPListener:
			s.working.Go(func() { s.serveTCP(socket) })
		}
	}
	return s, nil
}

// bind opens all the sockets on one port, or none.
func (s *Server) bind(host string, port uint16) (err error) {
	defer func() {
		if err != nil {
			s.closeSockets()
		}
	}()
	ip := net.ParseIP(host)
	udp, err := listenUDP(services.IPv4, ip, port)
	if err != nil {
		return err
	}
	s.sockets, s.port = []io.Closer{udp}, udp.LocalAddr().(*net.UDPAddr).AddrPort().Port()
	tcp, err := net.ListenTCP("tcp", &net.TCPAddr{IP: ip, Port: int(s.port)})
	if err != nil {
		return err
	}
	s.sockets = append(s.sockets, tcp)
	if host != "" {
		return nil
	}
	udp, err = listenUDP(services.IPv6, nil, s.port)
	if errors.Is(err, syscall.EAFNOSUPPORT) {
		return nil // booted with ipv6.disable=1
	}
	if err == nil {
		s.sockets = append(s.sockets, udp)
	}
	return err
}

func (s *Server) closeSockets() {
	for _, socket := range s.sockets {
		socket.Close()
	}
	s.sockets = nil
}

// Port returns the port to which the rules must redirect.
func (s *Server) Port() uint16 { return s.port }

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
