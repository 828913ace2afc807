package iptables

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/netfilter"
	"stillproxy/internal/plan"
	"stillproxy/render"
	"stillproxy/services"
)

// Openings is all that iptables holds in nftables mode. An accept in our own table
// does not overrule a drop in iptables, so where INPUT or FORWARD has rules or
// drops by default, service traffic is accepted there too. It removes every other
// chain of ours, and runs no program on a host without iptables rules.
type Openings struct {
	*backend.Engine
	driver *driver
	probe  probe

	tried       bool // to find the programs
	tableFailed bool
	failure     error
	retry       time.Time // after a failure, which may have kept the caller waiting
}

// NewOpenings returns the part of nftables mode that needs iptables.
func NewOpenings(family services.Family, hooks backend.Hooks) *Openings {
	d := &driver{family: family, openingsOnly: true}
	return &Openings{Engine: backend.NewEngine(d, hooks), driver: d, probe: probe{family: family}}
}

// Around writes a change around table, which writes it to our own table: new openings
// go in before that, and old ones go after it. Only table's error is returned, as
// that table may serve well without iptables. Conditions tells of the rest.
func (o *Openings) Around(ctx context.Context, change plan.Delta, verify bool, table func() error) (w backend.Written, _ error) {
	table = sync.OnceValue(table)
	// The rules of iptables mode go only once our table is in, and a failing iptables must not hold it up.
	tableFirst := !o.driver.worked || o.tableFailed
	if !tableFirst || table() == nil {
		o.driver.between = table
		w = o.sync(ctx, change, verify)
	}
	o.tableFailed = table() != nil
	if errors.Is(o.failure, table()) {
		o.failure, o.retry = nil, time.Time{}
	}
	return w, table()
}

func (o *Openings) sync(ctx context.Context, change plan.Delta, verify bool) (w backend.Written) {
	began, sure := time.Now(), true
	if began.Before(o.retry) && !o.Engine.Checking() {
		return w
	}
	if o.driver.tools == nil {
		if !verify && change.From != nil && o.failure == nil {
			return w
		}
		var maybe bool
		maybe, sure = o.probe.inUse()
		o.failure = nil
		if !maybe {
			return w
		}
		o.tried = true
	}
	hadFirewall := o.driver.renderer != nil
	w, o.failure = o.Sync(ctx, change, verify)
	if hadFirewall != (o.driver.renderer != nil) {
		// Openings that come and go with a firewall are no repair.
		w.Repaired = 0
	}
	if !sure && errors.Is(o.failure, exec.ErrNotFound) {
		o.failure = nil
	}
	if o.failure != nil {
		o.retry = time.Now().Add(min(5*time.Since(began), time.Minute))
	}
	return w
}

// Checking implements backend.Backend. While our table fails, no sync would end a check.
func (o *Openings) Checking() bool { return !o.tableFailed && o.Engine.Checking() }

// Drifted implements backend.Backend.
func (o *Openings) Drifted() bool {
	switch {
	case o.failure != nil:
		return time.Now().After(o.retry)
	case o.driver.tools == nil:
		maybe, sure := o.probe.inUse()
		return sure || maybe && !o.tried
	}
	return o.Engine.Drifted()
}

var firewallClosed = conditions.Define("firewall-not-opened", conditions.Stale)

// Conditions implements backend.Backend.
func (o *Openings) Conditions() []conditions.Condition {
	if o.failure == nil {
		return o.Engine.Conditions()
	}
	const format = "this host's iptables rules may block service traffic, as accepts cannot be added to them: %v"
	return []conditions.Condition{firewallClosed.New(format, o.failure)}
}

// Close implements backend.Backend.
func (o *Openings) Close() {
	o.Engine.Close()
	o.probe.close()
}

// probe finds out, without running a program, whether a host uses iptables.
type probe struct {
	family services.Family
	socket netfilter.Socket
}

// inUse reports whether there may be a firewall or chains of ours. sure means that there are rules.
func (p *probe) inUse() (maybe, sure bool) {
	text, _ := os.ReadFile([...]string{"/proc/net/ip_tables_names", "/proc/net/ip6_tables_names"}[p.family])
	legacy := strings.Fields(string(text))
	maybe = slices.Contains(legacy, "filter")
	if maybe && LegacyTableInUse(p.family, "filter") {
		return true, true
	}
	maybe = maybe || slices.Contains(legacy, "nat")
	if !netfilter.Loaded() {
		return maybe, false
	}
	if p.socket.SocketHandle == nil {
		socket, err := netfilter.Open()
		if err != nil {
			return maybe, false
		}
		p.socket = socket
	}
	for chain, table := range map[string]string{"INPUT": "filter", "FORWARD": "filter", "STILL-SERVICES": "nat"} {
		if text, _ := outline(p.socket, p.family, table, chain); text != "" && text != "-P "+chain+" ACCEPT\n" {
			return true, true
		}
	}
	return maybe, false
}

func (p *probe) close() {
	if p.socket.SocketHandle != nil {
		p.socket.Close()
	}
}

// InUse reports whether the filter table has rules, as it does wherever we have any.
func InUse(family services.Family) bool {
	p := probe{family: family}
	defer p.close()
	_, sure := p.inUse()
	return sure
}

// HasFirewall reports whether others' rules or a policy may drop what comes in or passes through.
func (d Dump) HasFirewall() bool {
	filter := d[render.Filter.String()]
	drops := func(rule string) bool { return mayDrop(filter, rule) }
	return slices.ContainsFunc([]string{"INPUT", "FORWARD"}, func(chain string) bool {
		return filter.Policies[chain] == "DROP" || slices.ContainsFunc(filter.Rules(chain), drops)
	})
}
