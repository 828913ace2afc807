package netfilter

import (
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// From linux/netfilter/nfnetlink_log.h.
const (
	nflogConfig      = 1
	nflogAttrCommand = 1
	nflogAttrMode    = 2
	nflogAttrTimeout = 4
	nflogBind        = 1
	nflogCopyPacket  = 2

	// LogPayload is a logged packet, from its IP header on.
	LogPayload = 9
)

// BindLog returns a socket that is bound to an NFLOG group. It fails with EPERM while someone else has the group.
func BindLog(group uint16, timeout uint32) (*nl.SocketHandle, error) {
	socket, err := Open()
	if err != nil {
		return nil, err
	}
	if err := socket.bindLog(group, timeout); err != nil {
		socket.Close()
		return nil, err
	}
	return socket.SocketHandle, nil
}

// bindLog takes a group. The kernel holds a packet back for timeout hundredths of a second.
func (s Socket) bindLog(group uint16, timeout uint32) error {
	return s.configureLog(group, nl.NewRtAttr(nflogAttrCommand, []byte{nflogBind}), nl.NewRtAttr(nflogAttrTimeout, nl.BEUint32Attr(timeout)))
}

func (s Socket) configureLog(group uint16, attributes ...*nl.RtAttr) error {
	request := s.request(unix.NFNL_SUBSYS_ULOG, nflogConfig, unix.NLM_F_ACK, unix.AF_UNSPEC, attributes...)
	request.Data[0] = &nl.Nfgenmsg{ResId: nl.Swap16(group)}
	// Execute would take a logged packet for a wrong answer.
	fd := s.Socket.GetFd()
	if err := unix.Sendto(fd, request.Serialize(), 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return err
	}
	return firstError(fd)
}

// SubscribeToLog starts to queue the headers of what rules log to the groups. Each is queued within 20 ms.
func SubscribeToLog(groups ...uint16) (*Events, error) {
	socket, err := Open()
	if err != nil {
		return nil, err
	}
	// The daemon's whole bound for a second fits. A user namespace may not force the size.
	_ = socket.Socket.SetReceiveBufferSize(4<<20, true)
	const headers = 128 // of an ICMP error and of the packet that it quotes
	for _, group := range groups {
		err := socket.bindLog(group, 2)
		if err == nil {
			err = socket.configureLog(group, nl.NewRtAttr(nflogAttrMode, append(nl.BEUint32Attr(headers), nflogCopyPacket, 0)))
		}
		if err != nil {
			socket.Close()
			return nil, err
		}
	}
	return &Events{socket: socket.Socket, buffer: make([]byte, 1<<16)}, nil
}

// Await returns when an event is queued, or after a second.
func (e *Events) Await() {
	_, _ = unix.Poll([]unix.PollFd{{Fd: int32(e.socket.GetFd()), Events: unix.POLLIN}}, 1000)
}
