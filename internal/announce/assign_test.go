package announce

import (
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"
)

func nth(subnet, n int) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, byte(subnet), byte(n)}) }

func randomClaims(r *rand.Rand) []*claim {
	claims, addresses := make([]*claim, 1+r.IntN(6)), 1+r.IntN(12)
	for i := range claims {
		c := &claim{Node: nth(0, i+1), Reach: r.IntN(3), Offers: map[netip.Addr]offer{}}
		if r.IntN(8) == 0 {
			c.Pause = time.Second
		}
		for a := range addresses {
			o := offer{Fitness: []fitness{leaving, unfit, fit, fit, fit, fit}[r.IntN(6)]}
			if r.IntN(4) == 0 {
				o.Term = 1 + r.Uint32N(3)
			}
			if r.IntN(60) == 0 {
				o = offer{Fitness: bound}
			}
			if r.IntN(5) > 0 {
				c.Offers[nth(1, a)] = o
			}
		}
		claims[i] = c
	}
	return claims
}

// act has one node do what the rule tells it, and reports whether that was anything.
func act(c *claim, claims []*claim) (changed bool) {
	for addr, o := range assign(claims) {
		switch mine := c.Offers[addr]; {
		case o.next == c:
			c.Offers[addr], changed = offer{Fitness: mine.Fitness, Term: 10}, true
		case o.holder != c && mine.Term > 0:
			c.Offers[addr], changed = offer{Fitness: mine.Fitness}, true
		}
	}
	return changed
}

func TestFromAnyStateOneOfTheFittestNodesEndsUpWithEachAddress(t *testing.T) {
	for seed := range uint64(2000) {
		r := rand.New(rand.NewPCG(seed, 0))
		claims := randomClaims(r)
		running := slices.DeleteFunc(slices.Clone(claims), func(c *claim) bool { return c.Pause > 0 })
		before, was := assign(claims), map[netip.Addr]fitness{}
		r.Shuffle(len(claims), func(i, j int) { claims[i], claims[j] = claims[j], claims[i] })
		if !maps.Equal(before, assign(claims)) {
			t.Fatalf("seed %d: the outcome depends on the order of the claims", seed)
		}
		for addr, o := range before {
			if o.holder != nil {
				was[addr] = o.holder.Offers[addr].Fitness
			}
		}
		for round, changed := 0, true; changed; round++ {
			if round > 3 {
				t.Fatalf("seed %d: the nodes do not settle", seed)
			}
			changed = false
			for _, i := range r.Perm(len(running)) {
				changed = act(running[i], claims) || changed
			}
		}
		for addr, o := range assign(claims) {
			best, holders := leaving, 0
			for _, c := range running {
				if best = max(best, c.Offers[addr].Fitness); c.Offers[addr].Term > 0 {
					holders++
				}
			}
			first := before[addr]
			switch {
			case holders > 1, o.owner != nil && holders > 0:
				t.Fatalf("seed %d: %d nodes hold %s", seed, holders, addr)
			case o.owner != nil:
			case best > leaving && (o.holder == nil || o.holder.Offers[addr].Fitness < best):
				t.Fatalf("seed %d: %s is not with one of the fittest nodes", seed, addr)
			case first.holder != nil && was[addr] >= best && o.holder != first.holder:
				t.Fatalf("seed %d: %s left a holder that was as fit as any", seed, addr)
			}
		}
	}
}

func TestFreeAddressesSpreadEvenlyWhicheverNodeActsFirst(t *testing.T) {
	for seed := range uint64(300) {
		r := rand.New(rand.NewPCG(seed, 1))
		claims, addresses := make([]*claim, 1+r.IntN(16)), r.Perm(200)[:1+r.IntN(40)]
		for i := range claims {
			claims[i] = &claim{Node: nth(0, i+1), Offers: map[netip.Addr]offer{}}
			for _, a := range addresses {
				claims[i].Offers[nth(1, a)] = offer{Fitness: fit}
			}
		}
		planned, load := assign(claims), map[*claim]int{}
		for _, i := range r.Perm(len(claims)) {
			act(claims[i], claims)
		}
		for addr, o := range assign(claims) {
			if load[o.holder]++; o.holder != planned[addr].next || load[o.holder] > (len(addresses)+len(claims)-1)/len(claims) {
				t.Fatalf("seed %d: %s went to %v, which has %d of %d", seed, addr, o.holder, load[o.holder], len(addresses))
			}
		}
	}
}

func TestANodeInMaintenanceHandsOverAndIsTheLastResort(t *testing.T) {
	addr := nth(1, 1)
	claimOf := func(n int, in Input, term uint32) *claim {
		in.Uses = map[netip.Addr]Use{addr: {}}
		one := &node{self: nth(0, n), in: &in, sorted: []*address{{addr: addr, link: &link{}, term: term}}}
		one.configureBundles(time.Time{})
		return one.claim()
	}
	holder, other := claimOf(1, Input{Maintenance: true}, 1), claimOf(2, Input{}, 0)
	if o := assign([]*claim{holder, other})[addr]; o.holder != holder || o.next != other {
		t.Errorf("it does not hold on until the other has taken over: %+v", o)
	}
	if o := assign([]*claim{holder, claimOf(2, Input{Failing: true}, 0)})[addr]; o.next != nil {
		t.Errorf("it hands over to a failing node: %+v", o)
	}
	if alone := claimOf(1, Input{Maintenance: true}, 0); assign([]*claim{alone})[addr].next != alone {
		t.Error("nobody takes the address")
	}
}

func TestDoubleClaims(t *testing.T) {
	addr := nth(1, 1)
	holder := func(f fitness, reach int, term uint32) claim {
		return claim{Reach: reach, Offers: map[netip.Addr]offer{addr: {Fitness: f, Term: term}}}
	}
	stopped := holder(fit, 3, 9)
	stopped.Pause = time.Second
	for name, c := range map[string][2]claim{
		"a running node beats a stopped one":     {holder(unfit, 0, 1), stopped},
		"a fit node beats an unfit one":          {holder(fit, 0, 1), holder(unfit, 3, 2)},
		"a node that was cut off alone gives in": {holder(fit, 1, 1), holder(fit, 0, 2)},
		"between equals the later holder stays":  {holder(fit, 1, 2), holder(fit, 1, 1)},
	} {
		for first := range 2 {
			c[first].Node, c[1-first].Node = nth(0, 1), nth(0, 2)
			if assign([]*claim{&c[0], &c[1]})[addr].holder != &c[0] {
				t.Errorf("not so: %s", name)
			}
		}
	}
}
