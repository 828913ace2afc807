package netfilter

import (
	"encoding/binary"
	"net"
	"slices"

	"golang.org/x/sys/unix"

	"stillproxy/services"
)

// prompt makes the client of a forgotten TCP connection send a packet, which is then reset.
// Otherwise one that only waits for a reply would wait for ever.
//
// A reset of our own would need the sequence number. But any SYN is answered with an ACK (RFC 5961),
// and a SYN-ACK makes no conntrack entry. If it is lost, the client learns at its next packet.
func prompt(conn services.Flow) {
	const length, synAck, ttl = 20, 0x12, 64
	client := conn.Client.Addr().AsSlice()
	addresses := slices.Concat(conn.Dialled.Addr().AsSlice(), client)
	tcp := []byte{12: length / 4 << 4, synAck, length - 1: 0}
	binary.BigEndian.PutUint16(tcp, conn.Dialled.Port())
	binary.BigEndian.PutUint16(tcp[2:], conn.Client.Port())
	sum := unix.IPPROTO_TCP + length
	for word := range slices.Chunk(slices.Concat(addresses, tcp), 2) {
		sum += int(binary.BigEndian.Uint16(word))
	}
	binary.BigEndian.PutUint16(tcp[16:], ^uint16(sum%0xffff))

	// The kernel fills in the rest of an IPv4 header.
	header := []byte{0x45, 8: ttl, unix.IPPROTO_TCP, 11: 0}
	if conn.Client.Addr().Is6() {
		header = []byte{0x60, 5: length, unix.IPPROTO_TCP, ttl}
	}
	socket, err := net.DialIP("ip:255", nil, &net.IPAddr{IP: client}) // IPPROTO_RAW
	if err == nil {
		defer socket.Close()
		_, _ = socket.Write(slices.Concat(header, addresses, tcp))
	}
}
