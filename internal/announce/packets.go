package announce

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"github.com/mdlayher/arp"
	"github.com/mdlayher/ndp"
	"golang.org/x/net/bpf"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

var (
	broadcast = net.HardwareAddr{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}
	noMAC     = make(net.HardwareAddr, 6)
	allNodes  = netip.IPv6LinkLocalAllNodes()
)

// message is what an ARP or NDP packet says.
type message struct {
	mac    net.HardwareAddr
	sender netip.Addr // the address that is at mac; unspecified in a duplicate address probe
	asks   netip.Addr // the address asked for, if any
	// firstHand is false for the answer to an ordinary question, which a switch may give from its cache.
	firstHand bool
}

// frame is a packet, and the MAC address to send it to.
type frame struct {
	to   net.HardwareAddr
	data []byte
}

func parseARP(data []byte, _ net.HardwareAddr) (m message, ok bool) {
	var p arp.Packet
	if p.UnmarshalBinary(data) != nil || len(p.SenderHardwareAddr) != len(noMAC) || !p.SenderIP.Is4() {
		return m, false
	}
	m = message{mac: p.SenderHardwareAddr, sender: p.SenderIP}
	m.firstHand = p.Operation == arp.OperationRequest || p.TargetIP.IsUnspecified() || p.TargetIP == p.SenderIP
	if p.Operation == arp.OperationRequest && p.TargetIP != p.SenderIP {
		m.asks = p.TargetIP
	}
	return m, true
}

func parseNDP(data []byte, from net.HardwareAddr) (m message, ok bool) {
	h, err := ipv6.ParseHeader(data)
	if err != nil || h.HopLimit != ndp.HopLimit || len(data) < ipv6.HeaderLen+h.PayloadLen {
		return m, false
	}
	parsed, _ := ndp.ParseMessage(data[ipv6.HeaderLen:][:h.PayloadLen])
	switch p := parsed.(type) {
	case *ndp.NeighborSolicitation:
		sender, _ := netip.AddrFromSlice(h.Src)
		return message{from, sender, p.TargetAddress, true}, true
	case *ndp.NeighborAdvertisement:
		return message{mac: from, sender: p.TargetAddress, firstHand: !p.Solicited}, true
	}
	return m, false
}

// question asks who has an address: the machine at to, or everyone if that is nil.
func question(mac, to net.HardwareAddr, from, addr netip.Addr) frame {
	f := frame{to: broadcast}
	if addr.Is4() {
		f.data = arpPacket(arp.OperationRequest, mac, from, noMAC, addr)
	} else {
		group, _ := ndp.SolicitedNodeMulticast(addr)
		solicitation, destination := &ndp.NeighborSolicitation{TargetAddress: addr}, group
		// A probe is valid only with the group as its destination, and without this option.
		if !from.IsUnspecified() {
			solicitation.Options = []ndp.Option{&ndp.LinkLayerAddress{Direction: ndp.Source, Addr: mac}}
			if to != nil {
				destination = addr
			}
		}
		f = frame{multicastMAC(group), ndpPacket(from, destination, solicitation)}
	}
	if to != nil {
		f.to = to
	}
	return f
}

// answer replies to a question.
func answer(mac net.HardwareAddr, q message) frame {
	switch {
	case q.asks.Is4():
		return frame{q.mac, arpPacket(arp.OperationReply, mac, q.asks, q.mac, q.sender)}
	case q.sender.IsUnspecified():
		// As multicast, a switch with neighbour suppression would not pass it on.
		return frame{q.mac, advertisement(mac, q.asks, allNodes)}
	}
	return frame{q.mac, advertisement(mac, q.asks, q.sender)}
}

// gratuitous tells everyone where an address is. Some devices heed only one of ARP's two forms.
func gratuitous(mac net.HardwareAddr, addr netip.Addr, asReply bool) frame {
	switch {
	case addr.Is6():
		return frame{multicastMAC(allNodes), advertisement(mac, addr, allNodes)}
	case asReply:
		return frame{broadcast, arpPacket(arp.OperationReply, mac, addr, mac, addr)}
	}
	return question(mac, nil, addr, addr)
}

func arpPacket(op arp.Operation, mac net.HardwareAddr, from netip.Addr, toMAC net.HardwareAddr, to netip.Addr) []byte {
	p, err := arp.NewPacket(op, mac, from, toMAC, to)
	if err != nil {
		return nil
	}
	data, _ := p.MarshalBinary() // It returns no error.
	return data
}

func advertisement(mac net.HardwareAddr, addr, to netip.Addr) []byte {
	return ndpPacket(addr, to, &ndp.NeighborAdvertisement{
		// The node forwards. A host that is told otherwise stops using the address as its gateway.
		Router:    true,
		Solicited: to != allNodes, Override: true, TargetAddress: addr,
		Options: []ndp.Option{&ndp.LinkLayerAddress{Direction: ndp.Target, Addr: mac}},
	})
}

// ndpPacket builds the IPv6 header too, as the kernel neither sends from nor
// delivers to an address that the host does not have.
func ndpPacket(from, to netip.Addr, m ndp.Message) []byte {
	body, err := ndp.MarshalMessageChecksum(m, from, to)
	if err != nil {
		return nil
	}
	header := []byte{ipv6.Version << 4, 0, 0, 0, 0, 0, unix.IPPROTO_ICMPV6, ndp.HopLimit}
	binary.BigEndian.PutUint16(header[4:], uint16(len(body)))
	return slices.Concat(header, from.AsSlice(), to.AsSlice(), body)
}

func multicastMAC(group netip.Addr) net.HardwareAddr {
	return append(net.HardwareAddr{0x33, 0x33}, group.AsSlice()[12:]...)
}

// filter keeps the host's traffic in the kernel. It also drops what is meant
// for another machine, or for a VLAN on top of the interface.
func filter(index int, is6 bool) ([]bpf.RawInstruction, error) {
	var program []bpf.Instruction
	require := func(load bpf.Instruction, test bpf.JumpTest, value uint32) {
		program = append(program, load, bpf.JumpIf{Cond: test, Val: value, SkipTrue: 1}, bpf.RetConstant{})
	}
	if is6 {
		nextHeader, icmpType := bpf.LoadAbsolute{Off: 6, Size: 1}, bpf.LoadAbsolute{Off: ipv6.HeaderLen, Size: 1}
		require(nextHeader, bpf.JumpEqual, unix.IPPROTO_ICMPV6)
		require(icmpType, bpf.JumpGreaterOrEqual, uint32(ipv6.ICMPTypeNeighborSolicitation))
		require(icmpType, bpf.JumpLessOrEqual, uint32(ipv6.ICMPTypeNeighborAdvertisement))
	}
	require(bpf.LoadExtension{Num: bpf.ExtType}, bpf.JumpLessThan, unix.PACKET_OTHERHOST)
	require(bpf.LoadExtension{Num: bpf.ExtInterfaceIndex}, bpf.JumpEqual, uint32(index))
	return bpf.Assemble(append(program, bpf.RetConstant{Val: maxPacket}))
}
