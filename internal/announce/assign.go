package announce

import (
	"cmp"
	"maps"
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
}

// offer is a node's position on an address that one of its services uses.
type offer struct {
	Fitness fitness `json:"f"`
	// Term counts the address's holders. It is zero unless the node holds it.
	Term uint32 `json:"t,omitempty"`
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
}

// assign is the rule that every node applies to the claims that it knows.
// An address stays with its holder until a fitter node has taken it. Otherwise
// it goes to the fittest node, and among those to the one that has the fewest.
func assign(claims []*claim) map[netip.Addr]outcome {
	claims = slices.SortedFunc(slices.Values(claims), func(a, b *claim) int { return a.Node.Compare(b.Node) })
	outcomes := map[netip.Addr]outcome{}
	for _, c := range claims {
		for addr, offer := range c.Offers {
			o := outcomes[addr]
			switch {
			case offer.Fitness == bound:
				o = outcome{owner: c}
			case offer.Term > 0 && o.owner == nil && (o.holder == nil || c.beats(o.holder, addr)):
				o.holder = c
			}
			outcomes[addr] = o
		}
	}
	load := map[*claim]int{}
	for _, o := range outcomes {
		load[o.holder]++
	}
	// In this order, one node taking its share leaves the others' shares as they were.
	for _, addr := range slices.SortedFunc(maps.Keys(outcomes), netip.Addr.Compare) {
		o, best := outcomes[addr], leaving
		if o.holder != nil {
			best = o.holder.Offers[addr].Fitness
		}
		for _, c := range claims {
			f := c.Offers[addr].Fitness
			if o.owner == nil && c.Pause == 0 && (f > best || f == best && o.next != nil && load[c] < load[o.next]) {
				o.next, best = c, f
			}
		}
		load[o.next]++
		outcomes[addr] = o
	}
	return outcomes
}

// beats settles a double claim. The side of a split that saw more has the
// clients. Between equals, clients followed the later announcement.
func (c *claim) beats(other *claim, addr netip.Addr) bool {
	if running := c.Pause == 0; running != (other.Pause == 0) {
		return running
	}
	mine, theirs := c.Offers[addr], other.Offers[addr]
	return cmp.Or(
		cmp.Compare(mine.Fitness, theirs.Fitness),
		cmp.Compare(c.Reach, other.Reach),
		cmp.Compare(mine.Term, theirs.Term),
		other.Node.Compare(c.Node),
	) > 0
}
