package lab

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

// EchoPorts are the TCP and UDP ports on which pods and masters answer from the start.
var EchoPorts = []uint16{8053, 8080, 8443, 9000, 9001, 9443}

// Echo is a host's test server. On all of the host's addresses it answers each line or datagram
// with a line of four parts: the host's name, the port, the client's address, and the request.
type Echo struct {
	host   *Host
	silent atomic.Bool

	mu        sync.Mutex
	ports     []uint16
	listeners []*net.TCPListener
	sockets   map[io.Closer]struct{} // all that Stop closes; nil while stopped
}

func newEcho(h *Host) *Echo { return &Echo{host: h, sockets: map[io.Closer]struct{}{}} }

// Serve answers on further ports.
func (e *Echo) Serve(ports ...uint16) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, port := range ports {
		if slices.Contains(e.ports, port) {
			continue
		}
		if e.sockets != nil {
			if err := e.open(port); err != nil {
				return err
			}
		}
		e.ports = append(e.ports, port)
	}
	return e.filter()
}

// Stop closes all ports and connections, as when a process dies: new flows are refused.
func (e *Echo) Stop() {
	e.mu.Lock()
	defer e.mu.Unlock()
	for socket := range e.sockets {
		deafen(socket)
		socket.Close()
	}
	e.sockets, e.listeners = nil, nil
}

// deafen does at once what closing does only when no starting child holds a copy of the socket.
func deafen(socket io.Closer) {
	_ = control(socket.(syscall.Conn), func(fd int) error { // It fails on one that is closed already.
		if _, udp := socket.(*net.UDPConn); udp {
			return unix.Connect(fd, &unix.SockaddrInet6{Addr: netip.IPv6Loopback().As16(), Port: 9})
		}
		return unix.Shutdown(fd, unix.SHUT_RDWR)
	})
}

// Silence answers nothing, not even a TCP handshake, as when a machine dies: flows time out.
func (e *Echo) Silence() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.silent.Store(true)
	return e.reopen()
}

// Start undoes Stop and Silence.
func (e *Echo) Start() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.silent.Store(false)
	return e.reopen()
}

func (e *Echo) reopen() error {
	if e.sockets == nil {
		e.sockets = map[io.Closer]struct{}{}
		for _, port := range e.ports {
			if err := e.open(port); err != nil {
				return err
			}
		}
	}
	return e.filter()
}

// filter makes the listeners drop every packet while silent, which needs no firewall rule.
func (e *Echo) filter() error {
	verdict := unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}
	if !e.silent.Load() {
		verdict.K = math.MaxUint32 // the number of bytes to keep
	}
	var errs []error
	for _, l := range e.listeners {
		errs = append(errs, control(l, func(fd int) error {
			return unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: 1, Filter: &verdict})
		}))
	}
	return errors.Join(errs...)
}

func (e *Echo) open(port uint16) error {
	address := fmt.Sprintf(":%d", port)
	listener, err := e.host.Listen("tcp", address)
	if err != nil {
		return err
	}
	e.sockets[listener] = struct{}{}
	e.listeners = append(e.listeners, listener.(*net.TCPListener))
	go e.accept(listener, port)

	socket, err := e.host.ListenPacket("udp", address)
	if err != nil {
		return err
	}
	e.sockets[socket] = struct{}{}
	udp := socket.(*net.UDPConn)
	go e.answerDatagrams(udp, port)
	return control(udp, func(fd int) error {
		return errors.Join(
			unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, 1),
			unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 4<<20), // for a burst on a busy machine
		)
	})
}

func (e *Echo) accept(listener net.Listener, port uint16) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		// A test's connection is idle unless the test speaks.
		_ = conn.(*net.TCPConn).SetKeepAlive(false)
		go e.answerLines(conn, port)
	}
}

func (e *Echo) answerLines(conn net.Conn, port uint16) {
	defer conn.Close()
	if !e.track(conn) {
		return
	}
	defer e.forget(conn)
	client := conn.RemoteAddr().(*net.TCPAddr).AddrPort()
	for lines := bufio.NewScanner(conn); lines.Scan(); {
		if e.silent.Load() {
			continue
		}
		if _, err := conn.Write(e.answer(port, client, lines.Bytes())); err != nil {
			return
		}
	}
}

func (e *Echo) answerDatagrams(conn *net.UDPConn, port uint16) {
	request, info := make([]byte, 2048), make([]byte, unix.CmsgSpace(unix.SizeofInet6Pktinfo))
	for {
		n, infoLen, _, client, err := conn.ReadMsgUDPAddrPort(request, info)
		if err != nil {
			return
		}
		if e.silent.Load() {
			continue
		}
		// Handing the packet's info back answers from the address that was asked. Its interface is
		// cleared, which leaves the way back to the routes.
		clear(info[unix.CmsgLen(net.IPv6len):])
		_, _, _ = conn.WriteMsgUDPAddrPort(e.answer(port, client, request[:n]), info[:infoLen], client) // The client sees a loss.
	}
}

func (e *Echo) answer(port uint16, client netip.AddrPort, request []byte) []byte {
	return fmt.Appendf(nil, "%s %d %s %s\n", e.host.Name, port, client.Addr().Unmap(), bytes.TrimSpace(request))
}

func (e *Echo) track(conn net.Conn) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.sockets != nil {
		e.sockets[conn] = struct{}{}
	}
	return e.sockets != nil
}

func (e *Echo) forget(conn net.Conn) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.sockets, conn)
}
