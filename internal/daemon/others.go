package daemon

import (
	"context"
	"errors"
	"hash/maphash"
	"strings"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane/iptables"
	"stillproxy/internal/dataplane/nftables"
	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/netfilter"
	"stillproxy/render"
	"stillproxy/services"
)

// others notices what other programs change and the loop has no need to know:
// their own rules in any table, routing rules, and the sysctls of links.
type others struct {
	changed func()
	events  *netfilter.Events // nil until nftables is loaded
	hash    maphash.Hash
	legacy  uint64
}

func watchOthers(ctx context.Context, changed func()) *others {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE,
		unix.RTNLGRP_IPV4_NETCONF, unix.RTNLGRP_IPV6_NETCONF, unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV6_RULE)
	if err == nil {
		context.AfterFunc(ctx, socket.Close)
		go func() {
			for err == nil || errors.Is(err, unix.ENOBUFS) {
				_, _, err = socket.Receive()
				changed()
			}
		}()
	}
	return &others{changed: changed}
}

func (o *others) close() {
	if o.events != nil {
		o.events.Close()
	}
}

// poll looks for changes of rules, in microseconds. Its first call always finds one.
func (o *others) poll() {
	o.hash.Reset()
	for _, family := range services.Families() {
		for _, table := range tracer.LegacyTableNames(family) {
			iptables.SketchOthers(&o.hash, family, table)
		}
	}
	changed := o.hash.Sum64() != o.legacy
	o.legacy = o.hash.Sum64()

	if o.events != nil {
		lost, _ := o.events.Drain(func(e netfilter.Event) { changed = changed || isOthers(e) })
		changed = changed || lost
	} else if netfilter.Loaded() {
		o.events, _ = netfilter.Subscribe()
		changed = changed || o.events != nil
	}
	if changed {
		o.changed()
	}
}

func isOthers(e netfilter.Event) bool {
	table := e.Table()
	ours := table == nftables.TableName || table == netfilter.TraceTable || strings.HasPrefix(e.Chain(), render.ChainPrefix)
	return e.Kind != unix.NFT_MSG_NEWGEN && !ours
}
