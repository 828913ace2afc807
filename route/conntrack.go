package route

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
	"stillproxy/services"
)

// The netlink package's own conntrack calls hold the whole table in memory and
// skip SCTP's ports, so the entries are read here.

// EachFlow calls visit for every TCP, UDP and SCTP connection that conntrack knows.
func EachFlow(family services.Family, visit func(services.Flow)) error {
	return eachEntry(family, func(entry []byte) {
		if conn, ok := parseConnection(entry); ok {
			visit(conn)
		}
	})
}

// DeleteFlows makes conntrack forget the UDP and SCTP connections and the unanswered
// TCP handshakes for which stale is true, so that their next packet meets the
// rules again. It reads the table once.
func DeleteFlows(family services.Family, stale func(services.Flow) bool) (deleted int, err error) {
	var datagrams, handshakes [][]byte
	err = eachEntry(family, func(entry []byte) {
		switch conn, ok := parseConnection(entry); {
		case !ok || conn.Protocol == services.TCP && !conn.Unanswered || !stale(conn):
		case conn.Unanswered:
			handshakes = append(handshakes, identify(entry))
		default:
			datagrams = append(datagrams, identify(entry))
		}
	})
	if err != nil || len(datagrams)+len(handshakes) == 0 {
		return 0, err
	}
	read := time.Now()
	// Closing a netfilter socket is slow, so all requests share one.
	socket, err := nl.Subscribe(unix.NETLINK_NETFILTER)
	if err != nil {
		return 0, err
	}
	defer socket.Close()
	shared := map[int]*nl.SocketHandle{unix.NETLINK_NETFILTER: {Socket: socket}}
	send := func(kind, flags int, entry []byte) ([][]byte, error) {
		request := conntrackRequest(kind, flags, family)
		request.Sockets = shared
		request.AddRawData(entry)
		return request.Execute(unix.NETLINK_NETFILTER, 0)
	}
	for i, entry := range slices.Concat(datagrams, handshakes) {
		if i >= len(datagrams) {
			// One that is answered meanwhile is an open connection, and must go on.
			time.Sleep(time.Until(read.Add(answerTime)))
			replies, _ := send(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_ACK, entry)
			if len(replies) == 0 {
				continue
			} else if now, _ := parseConnection(replies[0][nl.SizeofNfgenmsg:]); !now.Unanswered {
				continue
			}
		}
		if _, err := send(nl.IPCTNL_MSG_CT_DELETE, unix.NLM_F_ACK, entry); err == nil {
			deleted++
		} else if !errors.Is(err, unix.ENOENT) {
			return deleted, fmt.Errorf("deleting a conntrack entry: %w", err)
		}
	}
	return deleted, nil
}

// answerTime lets an answer that is on its way arrive. It is well below the
// second after which a client sends its SYN again.
const answerTime = 100 * time.Millisecond

// identify returns the attributes that name this entry and no later one.
func identify(entry []byte) (key []byte) {
	for kind, value := range netfilter.All(entry) {
		switch kind {
		case nl.CTA_TUPLE_ORIG:
			key = append(key, nl.NewRtAttr(unix.NLA_F_NESTED|int(kind), value).Serialize()...)
		case nl.CTA_ID, nl.CTA_ZONE:
			key = append(key, nl.NewRtAttr(int(kind), value).Serialize()...)
		}
	}
	return key
}

func eachEntry(family services.Family, visit func(entry []byte)) error {
	err := conntrackRequest(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP, family).ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
		visit(message[nl.SizeofNfgenmsg:])
		return true
	})
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return fmt.Errorf("reading the conntrack table: %w", err)
	}
	return nil
}

func conntrackRequest(kind, flags int, family services.Family) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|kind, flags)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: uint8(addressFamily(family)), Version: nl.NFNETLINK_V0})
	return request
}

func parseConnection(entry []byte) (conn services.Flow, ok bool) {
	original := netfilter.Get(entry, nl.CTA_TUPLE_ORIG)
	if conn.Protocol, ok = protocolOf(original); !ok {
		return conn, false
	}
	conn.Client, conn.Dialled = parseTuple(original)
	conn.Target, _ = parseTuple(netfilter.Get(entry, nl.CTA_TUPLE_REPLY))
	conn.Mark = netfilter.Uint32(entry, nl.CTA_MARK)
	if state := netfilter.Get(entry, nl.CTA_PROTOINFO, nl.CTA_PROTOINFO_TCP, nl.CTA_PROTOINFO_TCP_STATE); len(state) > 0 {
		conn.Closed = state[0] == nl.TCP_CONNTRACK_TIME_WAIT || state[0] == nl.TCP_CONNTRACK_CLOSE
		conn.Unanswered = state[0] == nl.TCP_CONNTRACK_SYN_SENT
	}
	return conn, true
}

func protocolOf(tuple []byte) (services.Protocol, bool) {
	if number := netfilter.Get(tuple, nl.CTA_TUPLE_PROTO, nl.CTA_PROTO_NUM); len(number) > 0 {
		switch number[0] {
		case unix.IPPROTO_TCP:
			return services.TCP, true
		case unix.IPPROTO_UDP:
			return services.UDP, true
		case unix.IPPROTO_SCTP:
			return services.SCTP, true
		}
	}
	return 0, false
}

func parseTuple(tuple []byte) (source, destination netip.AddrPort) {
	addresses, ports := netfilter.Get(tuple, nl.CTA_TUPLE_IP), netfilter.Get(tuple, nl.CTA_TUPLE_PROTO)
	end := func(v4, v6, portKind uint16) netip.AddrPort {
		addr, ok := netip.AddrFromSlice(netfilter.Get(addresses, v4))
		if !ok {
			addr, _ = netip.AddrFromSlice(netfilter.Get(addresses, v6))
		}
		if port := netfilter.Get(ports, portKind); len(port) == 2 {
			return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(port))
		}
		return netip.AddrPortFrom(addr, 0)
	}
	return end(nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT), end(nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT)
}
