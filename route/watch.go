package route

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/services"
)

// Watch calls changed whenever a link or an address changes, until ctx ends.
//
// With latest, which returns the last reading or nil, it also does so for routes.
// A route counts by where it leads, whoever made it: what a routing daemon learns
// of other networks is ignored.
func Watch(ctx context.Context, latest func() *Host, changed func()) error {
	groups := []uint{unix.RTNLGRP_LINK, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR}
	if latest != nil {
		groups = append(groups, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE)
	}
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE, groups...)
	if err != nil {
		return fmt.Errorf("watching links and routes: %w", err)
	}
	context.AfterFunc(ctx, socket.Close)
	// Room for a burst of routes. With less, events are lost sooner, which costs a reading.
	_ = socket.SetReceiveBufferSize(16<<20, true)

	// Routes to pods may never stop changing, and each reading takes in all routes.
	// The wait keeps that to a tenth of the time.
	var waiting atomic.Bool
	changedSoon := func(h *Host) {
		if !waiting.Swap(true) {
			time.AfterFunc(10*h.readTime, func() {
				waiting.Store(false)
				changed()
			})
		}
	}
	go func() {
		for ctx.Err() == nil {
			messages, _, err := socket.Receive()
			if err != nil {
				changed() // Events were lost, which is news too.
				if !errors.Is(err, unix.ENOBUFS) {
					time.Sleep(time.Second)
				}
			}
			for _, m := range messages {
				var h *Host
				if m.Header.Type == unix.RTM_NEWROUTE || m.Header.Type == unix.RTM_DELROUTE {
					h = latest()
				}
				if h == nil {
					changed()
					continue
				}
				h.parseRoute(m.Data, func(r Route) {
					if h.matters(r) {
						changed()
					} else if h.mayLeadToEndpoints(r) {
						changedSoon(h)
					}
				})
			}
		}
	}()
	return nil
}

// mayLeadToEndpoints reports whether a route is for pods, for a subnet of the host, or for the way out of it.
func (h *Host) mayLeadToEndpoints(r Route) bool {
	return slices.ContainsFunc(h.pods, r.Range.Overlaps) || r.Range.Contains(FarAway[services.FamilyOf(r.Range.Addr())]) ||
		slices.ContainsFunc(h.Links, func(l *Link) bool { return slices.ContainsFunc(l.Addresses, r.Range.Overlaps) })
}
