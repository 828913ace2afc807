package netfilter

import (
	"errors"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Events receives what every program commits to nftables. A commit's events are
// queued before the call that made it returns.
type Events struct {
	socket *nl.NetlinkSocket
	buffer []byte
	missed atomic.Bool // someone else committed while we looked away
}

// subscribed holds all open Events of the process.
var subscribed = struct {
	sync.Mutex
	all map[*Events]bool
}{all: map[*Events]bool{}}

func eachSubscribed(do func(*Events) error) (err error) {
	subscribed.Lock()
	defer subscribed.Unlock()
	for e := range subscribed.all {
		err = errors.Join(err, do(e))
	}
	return err
}

// LookAway turns all our events off for one commit of ours: while anyone listens, the
// kernel holds 8 kB for each changed object. The generation still tells whether
// anyone else wrote meanwhile, which Drain then reports as a loss.
func (s Socket) LookAway() (lookBack func()) {
	before, beforeErr := s.Generation()
	offErr := eachSubscribed(func(e *Events) error { return e.Listen(false) })
	return func() {
		onErr := eachSubscribed(func(e *Events) error { return e.Listen(true) })
		if after, err := s.Generation(); after != before+1 || errors.Join(beforeErr, offErr, onErr, err) != nil {
			_ = eachSubscribed(func(e *Events) error { e.missed.Store(true); return nil })
		}
	}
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
	e := &Events{socket: socket, buffer: make([]byte, 1<<16)}
	subscribed.Lock()
	defer subscribed.Unlock()
	subscribed.all[e] = true
	return e, nil
}

// Close ends the subscription.
func (e *Events) Close() {
	subscribed.Lock()
	defer subscribed.Unlock()
	delete(subscribed.all, e)
	e.socket.Close()
}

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
	lost = e.missed.Swap(false)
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
