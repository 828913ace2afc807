package announce

import (
	"cmp"
	"maps"
	"math"
	"net/netip"
	"slices"
	"time"
)

// claim is what a node tells its peers. Nodes of different versions exchange
// it as JSON, so fields may only be added.
type claim struct {
	Node netip.Addr `json:"node"` // its entry in peers
	Name string     `json:"name"`
	MACs []string   `json:"macs"`
	// Serial orders the claims of one Run of the daemon.
	Run    uint32 `json:"run"`
	Serial uint64 `json:"serial"`
	// Reach is the least that the node could lately see: zero for nothing at
	// all, else one more than the number of its peers.
	Reach int `json:"reach"`
	// Pause is how much longer to wait for a daemon that stopped cleanly.
	Pause time.Duration `json:"pause,omitempty"`
	// Why says what makes the whole node unfit, such as "is in maintenance".
	Why    string               `json:"why,omitempty"`
	Offers map[netip.Addr]offer `json:"offers"`
	// Judges means that the offers have Faults and With. Those of older versions have only Fitness.
	Judges bool `json:"judges,omitempty"`
	// Own are the node's addresses on the LAN. Witnesses are the machines that it asks there, and whether each answers.
	Own       []netip.Addr        `json:"own,omitempty"`
	Witnesses map[netip.Addr]bool `json:"witnesses,omitempty"`
}

// offer is a node's position on an address that one of its services uses.
type offer struct {
	Fitness fitness `json:"f"`
	// Term counts the address's holders. It is zero unless the node holds it.
	Term   uint32 `json:"t,omitempty"`
	Faults faults `json:"faults,omitempty"`
	Why    string `json:"why,omitempty"`
	// Found is what a holder has found wrong, before that has settled. It makes the others probe.
	Found faults `json:"found,omitempty"`
	// With is the lowest of the addresses that must have the same holder, if any must.
	With netip.Addr `json:"with,omitzero"`
}

type fitness uint8

const (
	leaving fitness = iota // the host is shutting down
	unfit                  // it holds the address only if no node is fit
	fit
	bound // the address is the host's own, so nobody announces it
)

// outcome is what the rule says of one address. Either node may be nil.
type outcome struct {
	holder *claim // of those that hold it, the one that may go on
	next   *claim // the one that should take it now
	owner  *claim // the one whose own address it is
	// collects means that next is no fitter than the holder, but is to have the rest of the bundle.
	collects bool
}

// assign is the rule that every node applies to the claims that it knows.
// An address stays with its holder until a fitter node has taken it. Otherwise
// it goes to the fittest node, and among those to the one that has the fewest.
func assign(claims []*claim) map[netip.Addr]outcome {
	claims = slices.SortedFunc(slices.Values(claims), func(a, b *claim) int { return a.Node.Compare(b.Node) })
	// All must apply the same rule, so one older node makes all go by Fitness.
	rank := offer.byFaults
	mixed := slices.ContainsFunc(claims, func(c *claim) bool { return !c.Judges })
	if mixed {
		rank = offer.byFitness
	}
	outcomes := map[netip.Addr]outcome{}
	for _, c := range claims {
		for addr, offer := range c.Offers {
			o := outcomes[addr]
			switch {
			case offer.Fitness == bound:
				o = outcome{owner: c}
			case offer.Term > 0 && o.owner == nil && (o.holder == nil || c.beats(o.holder, addr, rank)):
				o.holder = c
			}
			outcomes[addr] = o
		}
	}
	load := map[*claim]int{}
	for _, o := range outcomes {
		load[o.holder]++
	}
	sets, members := bundlesIn(claims)
	leaders := map[netip.Addr]*claim{}
	// In this order, one node taking its share leaves the others' shares as they were.
	for _, addr := range slices.SortedFunc(maps.Keys(outcomes), netip.Addr.Compare) {
		o, best := outcomes[addr], 0
		if o.holder != nil {
			best = rank(o.holder.Offers[addr])
		}
		for _, c := range claims {
			f := rank(c.Offers[addr])
			if o.owner == nil && c.Pause == 0 && (f > best || f == best && o.next != nil && load[c] < load[o.next]) {
				o.next, best = c, f
			}
		}
		key := sets.lowest(addr)
		if key.IsValid() && leaders[key] == nil {
			leaders[key] = leader(claims, members[key], outcomes, rank, load)
		}
		// An older node knows no bundles. Beside one, each address first goes where that expects it to.
		if !mixed || o.holder != nil && o.next == nil {
			o.follow(leaders[key], addr, rank)
		}
		if !o.collects {
			load[o.next]++
		}
		outcomes[addr] = o
	}
	return outcomes
}

// byFitness and byFaults rank offers. The higher is the better, and zero takes nothing.
func (o offer) byFitness() int { return int(o.Fitness) }

func (o offer) byFaults() int {
	if o.Fitness == leaving {
		return 0
	}
	return math.MaxInt32 - int(o.Faults)
}

// beats settles a double claim. The side of a split that saw more has the
// clients. Between equals, clients followed the later announcement.
func (c *claim) beats(other *claim, addr netip.Addr, rank func(offer) int) bool {
	if running := c.Pause == 0; running != (other.Pause == 0) {
		return running
	}
	mine, theirs := c.Offers[addr], other.Offers[addr]
	return cmp.Or(
		cmp.Compare(rank(mine), rank(theirs)),
		cmp.Compare(c.Reach, other.Reach),
		cmp.Compare(mine.Term, theirs.Term),
		other.Node.Compare(c.Node),
	) > 0
}
