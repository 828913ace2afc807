package trace

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
	"stillproxy/services"
)

// loopback is the index of lo in every network namespace.
const loopback = 1

// What netfilter does with a packet, beside the NFT_ codes for jumps.
const actionAccept, actionMask = 1, 0xff

// event is one rule or policy that a traced packet met.
type event struct {
	// id stays the same within a hook. A bridge changes it, and a later packet may have it again.
	id     uint32
	rule   ruleID
	policy bool
	action int32
	header *header // in the first event of each base chain
}

// ruleID names a rule. With no handle it is a chain's policy.
type ruleID struct {
	family       uint8
	table, chain string
	handle       uint64
}

// tuple is a connection in one direction, at one point of its way.
type tuple struct {
	protocol services.Protocol
	from, to netip.AddrPort
}

func (t tuple) reversed() tuple { return tuple{t.protocol, t.to, t.from} }

// header is a packet as one chain saw it.
type header struct {
	tuple
	in, out uint32 // links
	reset   bool
	// icmp is the error that the packet carries. The event has too little of the
	// packet that it quotes for the ports, so mark tells which that is.
	icmp netfilter.ICMP
	mark [4]byte // the length, and the ID or flow label
}

func parseEvent(message netfilter.Event) (e event) {
	data := message.Attributes
	e.id = netfilter.Uint32(data, unix.NFTA_TRACE_ID)
	e.rule = ruleID{message.Family, netfilter.Text(data, unix.NFTA_TRACE_TABLE), netfilter.Text(data, unix.NFTA_TRACE_CHAIN), 0}
	e.action = int32(netfilter.Uint32(data, unix.NFTA_TRACE_VERDICT, unix.NFTA_VERDICT_CODE))
	if e.policy = netfilter.Uint32(data, unix.NFTA_TRACE_TYPE) == unix.NFT_TRACETYPE_POLICY; e.policy {
		e.action = int32(netfilter.Uint32(data, unix.NFTA_TRACE_POLICY))
	} else if handle := netfilter.Get(data, unix.NFTA_TRACE_RULE_HANDLE); len(handle) == 8 {
		e.rule.handle = binary.BigEndian.Uint64(handle)
	}
	if e.header = parseHeader(netfilter.Get(data, unix.NFTA_TRACE_NETWORK_HEADER), netfilter.Get(data, unix.NFTA_TRACE_TRANSPORT_HEADER)); e.header != nil {
		e.header.in, e.header.out = netfilter.Uint32(data, unix.NFTA_TRACE_IIF), netfilter.Uint32(data, unix.NFTA_TRACE_OIF)
	}
	return e
}

// stops reports whether the rule dropped the packet, or took it away, as to a queue.
func (e event) stops() bool {
	return e.action&actionMask != actionAccept && (e.action >= 0 || e.action < unix.NFT_RETURN)
}

func parseHeader(ip, payload []byte) *header {
	l := layouts[services.IPv4]
	if len(ip) > 0 && ip[0]>>4 == 6 {
		l = layouts[services.IPv6]
	}
	if len(ip) < int(l.size) || len(payload) < 8 {
		return nil
	}
	end := func(i uint32) netip.AddrPort {
		addr, _ := netip.AddrFromSlice(ip[l.address+i*l.addressType.Bytes:][:l.addressType.Bytes])
		return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(payload[2*i:]))
	}
	h := &header{tuple: tuple{from: end(0), to: end(1)}, mark: [4]byte(ip[2:])}
	switch ip[l.protocol] {
	case unix.IPPROTO_TCP:
		h.protocol, h.reset = services.TCP, len(payload) > 13 && payload[13]&flagRST != 0
	case unix.IPPROTO_UDP, unix.IPPROTO_FRAGMENT: // the others do not fragment
		h.protocol = services.UDP
	case unix.IPPROTO_SCTP:
		h.protocol = services.SCTP
	case l.icmp:
		if len(payload) < 14 {
			return nil
		}
		h.icmp, h.mark = netfilter.ICMPError(h.to.Addr().Is6(), payload[0], payload[1]), [4]byte(payload[8+2:])
		if h.icmp == netfilter.TooBig {
			h.icmp += netfilter.ICMP(fmt.Sprint(", MTU ", binary.BigEndian.Uint16(payload[6:])))
		}
	default:
		return nil
	}
	return h
}
