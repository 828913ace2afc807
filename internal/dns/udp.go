package dns

import (
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// udpBuffer is many times what the kernel queues for one client that has
// vanished from its link. Those replies count against the socket for 3 s.
const udpBuffer = 2 << 20

// listenUDP opens a socket that tells the destination of each query.
func listenUDP(network string, ip net.IP, port int) (*net.UDPConn, error) {
	conn, err := net.ListenUDP(network, &net.UDPAddr{IP: ip, Port: port})
	if err != nil {
		return nil, err
	}
	// Neither call fails on an open socket.
	raw, _ := conn.SyscallConn()
	_ = raw.Control(func(fd uintptr) {
		set := func(level, option, value int) { _ = unix.SetsockoptInt(int(fd), level, option, value) }
		if network == "udp4" {
			set(unix.IPPROTO_IP, unix.IP_PKTINFO, 1)
		} else {
			set(unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, 1)
		}
		// The last two go past the host's limits, if we have the privilege.
		for _, option := range []int{unix.SO_RCVBUF, unix.SO_SNDBUF, unix.SO_RCVBUFFORCE, unix.SO_SNDBUFFORCE} {
			set(unix.SOL_SOCKET, option, udpBuffer)
		}
	})
	return conn, nil
}

// serveUDP answers cluster names in this one goroutine. Only a query that goes upstream gets its own.
// dns.Server would start one for every datagram, with no limit, before anyone has seen who sent it.
func (s *Server) serveUDP(conn *net.UDPConn) {
	buffer, control := make([]byte, safeSize), make([]byte, unix.CmsgSpace(unix.SizeofInet6Pktinfo))
	var budget cpuBudget
	for s.ctx.Err() == nil {
		n, controlSize, _, from, err := conn.ReadMsgUDPAddrPort(buffer, control)
		z, client := s.zone.Load(), from.Addr()
		if err != nil || !isQuery(buffer[:n]) || !z.serves(client) {
			continue
		}
		udpQueries.Inc()
		source := replySource(slices.Clone(control[:controlSize]))
		// A reply that cannot be sent is lost, like any datagram.
		send := func(reply []byte) { _, _, _ = conn.WriteMsgUDPAddrPort(reply, source, from) }
		if budget.usedUp(client) {
			// Over TCP it has a goroutine of its own, and delays nobody.
			shedToTCP.Inc()
			send(referToTCP(buffer[:n]))
			continue
		}
		began := time.Now()
		reply, later := s.respond(z, buffer[:n], client, overUDP)
		budget.charge(client, time.Since(began))
		if later != nil {
			s.working.Go(func() { send(later()) })
		} else {
			send(reply)
		}
	}
}

// replySource turns a query's packet information into its reply's, in place.
// The reply must come from the address that the query was redirected to, or
// conntrack does not translate it back. Routing picks the interface.
func replySource(control []byte) []byte {
	info := control[min(len(control), unix.CmsgLen(0)):]
	switch {
	case len(info) >= unix.SizeofInet6Pktinfo: // address, interface
		if !netip.AddrFrom16([16]byte(info)).IsLinkLocalUnicast() {
			clear(info[16:20])
		}
	case len(info) >= unix.SizeofInet4Pktinfo: // interface, source, address
		clear(info[:4])
		copy(info[4:8], info[8:12])
	}
	return control
}
