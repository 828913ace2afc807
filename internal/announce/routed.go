package announce

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/screen"
	"stillproxy/route"
	"stillproxy/services"
)

// This file announces by routes in a kernel table, which a routing daemon exports.
//
// A node has no peers then, so it cannot tell its own fault from one that all share. It withdraws
// a route only if it can serve nothing at the address. Lesser faults raise the route's metric,
// and leave the comparison to the routers.

// The metrics, from the best. Operators' routing policies may test them.
const (
	withdrawn uint32 = iota
	sound
	behind
	noWayOut
	somePorts
	somePackets
)

var sharedSource = conditions.Define("routed-source", conditions.Note)

// routes is what a node knows of its routes.
type routes struct {
	host *dataplane.Host // the last reading
	has  map[route.Announced]bool
}

func (n *node) routed() bool { return n.in != nil && n.in.Settings.RouteTable != 0 }

// stepRoutes is step under route_table. Without that setting, it removes any routes and returns nil.
func (n *node) stepRoutes(in *Input, now time.Time) *View {
	r, starting, on := &n.routes, n.routes.host == nil, in.Settings.RouteTable != 0
	if in.Host != r.host {
		// It may predate our last write, but that write causes another reading.
		r.host, r.has = in.Host, maps.Clone(in.Host.Announced)
	}
	if on != n.routed() {
		n.configure(&Input{}, now)
		n.lan.answerFor(nil, nil)
		n.linksStale = true
	}
	switch {
	case !on && len(r.has) > 0:
		_ = r.host.Announce(r.has, nil) // The next step tries again.
		return nil
	case !on:
		return nil
	case r.host == nil:
		// With no valid source, the kernel is left as it is.
		n.in = in
		return &View{Floating: n.saved.Floating}
	}
	n.configureRoutes(in, starting, now)
	n.judge(nil, n.lan.news().connected, now)

	v, want := &View{}, map[route.Announced]bool{}
	for _, shown := range n.rateAll(in, now) {
		if shown.Metric != withdrawn {
			want[route.Announced{Address: shown.Address, Table: in.Settings.RouteTable, Metric: shown.Metric}] = true
		}
		v.Addresses = append(v.Addresses, shown)
	}
	if err := r.host.Announce(r.has, want); err != nil {
		v.add(unannounced, "%v", err)
	}
	n.describeRoutes(v, in, now)
	return v
}

// configureRoutes prepares for judge, which is to see each address alone, and only the ports that have endpoints.
func (n *node) configureRoutes(in *Input, starting bool, now time.Time) {
	n.in = new(*in)
	n.in.Uses = map[netip.Addr]Use{}
	was, held := n.addresses, n.routes.addresses()
	n.addresses, n.sorted = map[netip.Addr]*address{}, nil
	for _, addr := range slices.SortedFunc(maps.Keys(in.Uses), netip.Addr.Compare) {
		a, use := was[addr], in.Uses[addr]
		if a == nil {
			a = &address{addr: addr, bundle: &bundle{held: held[addr]}}
			if starting && !held[addr] && services.InSorted(n.saved.Floating, addr) {
				// The last run had withdrawn it, and the reason takes a moment to find again.
				a.settled, a.settledAt, a.doubtedAt = deaf, now, now
			}
		}
		use.ports = slices.DeleteFunc(slices.Clone(use.ports), func(p port) bool { return len(p.sample) == 0 })
		n.in.Uses[addr], n.addresses[addr], n.sorted = use, a, append(n.sorted, a)
	}
}

func (r *routes) addresses() map[netip.Addr]bool {
	all := map[netip.Addr]bool{}
	for a := range r.has {
		all[a.Address] = true
	}
	return all
}

