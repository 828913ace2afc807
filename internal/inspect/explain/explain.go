// Package explain follows the first packet of a connection through the live kernel:
// through our rules and everyone's in iptables, and through the routes before and after
// translation. It changes nothing.
//
// The files only put names to what the rules do. Every outcome comes from the
// kernel, so it holds with the daemon stopped and with invalid files.
package explain

import (
	"net/netip"
	"slices"
	"strings"

	"stillproxy/internal/dataplane"
	"stillproxy/internal/inspect/tracer"
	"stillproxy/services"
)

// Origin says who sends the packet. The zero value is this host.
type Origin struct {
	// Address is the source address; the kernel picks one where it is zero.
	Address netip.Addr
	// PID is a process in whose network namespace the packet starts.
	PID int
}

// Explainer answers for one origin. It is for one goroutine.
type Explainer struct {
	kernel    tracer.Kernel
	in        dataplane.Input
	served    func() *services.Catalog
	host      *tracer.Host
	origin    Origin
	container *tracer.Container // nil unless the origin is another namespace
}

// New looks at the host. served returns the receipt's catalog, or nil. Close the Explainer after use.
func New(kernel tracer.Kernel, in dataplane.Input, served func() *services.Catalog, origin Origin) (*Explainer, error) {
	host, err := dataplane.Survey(in)
	if err != nil {
		return nil, err
	}
	e := &Explainer{kernel: kernel, in: in, served: served, origin: origin, host: tracer.NewHost(host)}
	if origin.PID != 0 {
		e.container, err = tracer.OpenContainer(origin.PID)
	}
	return e, err
}

// Close lets go of the origin's namespace.
func (e *Explainer) Close() {
	if e.container != nil {
		e.container.Close()
	}
}

// walk is the ways that the origin's connections to one target take.
type walk struct {
	tracer.Walk
	host  *tracer.Host
	rules *tracer.Ruleset
	ways  []tracer.Packet
}

func (e *Explainer) follow(target tracer.Target, unbound bool) (w *walk, err error) {
	to := target.To.Addr()
	w = &walk{Walk: tracer.Walk{Target: target, Unbound: unbound}, host: e.host}
	if w.rules, err = e.kernel[services.FamilyOf(to)](); err != nil {
		return nil, err
	}
	if e.container != nil {
		w.Client = e.container.Client(e.host, e.origin.Address, to)
	} else {
		w.Client = e.host.Client(e.origin.Address, to)
		// The route back is no guide to a far client: routers bring it to the LAN that has the address.
		from, lan := e.origin.Address, e.host.LANOf(to, e.in.Settings.Announce)
		if w.Client.Forwarded() && lan != nil && !e.host.IsPod(from) && e.host.ByDefault(e.host.Hop(from)) {
			w.Client = e.host.Arrival(from, lan.Name, to)
		}
	}
	w.ways = w.Follow(e.host, w.rules)
	return w, nil
}

// Explain follows new connections to a target.
func (e *Explainer) Explain(target tracer.Target) (*Flow, error) {
	w, err := e.follow(target, false)
	if err != nil {
		return nil, err
	}
	f, family := e.describe(w), services.FamilyOf(target.To.Addr())
	if slices.ContainsFunc(w.ways, func(p tracer.Packet) bool { return p.Sticky || p.Hashed }) {
		// A probe asks the endpoints of other clients too.
		w, _ = e.follow(target, true)
		f.endpoints = e.describe(w).endpoints
	}
	from := e.origin.Address
	if f.Service != "" && e.container == nil && e.host.IsRemotePod(from) && !e.host.IsLocal(target.To.Addr()) {
		f.warn(otherNode, from.String()+" is a pod of another node, whose rules take its connections first: run this there")
	}
	e.warnOfUnseenRules(f, family, w.rules)
	return f, nil
}

// warnOfUnseenRules warns of tables that also judge the packet, and that were not read.
func (e *Explainer) warnOfUnseenRules(f *Flow, family services.Family, rules *tracer.Ruleset) {
	t := rules.Tables
	warn := func(where string) {
		var names []string
		for _, name := range slices.Concat(t.NFT, t.Native) {
			names = append(names, "nftables table "+name)
		}
		for _, name := range t.Legacy {
			names = append(names, "legacy table "+name)
		}
		if names != nil {
			f.warn(unjudgedRules, "rules "+where+" cannot be judged: "+strings.Join(names, ", "))
		}
	}
	switch {
	case rules.Unread != nil:
		warn("of other programs")
		t = tracer.Tables{}
	case rules.NFT:
		t.NFT = nil
	default:
		t.Legacy = nil
	}
	warn("that this host's iptables does not show")
	if e.container != nil && e.container.Do(func() { t = tracer.ListTables(family) }) == nil {
		warn("inside the container")
	}
}
