package netfilter

import (
	"errors"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/services"
)

// Socket asks the kernel about nftables, and leaves the replies to be read in
// place. Keep one for many questions: closing it waits for the kernel to free
// what the last commit replaced. Any goroutine may use it. The zero Socket serves
// for a single question.
type Socket struct{ *nl.SocketHandle }

// Open returns a new socket.
func Open() (Socket, error) {
	socket, err := nl.Subscribe(unix.NETLINK_NETFILTER)
	return Socket{&nl.SocketHandle{Socket: socket}}, err
}

// Family returns netfilter's number for an address family.
func Family(family services.Family) uint8 {
	return [...]uint8{unix.NFPROTO_IPV4, unix.NFPROTO_IPV6}[family]
}

// Protocols holds the IP protocol number of each services.Protocol.
var Protocols = []byte{services.TCP: unix.IPPROTO_TCP, services.UDP: unix.IPPROTO_UDP, services.SCTP: unix.IPPROTO_SCTP}

// Name returns an attribute that holds a string.
func Name(kind int, name string) *nl.RtAttr { return nl.NewRtAttr(kind, nl.ZeroTerminated(name)) }

// request builds a message for a subsystem. The zero Socket opens a socket for that one message.
func (s Socket) request(subsystem, kind, flags int, family uint8, attributes ...*nl.RtAttr) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(subsystem<<8|kind, flags)
	if s.SocketHandle != nil {
		request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_NETFILTER: s.SocketHandle}
	}
	request.AddData(&nl.Nfgenmsg{NfgenFamily: family, Version: nl.NFNETLINK_V0})
	for _, attribute := range attributes {
		request.AddData(attribute)
	}
	return request
}

// Ask returns the attributes of each of nftables' replies.
func (s Socket) Ask(kind, flags int, family uint8, attributes ...*nl.RtAttr) ([][]byte, error) {
	replies, err := s.request(unix.NFNL_SUBSYS_NFTABLES, kind, flags, family, attributes...).Execute(unix.NETLINK_NETFILTER, 0)
	for i := range replies {
		replies[i] = replies[i][nl.SizeofNfgenmsg:]
	}
	return replies, err
}

// Dump is Ask for a list. Any commit to any table counts as an interruption, so
// that is no error: the caller learns from events whether its own table changed.
func (s Socket) Dump(kind int, family uint8, attributes ...*nl.RtAttr) ([][]byte, error) {
	replies, err := s.Ask(kind, unix.NLM_F_DUMP, family, attributes...)
	if errors.Is(err, nl.ErrDumpInterrupted) {
		err = nil
	}
	return replies, err
}

// Generation counts the commits of all programs, to any table.
func (s Socket) Generation() (uint32, error) {
	replies, err := s.Ask(unix.NFT_MSG_GETGEN, 0, unix.NFPROTO_UNSPEC)
	if len(replies) == 0 {
		return 0, errors.Join(err, errors.New("nftables gave no generation"))
	}
	return Uint32(replies[0], unix.NFTA_GEN_ID), nil
}
