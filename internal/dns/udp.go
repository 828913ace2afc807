package dns

import (
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/net/ipv4"
	"golang.org/x/sys/unix"
)

const batchSize = 32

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
	// Reading and writing a batch with one system call is cheaper. This type works for IPv6 too.
	socket := ipv4.NewPacketConn(conn)
	queries, replies := make([]ipv4.Message, batchSize), make([]ipv4.Message, 0, batchSize)
	for i := range queries {
		queries[i].Buffers = [][]byte{make([]byte, safeSize)}
		queries[i].OOB = make([]byte, unix.CmsgSpace(unix.SizeofInet6Pktinfo))
	}
	var budget cpuBudget
	for s.ctx.Err() == nil {
		count, _ := socket.ReadBatch(queries, 0)
		z := s.zone.Load()
		replies = replies[:0]
		for _, m := range queries[:max(count, 0)] {
			query, from := m.Buffers[0][:m.N], m.Addr.(*net.UDPAddr).AddrPort()
			if !isQuery(query) || !z.serves(from.Addr()) {
				continue
			}
			source := replySource(m.OOB[:m.NN])
			reply, later := s.respondWithin(&budget, z, query, from.Addr())
			if later == nil {
				replies = append(replies, ipv4.Message{Buffers: [][]byte{reply}, OOB: source, Addr: m.Addr})
				continue
			}
			ownSource := slices.Clone(source) // The next batch overwrites it.
			s.working.Go(func() { _, _, _ = conn.WriteMsgUDPAddrPort(later(), ownSource, from) })
		}
		for unsent := replies; len(unsent) > 0; {
			// A reply that cannot be sent is lost, like any datagram.
			sent, _ := socket.WriteBatch(unsent, 0)
			unsent = unsent[max(sent, 1):]
		}
	}
}

// respondWithin is respond for UDP. A client that has used up its budget is
// referred to TCP, where it has a goroutine of its own and delays nobody.
func (s *Server) respondWithin(budget *cpuBudget, z *zone, query []byte, client netip.Addr) ([]byte, func() []byte) {
	udpQueries.Inc()
	if budget.usedUp(client) {
		shedToTCP.Inc()
		return referToTCP(query), nil
	}
	began := time.Now()
	defer func() { budget.charge(client, time.Since(began)) }()
	return s.respond(z, query, client, overUDP)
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
