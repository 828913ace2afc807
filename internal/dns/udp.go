package dns

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"stillproxy/services"
)

const (
	batchSize    = 32
	maxQuerySize = 1232
	// udpBuffer is many times what the kernel queues for one client that has
	// vanished from its link. Those replies count against the socket for 3 s.
	udpBuffer = 2 << 20
)

// udpSocket reads and writes several datagrams with one system call, and
// learns the address to which each was sent.
type udpSocket struct {
	*net.UDPConn
	batches interface {
		ReadBatch([]ipv4.Message, int) (int, error)
		WriteBatch([]ipv4.Message, int) (int, error)
	}
}

func listenUDP(family services.Family, ip net.IP, port uint16) (*udpSocket, error) {
	conn, err := net.ListenUDP([...]string{"udp4", "udp6"}[family], &net.UDPAddr{IP: ip, Port: int(port)})
	if err != nil {
		return nil, err
	}
	socket := &udpSocket{UDPConn: conn}
	if family == services.IPv4 {
		packets := ipv4.NewPacketConn(conn)
		socket.batches, err = packets, packets.SetControlMessage(ipv4.FlagDst, true)
	} else {
		packets := ipv6.NewPacketConn(conn)
		socket.batches, err = packets, packets.SetControlMessage(ipv6.FlagDst, true)
	}
	if err = errors.Join(err, growBuffers(conn)); err != nil {
		conn.Close()
		return nil, err
	}
	return socket, nil
}

// growBuffers goes past the host's limits, which are a tenth of udpBuffer, where it may.
func growBuffers(conn *net.UDPConn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	return errors.Join(conn.SetReadBuffer(udpBuffer), conn.SetWriteBuffer(udpBuffer), raw.Control(func(fd uintptr) {
		_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, udpBuffer)
		_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, udpBuffer)
	}))
}

// serveUDP answers cluster names in this goroutine, and never waits for more
// than the socket.
func (s *Server) serveUDP(socket *udpSocket) {
	queries, replies := make([]ipv4.Message, batchSize), make([]ipv4.Message, batchSize)
	for i := range queries {
		queries[i].Buffers = [][]byte{make([]byte, maxQuerySize)}
		queries[i].OOB = make([]byte, unix.CmsgSpace(unix.SizeofInet6Pktinfo))
		replies[i].Buffers = make([][]byte, 1)
	}
	var cache replyCache
	var work effort
	for s.ctx.Err() == nil {
		count, err := socket.batches.ReadBatch(queries, 0)
		if err != nil {
			continue
		}
		z, ready := s.zone.Load(), 0
		cache.follow(z)
		for i := range queries[:count] {
			query, reply := &queries[i], &replies[ready]
			client := query.Addr.(*net.UDPAddr).AddrPort()
			wire := query.Buffers[0][:query.N]
			if !isQuery(wire) || !z.serves(client.Addr()) {
				continue
			}
			packed, source := cache.get(wire), replySource(query.OOB[:query.NN])
			udpQueries.Inc()
			switch {
			case packed != nil:
				countResponse(int(packed[3] & 0xf))
			case count == batchSize && work.usedUp(client.Addr()):
				// Others are waiting. Over TCP it has a goroutine of its own.
				shedToTCP.Inc()
				packed = referToTCP(wire)
			default:
				began := time.Now()
				r := s.respond(z, wire, client.Addr(), overUDP)
				work.charge(client.Addr(), time.Since(began))
				if packed = r.packed; r.reusable {
					cache.put(wire, packed)
				}
				if await := r.await; await != nil {
					source := slices.Clone(source) // the next batch overwrites it
					s.working.Go(func() { _, _, _ = socket.WriteMsgUDPAddrPort(await(), source, client) })
					continue
				}
			}
			// The cache keeps its own bytes, and the query's ID goes in front.
			reply.Buffers[0] = append(append(reply.Buffers[0][:0], wire[:idSize]...), packed[idSize:]...)
			reply.Addr, reply.OOB = query.Addr, source
			ready++
		}
		socket.send(replies[:ready])
	}
}

func (u *udpSocket) send(replies []ipv4.Message) {
	for len(replies) > 0 {
		// A reply that cannot be sent is lost, like any datagram.
		sent, _ := u.batches.WriteBatch(replies, 0)
		replies = replies[max(sent, 1):]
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
