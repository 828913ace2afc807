package traffic

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"stillproxy/internal/plan"
)

// packet is a sample that the rules have logged.
type packet struct {
	sample   plan.Sample
	seen     time.Time
	from, to netip.AddrPort
	// sequence is that of the SYN which the packet is or answers. No translation changes it.
	sequence uint32
	// noWay means that an ICMP error says that the endpoint cannot be reached, and not that it refuses.
	noWay bool
}

// parse reads a TCP packet. An ICMP error counts as a reply to the packet that it quotes.
func (p *packet) parse(data []byte) bool {
	if len(data) < 20 {
		return false
	}
	protocol, addresses, size, header, noWay := data[9], 12, 4, 4*int(data[0]&0xf), []byte{0, 1}
	if data[0]>>4 == 6 {
		protocol, addresses, size, header, noWay = data[6], 8, 16, 40, []byte{0, 3}
	}
	if len(data) < max(header, 20)+8 {
		return false
	}
	inner := data[header:]
	if protocol == unix.IPPROTO_ICMP || protocol == unix.IPPROTO_ICMPV6 {
		parsed := p.parse(inner[8:])
		p.from, p.to, p.noWay = p.to, p.from, slices.Contains(noWay, inner[1])
		return parsed
	}
	end := func(i int) netip.AddrPort {
		addr, _ := netip.AddrFromSlice(data[addresses+i*size:][:size])
		return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(inner[2*i:]))
	}
	p.from, p.to, p.sequence = end(0), end(1), binary.BigEndian.Uint32(inner[4:])
	if p.sample == plan.SampleReset && len(inner) >= 12 {
		p.sequence = binary.BigEndian.Uint32(inner[8:]) - 1
	}
	return protocol == unix.IPPROTO_TCP
}
