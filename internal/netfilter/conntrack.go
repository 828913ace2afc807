package netfilter

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/services"
)

// The netlink package's own conntrack calls hold the whole table in memory and
// skip SCTP's ports, so the entries are read here.

// EachFlow calls visit for every TCP, UDP and SCTP connection that conntrack knows.
func EachFlow(family services.Family, visit func(services.Flow)) error {
	return eachEntry(family, func(conn services.Flow, _ []byte) { visit(conn) })
}

// DeleteFlows makes conntrack forget the connections for which stale is true, so that
// their next packet meets the rules again. It reads the table once.
func DeleteFlows(family services.Family, stale func(services.Flow) bool) (deleted int, err error) {
	var others, handshakes [][]byte
	var open []services.Flow
	err = eachEntry(family, func(conn services.Flow, entry []byte) {
		switch {
		case !stale(conn):
		case conn.Unanswered:
			handshakes = append(handshakes, identify(entry))
		case conn.Protocol == services.TCP:
			open = append(open, conn)
			fallthrough
		default:
			others = append(others, identify(entry))
		}
	})
	if err != nil || len(others)+len(handshakes) == 0 {
		return 0, err
	}
	read := time.Now()
	// Closing a netfilter socket is slow, so all requests share one.
	socket, err := Open()
	if err != nil {
		return 0, err
	}
	defer socket.Close()
	send := func(kind int, entry []byte) ([][]byte, error) {
		request := socket.request(unix.NFNL_SUBSYS_CTNETLINK, kind, unix.NLM_F_ACK, Family(family))
		request.AddRawData(entry)
		return request.Execute(unix.NETLINK_NETFILTER, 0)
	}
	for i, entry := range slices.Concat(others, handshakes) {
		if i >= len(others) {
			// One that is answered meanwhile is an open connection, and must go on.
			time.Sleep(time.Until(read.Add(answerTime)))
			replies, _ := send(nl.IPCTNL_MSG_CT_GET, entry)
			if len(replies) == 0 {
				continue
			}
			if now, _ := parseConnection(replies[0][nl.SizeofNfgenmsg:]); !now.Unanswered {
				continue
			}
		}
		if _, err := send(nl.IPCTNL_MSG_CT_DELETE, entry); err == nil {
			deleted++
		} else if !errors.Is(err, unix.ENOENT) {
			return deleted, fmt.Errorf("deleting a conntrack entry: %w", err)
		}
	}
	for _, conn := range open {
		prompt(conn)
	}
	return deleted, nil
}

// FindTCP returns the connection that an untranslated packet of either direction belongs to, or unix.ENOENT.
func (s Socket) FindTCP(from, to netip.AddrPort) (services.Flow, error) {
	family := services.FamilyOf(to.Addr())
	source := [...]int{nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC}[family]
	tuple := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, nil)
	addresses := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil)
	ports := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil)
	ports.AddRtAttr(nl.CTA_PROTO_NUM, []byte{unix.IPPROTO_TCP})
	for i, end := range []netip.AddrPort{from, to} {
		addresses.AddRtAttr(source+i, end.Addr().AsSlice())
		ports.AddRtAttr(nl.CTA_PROTO_SRC_PORT+i, nl.BEUint16Attr(end.Port()))
	}
	// The library's own calls allocate 64 kB for each reply.
	fd, request := s.Socket.GetFd(), s.request(unix.NFNL_SUBSYS_CTNETLINK, nl.IPCTNL_MSG_CT_GET, 0, Family(family), tuple)
	s.Socket.Lock()
	defer s.Socket.Unlock()
	if _, err := unix.Write(fd, request.Serialize()); err != nil {
		return services.Flow{}, err
	}
	var reply [1024]byte
	n, err := unix.Read(fd, reply[:])
	if err != nil {
		return services.Flow{}, err
	}
	if binary.NativeEndian.Uint16(reply[4:]) == unix.NLMSG_ERROR {
		return services.Flow{}, unix.Errno(-int32(binary.NativeEndian.Uint32(reply[unix.NLMSG_HDRLEN:])))
	}
	conn, _ := parseConnection(reply[unix.NLMSG_HDRLEN+nl.SizeofNfgenmsg : n])
	return conn, nil
}

// answerTime lets an answer that is on its way arrive. It is well below the
// second after which a client sends its SYN again.
const answerTime = 100 * time.Millisecond

// identify returns the attributes that name this entry and no later one.
func identify(entry []byte) (key []byte) {
	for kind, value := range All(entry) {
		switch kind {
		case nl.CTA_TUPLE_ORIG:
			key = append(key, nl.NewRtAttr(unix.NLA_F_NESTED|int(kind), value).Serialize()...)
		case nl.CTA_ID, nl.CTA_ZONE:
			key = append(key, nl.NewRtAttr(int(kind), value).Serialize()...)
		}
	}
	return key
}

func eachEntry(family services.Family, visit func(conn services.Flow, entry []byte)) error {
	request := Socket{}.request(unix.NFNL_SUBSYS_CTNETLINK, nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP, Family(family))
	err := request.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
		entry := message[nl.SizeofNfgenmsg:]
		if conn, ok := parseConnection(entry); ok {
			visit(conn, entry)
		}
		return true
	})
	if err != nil && !errors.Is(err, nl.ErrDumpInterrupted) {
		return fmt.Errorf("reading the conntrack table: %w", err)
	}
	return nil
}

func parseConnection(entry []byte) (conn services.Flow, ok bool) {
	original := Get(entry, nl.CTA_TUPLE_ORIG)
	number := Get(original, nl.CTA_TUPLE_PROTO, nl.CTA_PROTO_NUM)
	protocol := bytes.Index(Protocols, number)
	if len(number) == 0 || protocol < 0 {
		return conn, false
	}
	conn.Protocol = services.Protocol(protocol)
	conn.Client, conn.Dialled = parseTuple(original)
	target, source := parseTuple(Get(entry, nl.CTA_TUPLE_REPLY))
	conn.Target, conn.Source = target, source.Addr()
	conn.Mark = Uint32(entry, nl.CTA_MARK)
	if state := Get(entry, nl.CTA_PROTOINFO, nl.CTA_PROTOINFO_TCP, nl.CTA_PROTOINFO_TCP_STATE); len(state) > 0 {
		conn.Closed = state[0] == nl.TCP_CONNTRACK_TIME_WAIT || state[0] == nl.TCP_CONNTRACK_CLOSE
		conn.Unanswered = state[0] == nl.TCP_CONNTRACK_SYN_SENT
		const ipsAssured = 1 << 2
		conn.Accepted = Uint32(entry, nl.CTA_STATUS)&ipsAssured != 0
	}
	return conn, true
}

func parseTuple(tuple []byte) (source, destination netip.AddrPort) {
	addresses, ports := Get(tuple, nl.CTA_TUPLE_IP), Get(tuple, nl.CTA_TUPLE_PROTO)
	end := func(v4, v6, portKind uint16) netip.AddrPort {
		addr, ok := netip.AddrFromSlice(Get(addresses, v4))
		if !ok {
			addr, _ = netip.AddrFromSlice(Get(addresses, v6))
		}
		if port := Get(ports, portKind); len(port) == 2 {
			return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(port))
		}
		return netip.AddrPortFrom(addr, 0)
	}
	return end(nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT), end(nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT)
}
