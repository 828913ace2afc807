package dns

import (
	"errors"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"stillproxy/services"
)

const (
	batchSize     = 32
	maxQuerySize  = 1232
	receiveBuffer = 2 << 20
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
	if err = errors.Join(err, conn.SetReadBuffer(receiveBuffer)); err != nil {
		conn.Close()
		return nil, err
	}
	return socket, nil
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
			if !z.serves(client.Addr()) {
				continue
			}
			wire, source := query.Buffers[0][:query.N], replySource(query.OOB[:query.NN])
			packed := cache.get(wire)
			if packed == nil {
				var lasting bool
				packed, lasting = s.respond(z, wire, overUDP, socket.sender(client, source))
				if lasting {
					cache.put(wire, packed)
				}
			}
			if packed != nil {
				// The cache keeps its own bytes, and the query's ID goes in front.
				reply.Buffers[0] = append(append(reply.Buffers[0][:0], wire[:idSize]...), packed[idSize:]...)
				reply.Addr, reply.OOB = query.Addr, source
				ready++
			}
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

// sender returns a function that replies after the batch's buffers are reused.
func (u *udpSocket) sender(client netip.AddrPort, source []byte) func([]byte) {
	source = slices.Clone(source)
	return func(reply []byte) { _, _, _ = u.WriteMsgUDPAddrPort(reply, source, client) }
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
