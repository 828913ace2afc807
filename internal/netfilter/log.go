package netfilter

import (
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// From linux/netfilter/nfnetlink_log.h.
const (
	nflogConfig      = 1
	nflogAttrCommand = 1
	nflogAttrTimeout = 4
	nflogBind        = 1
)

// BindLog returns a socket that is bound to an NFLOG group. It fails with EPERM while someone else has the group.
func BindLog(group uint16, timeout uint32) (*nl.SocketHandle, error) {
	socket, err := Open()
	if err != nil {
		return nil, err
	}
	request := socket.request(unix.NFNL_SUBSYS_ULOG, nflogConfig, unix.NLM_F_ACK, unix.AF_UNSPEC,
		nl.NewRtAttr(nflogAttrCommand, []byte{nflogBind}), nl.NewRtAttr(nflogAttrTimeout, nl.BEUint32Attr(timeout)))
	request.Data[0] = &nl.Nfgenmsg{ResId: nl.Swap16(group)}
	if _, err := request.Execute(unix.NETLINK_NETFILTER, 0); err != nil {
		socket.Close()
		return nil, err
	}
	return socket.SocketHandle, nil
}
