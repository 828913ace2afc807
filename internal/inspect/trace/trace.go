// Package trace shows what the kernel does with real packets.
//
// A table of its own sets nftrace on the chosen packets, and the kernel then
// reports each nftables rule that they meet, in anyone's table. The table also
// has an empty chain, a checkpoint, between any two stages of netfilter. These
// show a packet's addresses and links as it goes, and how far it got if what
// stopped it gives no event: routing, conntrack or iptables-legacy.
package trace

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"stillproxy/services"
)

const (
	// MaxDuration keeps the connections of one trace within the size of its sets.
	MaxDuration = 10 * time.Minute
	// replyWait is how long the last connection gets for its reply.
	replyWait = time.Second
	// quiet is long enough for a packet to cross the host.
	quiet = 100 * time.Millisecond
)

// Target is a destination to trace.
type Target struct {
	Protocol    services.Protocol
	Address     netip.Addr
	First, Last uint16 // ports
	// Arriving leaves out this host's own packets, such as its health checks.
	Arriving bool
}

// Filter chooses the connections to trace.
type Filter struct {
	Targets []Target
	From    netip.Addr // zero means any client
}

// Watch traces while during runs, and for no longer than limit.
func Watch(ctx context.Context, filter Filter, limit time.Duration, during func()) (*Report, error) {
	events, err := subscribe()
	if err != nil {
		return nil, fmt.Errorf("cannot trace, as this kernel gives no nftables events: %w", err)
	}
	defer events.Close()
	rules := newRuleFinder(ctx)
	before := readCounters()
	table, err := openTable(tableOwner)
	if err != nil {
		return nil, err
	}
	defer table.close()
	if err := table.fill(filter, limit); err != nil {
		return nil, fmt.Errorf("cannot trace, as the kernel refuses the table %s: %.300w", TableName, err)
	}

	follower := newFollower(rules.find)
	stop, stopped := make(chan struct{}), make(chan error, 1)
	go func() { stopped <- receive(events, follower, stop) }()
	during()
	err = table.expire(setOpen)
	for end := time.Now().Add(replyWait); follower.unanswered.Load() > 0 && time.Now().Before(end); {
		time.Sleep(quiet / 10)
	}
	// Packets that are on their way still pass the checkpoints, or they would look dropped.
	err = errors.Join(err, table.expire(setRunning))
	close(stop)
	if err := errors.Join(err, <-stopped); err != nil {
		return nil, fmt.Errorf("the trace was cut short; did another program remove the table %s? %w", TableName, err)
	}
	rules.wait()
	return newReport(follower, rules, readCounters().since(before), table.skipped()), nil
}

func subscribe() (*netlink.Conn, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{Groups: 1 << (unix.NFNLGRP_NFTRACE - 1)})
	if err == nil {
		growBuffers(conn)
	}
	return conn, err
}

// growBuffers makes room for a burst. Where that is refused, events may be lost, and the report says so.
func growBuffers(conn *netlink.Conn) {
	_, _ = conn.SetReadBuffer(32<<20), conn.SetWriteBuffer(32<<20)
}

// receive reads events until stop is closed and the socket is quiet.
func receive(events *netlink.Conn, f *follower, stop <-chan struct{}) error {
	var end time.Time
	for {
		select {
		case <-stop:
			// Another program's tracing may never fall quiet.
			stop, end = nil, time.Now().Add(3*time.Second)
		default:
		}
		if err := events.SetReadDeadline(time.Now().Add(quiet)); err != nil {
			return err
		}
		messages, err := events.Receive()
		switch idle := errors.Is(err, os.ErrDeadlineExceeded); {
		case errors.Is(err, unix.ENOBUFS):
			f.lostEvents = true
		case err != nil && !idle:
			return err
		case stop == nil && idle && !readable(events):
			return nil
		case stop == nil && time.Now().After(end):
			f.lostEvents = true
			return nil
		}
		for _, m := range messages {
			f.take(parseEvent(m.Data))
		}
	}
}

// readable tells a quiet socket from a deadline that passed while this process waited for a CPU.
func readable(conn *netlink.Conn) (ready bool) {
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			ready = n != 0
		})
	}
	return ready
}
