package announce

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/screen"
)

// reportDelay keeps what a start or a fail-over settles by itself out of the problems.
const reportDelay = 3 * time.Second

// View is the announcer's state at one moment. It never changes, and its lists are sorted.
type View struct {
	// Held are the addresses that this node answers for.
	Held []netip.Addr
	// Floating are those that belong to this group of nodes, whichever holds
	// them. The rules answer ping there, and refuse the ports of no service.
	Floating []netip.Addr
	// Addresses has the holder of each address that may be announced.
	Addresses  []FloatingAddress
	Peers      []Peer
	Conditions []conditions.Condition
}

// FloatingAddress is an address that may be announced, as one node sees it.
type FloatingAddress struct {
	Address netip.Addr `json:"address"`
	Holder  string     `json:"holder"` // a node's name; empty for nobody
	// Bound means that it is some node's own address, so that nobody is meant to announce it.
	Bound bool `json:"bound,omitempty"`
	// With route_table, Holder is this node or nobody. Metric is that of its route, and Why
	// says what the node does to have none, or not the best.
	Metric uint32 `json:"metric,omitempty"`
	Why    string `json:"why,omitempty"`
}

// Peer is another node that may hold floating addresses.
type Peer struct {
	Address netip.Addr `json:"address"`
	Name    string     `json:"name"` // its address, until it has been in touch
	Up      bool       `json:"up"`
}

var (
	unannounced  = conditions.Define("floating-unannounced", conditions.LosesTraffic)
	conflict     = conditions.Define("floating-conflict", conditions.LosesTraffic)
	unserved     = conditions.Define("floating-unserved", conditions.LosesTraffic)
	apart        = conditions.Define("floating-apart", conditions.LosesTraffic)
	groupBroken  = conditions.Define("floating-peers", conditions.Exposed)
	peerDown     = conditions.Define("floating-peer-down", conditions.Note)
	notCandidate = conditions.Define("floating-ineligible", conditions.Note)
)

func (v *View) add(code conditions.Code, format string, args ...any) {
	v.Conditions = append(v.Conditions, code.New(format, args...))
}

func (n *node) view(now time.Time) *View {
	v := &View{}
	if len(n.in.Settings.Addresses) == 0 {
		return v
	}
	if !n.self.IsValid() {
		if slices.Contains(n.in.Settings.Peers, n.lastSelf) {
			v.add(unannounced, "this node announces nothing, as it has lost %s, its address in peers under [announce]: "+
				"check its link", n.lastSelf)
		} else {
			v.add(notCandidate, "this node announces nothing, as none of its addresses is in peers under [announce]")
		}
		if n.nonPeer.overdue() {
			v.add(unannounced, "no machine on the LAN answers for %s: "+
				"check peers under [announce], and that stillproxy runs on them", n.nonPeer.addr)
		}
		return v
	}
	failures, err := n.group.failures()
	if err != nil {
		v.add(groupBroken, "%v", err)
	}
	if len(n.in.Uses) > maxAddresses {
		v.add(unannounced, "services use %d floating addresses, and only the lowest %d are announced: "+
			"narrow addresses under [announce]", len(n.in.Uses), maxAddresses)
	}
	announcing, hindered := map[netip.Addr]bool{}, map[string][]netip.Addr{}
	for _, a := range n.sorted {
		n.describe(v, a, now)
		if a.link != nil && len(n.peers) > 0 && min(a.found, a.settled) >= lostGateway && now.Sub(a.doubtedAt) > reportDelay {
			why := n.offer(a).Why
			hindered[why] = append(hindered[why], a.addr)
		}
		if now.Sub(a.rivalSince) > reportDelay {
			announcing[a.rivalPeer()] = true
		}
	}
	for _, addr := range slices.SortedFunc(maps.Keys(n.peers), netip.Addr.Compare) {
		p, failure, port := n.peers[addr], failures[addr], n.in.Settings.Port
		v.Peers = append(v.Peers, Peer{Address: addr, Name: p.name, Up: p.claim != nil})
		hostIsUp := !p.onLAN.IsZero() && now.Sub(p.onLAN) > reportDelay
		switch {
		case p.claim != nil || failure == nil:
		case mentions(failure, "decrypt"):
			v.add(groupBroken, "peer %s has a different key: give every node the same key_file", addr)
		case announcing[addr] || hostIsUp && !mentions(failure, "refused"):
			v.add(groupBroken, "peer %s is on the LAN but does not answer on port %d, so a firewall probably blocks it: "+
				"open TCP and UDP port %[2]d on every node", addr, port)
		case now.Sub(p.missing) > reportDelay:
			v.add(peerDown, "peer %s does not answer: "+
				"it is down, stillproxy is not running there, or a firewall blocks port %d", addr, port)
		}
	}
	for _, index := range slices.Sorted(maps.Keys(n.ears)) {
		// Without a peer that hears more, it may be the witnesses that have gone.
		e := n.ears[index]
		if e.isDeaf() && (n.vouched(e).IsValid() || n.peerCount == 0 && !e.heard.IsZero()) {
			v.add(unannounced, "this node reaches no other machine on the LAN at %s, so clients cannot reach it either: "+
				"check its cable, and its switch port's VLAN", e.link.Name)
		}
	}
	for _, why := range slices.Sorted(maps.Keys(hindered)) {
		v.add(notCandidate, "this node %s, so it leaves %s to any peer that does better", why, screen.Some(hindered[why], 3))
	}
	return v
}

func (n *node) describe(v *View, a *address, now time.Time) {
	shown := FloatingAddress{Address: a.addr, Bound: a.owned}
	if !a.vacant {
		shown.Holder = a.holderName
	} else if p := n.peers[a.rivalPeer()]; p != nil {
		shown.Holder = p.name
	}
	v.Addresses = append(v.Addresses, shown)
	if a.term > 0 {
		v.Held = append(v.Held, a.addr)
	}
	if a.floating {
		v.Floating = append(v.Floating, a.addr)
	}
	// A moment later, it may turn out to be a peer.
	stranger := a.rivalIsStranger() && now.Sub(a.rivalSince) > tick
	switch {
	case a.owned:
		v.add(notCandidate, "%s is not announced, as %v", a.addr, errOwn)
	case a.err != nil && shown.Holder != "":
		v.add(notCandidate, "this node cannot take over %s, as %v", a.addr, a.err)
	case a.err != nil:
		v.add(unannounced, "%s is not announced, as %v", a.addr, a.err)
	case stranger && a.term > 0:
		v.add(conflict, "another machine, %s, also answers for %s, which this node keeps: "+
			"remove the address from that machine", a.rival.mac, a.addr)
	case stranger && shown.Holder == "":
		v.add(conflict, "%s is not announced, as another machine, %s, already uses it: "+
			"remove it there, or give the service a free address", a.addr, a.rival.mac)
	case a == a.bundle.members[0] && now.Sub(a.bundle.wholeAt) > reachMemory+reportDelay:
		v.add(apart, "%s and the addresses that move with it have different holders, so replies miss their node: "+
			"give every peer the same files and release, and check its links", a.addr)
	case now.Sub(a.servedAt) > reportDelay:
		v.add(unserved, "no peer has endpoints for every Local service at %s, and this node has none for %s: "+
			"run them all on one peer, give each its own address, or use the Cluster policy",
			a.addr, screen.Some(slices.Compact(n.in.Uses[a.addr].elsewhere()), 3))
	case a.overdue(now):
		v.add(unannounced, "no node has taken %s: run \"stillproxy status\" on the peers", a.addr)
	}
}
