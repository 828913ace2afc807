package nlattr

import (
	"errors"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Events receives what every program commits to nftables. A commit's events are
// queued before the call that made it returns.
type Events struct {
	socket *nl.NetlinkSocket
	buffer []byte
}

// Event is one changed object, or the end of a commit.
type Event struct {
	Kind       int // such as unix.NFT_MSG_NEWRULE
	Family     uint8
	Sender     uint32 // the port of the socket that committed
	Attributes []byte // valid until the next event
}

// eventRoom holds about 200,000 events, and takes memory only as they queue.
const eventRoom = 64 << 20

// Subscribe starts to queue events.
func Subscribe() (*Events, error) {
	socket, err := nl.Subscribe(unix.NETLINK_NETFILTER, unix.NFNLGRP_NFTABLES)
	if err != nil {
		return nil, err
	}
	// With less room, events are lost sooner, which is noticed.
	_ = socket.SetReceiveBufferSize(eventRoom, true)
	return &Events{socket, make([]byte, 1<<16)}, nil
}

// Close ends the subscription.
func (e *Events) Close() { e.socket.Close() }

// Listen turns the events on and off. Making them slows a large commit.
func (e *Events) Listen(on bool) error {
	option := unix.NETLINK_DROP_MEMBERSHIP
	if on {
		option = unix.NETLINK_ADD_MEMBERSHIP
	}
	return unix.SetsockoptInt(e.socket.GetFd(), unix.SOL_NETLINK, option, unix.NFNLGRP_NFTABLES)
}

// Drain visits the queued events, and reports whether any were lost.
func (e *Events) Drain(visit func(Event)) (lost bool, _ error) {
	for {
		n, _, err := unix.Recvfrom(e.socket.GetFd(), e.buffer, unix.MSG_DONTWAIT)
		switch {
		case errors.Is(err, unix.EAGAIN):
			return lost, nil
		case errors.Is(err, unix.ENOBUFS):
			lost = true
		case err != nil:
			return true, err
		default:
			messages, err := syscall.ParseNetlinkMessage(e.buffer[:n])
			lost = lost || err != nil
			for _, m := range messages {
				if len(m.Data) >= nl.SizeofNfgenmsg {
					visit(Event{int(m.Header.Type & 0xff), m.Data[0], m.Header.Pid, m.Data[nl.SizeofNfgenmsg:]})
				}
			}
		}
	}
}
