package route

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Watch calls changed whenever a link, address or route changes, until ctx ends.
func Watch(ctx context.Context, changed func()) error {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE,
		unix.RTNLGRP_LINK, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE)
	if err != nil {
		return fmt.Errorf("watching links and routes: %w", err)
	}
	context.AfterFunc(ctx, socket.Close)
	go func() {
		for {
			messages, _, err := socket.Receive()
			if ctx.Err() != nil {
				return
			}
			// An error means that events were lost, which is news too.
			if err != nil || slices.ContainsFunc(messages, matters) {
				changed()
			}
			if err != nil && !errors.Is(err, unix.ENOBUFS) {
				time.Sleep(time.Second)
			}
		}
	}()
	return nil
}

// matters leaves out what routing daemons learn of other networks: on a BGP
// host that never stops, and each look at the routes reads them all.
func matters(message syscall.NetlinkMessage) bool {
	if kind := message.Header.Type; kind != unix.RTM_NEWROUTE && kind != unix.RTM_DELROUTE || len(message.Data) < unix.SizeofRtMsg {
		return true
	}
	r := nl.DeserializeRtMsg(message.Data)
	learned := []uint8{unix.RTPROT_ZEBRA, unix.RTPROT_BIRD, unix.RTPROT_BGP, unix.RTPROT_ISIS, unix.RTPROT_OSPF, unix.RTPROT_RIP}
	return r.Dst_len == 0 || !slices.Contains(learned, r.Protocol)
}