// rateAll gives each address its metric. A source address or a gateway has the best of those that it moves with.
func (n *node) rateAll(in *Input, now time.Time) (list []FloatingAddress) {
	best := map[netip.Addr]FloatingAddress{}
	for _, a := range n.sorted {
		shown, use := FloatingAddress{Address: a.addr}, in.Uses[a.addr]
		shown.Metric, shown.Why = n.rate(a, use, now)
		other, found := best[use.with]
		better := !found || other.Metric == withdrawn || shown.Metric != withdrawn && shown.Metric < other.Metric
		if better && use.with.IsValid() && len(use.ports) > 0 {
			best[use.with] = shown
		}
		list = append(list, shown)
	}
	for i, shown := range list {
		use := in.Uses[shown.Address]
		if leader, found := best[use.with]; found && len(use.ports) == 0 && shown.Metric != withdrawn {
			list[i].Metric, list[i].Why = leader.Metric, leader.Why
		}
	}
	return list
}

const unreachable = "reaches no healthy endpoint"

// rate returns an address's metric, and why that is not the best.
func (n *node) rate(a *address, use Use, now time.Time) (metric uint32, why string) {
	ruled, damaged := false, false
	for _, rules := range n.in.Rules {
		if rules.Family == services.FamilyOf(a.addr) {
			ruled, damaged = services.InSorted(rules.Host.Floating, a.addr), rules.Damaged
		}
	}
	served, lost := len(n.in.Uses[a.addr].ports), int(a.settled%blocked/lostPort)
	switch {
	case n.leaving:
		return withdrawn, "is shutting down"
	case n.in.Maintenance:
		return withdrawn, "is in maintenance"
	case damaged, !ruled && !a.bundle.held:
		return withdrawn, "does not have the rules for it"
	case a.settled >= deaf:
		return withdrawn, "is starting"
	case a.settled >= blocked && use.Shut:
		return withdrawn, "drops its clients' packets"
	case served == 0 && len(use.ports) > 0:
		return withdrawn, "has no usable endpoint"
	case served > 0 && lost >= served && a.silent && now.Sub(a.suspectedAt) > dropMemory:
		// A firewall may stop the probes alone, and on every node.
		return somePackets, "gets no answer to its own probes"
	case served > 0 && lost >= served:
		return withdrawn, unreachable
	case a.settled >= blocked, now.Sub(a.droppedAt) < dropMemory:
		return somePackets, "drops some of its clients' packets"
	case a.severed && lost > 0, len(use.elsewhere()) > 0:
		// Not for endpoints that are merely dead. Each node would notice at another time, and
		// the routers would move the connections of the sound ports back and forth.
		return somePorts, "cannot serve some ports"
	case a.settled&lostGateway != 0:
		return noWayOut, "has lost its default route"
	case n.in.Failing:
		return behind, "is failing"
	}
	return sound, ""
}

// describeRoutes completes a view with what the kernel has taken.
func (n *node) describeRoutes(v *View, in *Input, now time.Time) {
	held, hindered := n.routes.addresses(), map[string][]netip.Addr{}
	var sources []netip.Addr
	for i, a := range n.sorted {
		shown := &v.Addresses[i]
		v.Floating = append(v.Floating, a.addr)
		if held[a.addr] {
			if !a.bundle.held {
				n.Moved(Move{now, a.addr, "", in.Node, "its route was added"})
			}
			a.term, a.holderName = 1, in.Node
			shown.Holder, v.Held = in.Node, append(v.Held, a.addr)
		} else {
			shown.Metric, shown.Why = withdrawn, cmp.Or(shown.Why, "cannot write the route")
			n.release(a, "its route was withdrawn, as this node "+shown.Why, now)
		}
		a.bundle.held = held[a.addr]
		if shown.Metric > sound || shown.Why == unreachable {
			hindered[shown.Why] = append(hindered[shown.Why], a.addr)
		}
		if in.Uses[a.addr].source {
			sources = append(sources, a.addr)
		}
	}
	for _, why := range slices.Sorted(maps.Keys(hindered)) {
		if some := screen.Some(hindered[why], 3); why == unreachable {
			v.add(unannounced, "this node has withdrawn its route for %s, as it %s: check the endpoints, and the way to them", some, why)
		} else {
			v.add(notCandidate, "this node %s, so its route for %s has a higher metric", why, some)
		}
	}
	if len(sources) > 0 {
		v.add(sharedSource, "replies to the source address %s are lost if routers send them to another node that routes it: "+
			"have them prefer one node, or give each node source addresses of its own", screen.Some(sources, 3))
	}
}
