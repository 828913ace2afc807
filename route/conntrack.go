package route

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/services"
)

// The netlink package's own conntrack calls hold the whole table in memory and
// skip SCTP's ports, so the entries are read here.

// EachFlow calls visit for every TCP, UDP and SCTP flow that conntrack knows.
func EachFlow(family services.Family, visit func(services.Flow)) error {
	return eachEntry(family, func(entry []byte) {
		if flow, ok := parseFlow(entry); ok {
			visit(flow)
		}
	})
}

// DeleteFlows makes conntrack forget the UDP and SCTP flows for which stale is
// true, so that their next packet meets the rules anew. It reads the table once.
func DeleteFlows(family services.Family, stale func(services.Flow) bool) (deleted int, err error) {
	var doomed [][]byte
	err = eachEntry(family, func(entry []byte) {
		if protocol, ok := protocolOf(nested(entry, nl.CTA_TUPLE_ORIG)); !ok || protocol == services.TCP {
			return
		}
		if flow, ok := parseFlow(entry); ok && stale(flow) {
			doomed = append(doomed, bytes.Clone(entry))
		}
	})
	if err != nil || len(doomed) == 0 {
		return 0, err
	}
	// Closing a netfilter socket is slow, so all deletions share one.
	socket, err := nl.Subscribe(unix.NETLINK_NETFILTER)
	if err != nil {
		return 0, err
	}
	defer socket.Close()
	shared := map[int]*nl.SocketHandle{unix.NETLINK_NETFILTER: {Socket: socket}}
	for _, entry := range doomed {
		request := conntrackRequest(nl.IPCTNL_MSG_CT_DELETE, unix.NLM_F_ACK, family)
		request.Sockets = shared
		request.AddRawData(entry)
		if _, err := request.Execute(unix.NETLINK_NETFILTER, 0); err == nil {
			deleted++
		} else if !errors.Is(err, unix.ENOENT) {
			return deleted, fmt.Errorf("deleting a conntrack entry: %w", err)
		}
	}
	return deleted, nil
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

func parseFlow(entry []byte) (flow services.Flow, ok bool) {
	original := nested(entry, nl.CTA_TUPLE_ORIG)
	if flow.Protocol, ok = protocolOf(original); !ok {
		return flow, false
	}
	flow.Client, flow.Dialled = parseTuple(original)
	flow.Target, _ = parseTuple(nested(entry, nl.CTA_TUPLE_REPLY))
	if mark := nested(entry, nl.CTA_MARK); len(mark) == 4 {
		flow.Mark = binary.BigEndian.Uint32(mark)
	}
	if state := nested(entry, nl.CTA_PROTOINFO, nl.CTA_PROTOINFO_TCP, nl.CTA_PROTOINFO_TCP_STATE); len(state) > 0 {
		flow.Closed = state[0] == nl.TCP_CONNTRACK_TIME_WAIT || state[0] == nl.TCP_CONNTRACK_CLOSE
	}
	return flow, true
}

func protocolOf(tuple []byte) (services.Protocol, bool) {
	if number := nested(tuple, nl.CTA_TUPLE_PROTO, nl.CTA_PROTO_NUM); len(number) > 0 {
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
	addresses, ports := nested(tuple, nl.CTA_TUPLE_IP), nested(tuple, nl.CTA_TUPLE_PROTO)
	end := func(v4, v6, portKind uint16) netip.AddrPort {
		addr, ok := netip.AddrFromSlice(nested(addresses, v4))
		if !ok {
			addr, _ = netip.AddrFromSlice(nested(addresses, v6))
		}
		if port := nested(ports, portKind); len(port) == 2 {
			return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(port))
		}
		return netip.AddrPortFrom(addr, 0)
	}
	return end(nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT), end(nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT)
}
