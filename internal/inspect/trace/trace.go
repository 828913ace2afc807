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
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"stillproxy/internal/netfilter"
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
	return watch(ctx, filter, limit, replyWait, during)
}

// During runs connect, and returns the connections that it made. Where it cannot
// trace, as beside another trace, there are none.
func During(ctx context.Context, filter Filter, limit time.Duration, connect func()) []*Connection {
	// Nobody has asked for this trace, so it must not taint CentOS 7's kernel.
	if netfilter.RunningRelease().Before(4) && !netfilter.Loaded() {
		connect()
		return nil
	}
	once := sync.OnceFunc(connect)
	report, err := watch(ctx, filter, min(limit, MaxDuration), 0, once)
	if once(); err != nil {
		return nil
	}
	return report.Connections
}

// hasEvents reports whether a kernel's nftables gives trace events. Asking the
// kernel would load nf_tables for nothing.
func hasEvents(release netfilter.Release) bool {
	if strings.HasPrefix(string(release), "3.10.0-") {
		return !release.Before(3, 10, 0, 514) // CentOS 7.3
	}
	return !release.Before(4, 5)
}

func watch(ctx context.Context, filter Filter, limit, wait time.Duration, during func()) (*Report, error) {
	if release := netfilter.RunningRelease(); !hasEvents(release) {
		return nil, fmt.Errorf(`cannot trace, as kernel %s is too old to report a packet's way: `+
			`that needs Linux 4.5 or CentOS 7.3. "stillproxy explain --probe" works here`, release)
	}
	events, err := netfilter.SubscribeToTraces()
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
	var over atomic.Bool
	received := make(chan error)
	go func() { received <- follower.receive(events, func(bool) bool { return over.Load() }) }()
	during()
	over.Store(true)
	if err := errors.Join(<-received, finish(table, events, follower, wait)); err != nil {
		return nil, fmt.Errorf("the trace was cut short; did another program remove the table %s? %w", TableName, err)
	}
	rules.wait()
	return newReport(follower, rules, readCounters().since(before), table.skipped()), nil
}

// finish traces no more new connections, waits for replies, and reads the last events.
func finish(t *table, events *netfilter.Events, f *follower, wait time.Duration) error {
	err, began := t.expire(setOpen), time.Now()
	err = errors.Join(err, f.receive(events, func(idle bool) bool { return idle && f.awaited == 0 || time.Since(began) > wait }))
	// Packets that are on their way still pass the checkpoints, or they would look dropped.
	err, began = errors.Join(err, t.expire(setRunning)), time.Now()
	return errors.Join(err, f.receive(events, func(idle bool) bool {
		// Another program's tracing may never fall quiet.
		if !idle && time.Since(began) > 10*time.Second {
			f.lostEvents = true
			return true
		}
		return idle && time.Since(began) > quiet
	}))
}

func (f *follower) receive(events *netfilter.Events, done func(idle bool) bool) error {
	lost, err := events.Receive(func(e netfilter.Event) { f.take(parseEvent(e)) }, done)
	f.lostEvents = f.lostEvents || lost
	return err
}
