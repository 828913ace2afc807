package netfilter

import (
	"encoding/binary"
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

// LookAway turns all our events off for some commits of ours: while anyone listens, the
// kernel holds 8 kB for each changed object. The generation still tells whether
// anyone else wrote meanwhile, which Drain then reports as a loss.
func (s Socket) LookAway(commits int) (lookBack func()) {
	before, beforeErr := s.Generation()
	offErr := eachSubscribed(func(e *Events) error { return e.Listen(false) })
	return func() {
		onErr := eachSubscribed(func(e *Events) error { return e.Listen(true) })
		if after, err := s.Generation(); after != before+uint32(commits) || errors.Join(beforeErr, offErr, onErr, err) != nil {
			_ = eachSubscribed(func(e *Events) error { e.missed.Store(true); return nil })
		}
	}
}

// Event is one changed object, or the end of a commit.
type Event struct {
	Kind       int // such as unix.NFT_MSG_NEWRULE
	Family     uint8
	Group      uint16 // of NFLOG
	Attributes []byte // valid until the next event
}

// Table names the table of a changed object. Every kind has it in the same attribute.
func (e Event) Table() string { return Text(e.Attributes, unix.NFTA_TABLE_NAME) }

// Chain names a changed chain, or that of a changed rule. It is empty for anything else.
func (e Event) Chain() string {
	switch e.Kind {
	case unix.NFT_MSG_NEWRULE, unix.NFT_MSG_DELRULE:
		return Text(e.Attributes, unix.NFTA_RULE_CHAIN)
	case unix.NFT_MSG_NEWCHAIN, unix.NFT_MSG_DELCHAIN:
		return Text(e.Attributes, unix.NFTA_CHAIN_NAME)
	}
	return ""
}

// eventRoom holds about 200,000 events, and takes memory only as they queue.
const eventRoom = 64 << 20

func subscribe(group uint) (*Events, error) {
	socket, err := nl.Subscribe(unix.NETLINK_NETFILTER, group)
	if err != nil {
		return nil, err
	}
	// A user namespace may not force the size. With less room, events are lost sooner, which is noticed.
	_ = socket.SetReceiveBufferSize(eventRoom, false)
	_ = socket.SetReceiveBufferSize(eventRoom, true)
	return &Events{socket: socket, buffer: make([]byte, 1<<16)}, nil
}

// SubscribeToTraces starts to queue an event for each rule that a traced packet meets.
func SubscribeToTraces() (*Events, error) { return subscribe(unix.NFNLGRP_NFTRACE) }

// Subscribe starts to queue the events of commits.
func Subscribe() (*Events, error) {
	e, err := subscribe(unix.NFNLGRP_NFTABLES)
	if err != nil {
		return nil, err
	}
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
	return e.Receive(visit, func(idle bool) bool { return idle })
}

// Receive visits events until done says to stop, and reports whether any were lost.
// done is asked after each read, and every 20 ms while the queue is empty.
func (e *Events) Receive(visit func(Event), done func(idle bool) bool) (lost bool, _ error) {
	fd := e.socket.GetFd()
	lost = e.missed.Swap(false)
	for {
		n, _, err := unix.Recvfrom(fd, e.buffer, unix.MSG_DONTWAIT)
		idle := errors.Is(err, unix.EAGAIN)
		if err != nil && !idle && !errors.Is(err, unix.ENOBUFS) {
			return true, err
		}
		messages, parseErr := syscall.ParseNetlinkMessage(e.buffer[:max(n, 0)])
		lost = lost || !idle && err != nil || parseErr != nil
		for _, m := range messages {
			if len(m.Data) >= nl.SizeofNfgenmsg {
				group := binary.BigEndian.Uint16(m.Data[2:])
				visit(Event{int(m.Header.Type & 0xff), m.Data[0], group, m.Data[nl.SizeofNfgenmsg:]})
			}
		}
		if done(idle) {
			return lost, nil
		}
		if idle {
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 20)
		}
	}
}
