package announce

import (
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"stillproxy/internal/config"
	"stillproxy/services"
)

// tie makes one bundle of the addresses.
func (h *host) tie(addrs ...netip.Addr) {
	in := *h.input
	in.Uses = maps.Clone(in.Uses)
	for _, addr := range addrs {
		use := in.Uses[addr]
		use.with = addrs[0]
		in.Uses[addr] = use
	}
	h.input = &in
}

func TestGroupsThatShareAnAddressMerge(t *testing.T) {
	addr := func(n int) netip.Addr { return nth(1, n) }
	serve := func(name string, at netip.Addr, pool ...netip.Addr) *services.Service {
		return &services.Service{
			Name: services.Name{Namespace: "default", Name: name}, ExternalIPs: []netip.Addr{at},
			Ports: []services.Port{{Port: 80}}, SourceAddress: services.SourceAddress{Pool: pool},
		}
	}
	catalog := services.NewCatalog([]*services.Service{
		serve("a", addr(5), addr(6), nth(9, 9)), serve("b", addr(4), addr(6)), serve("c", addr(7), nth(9, 9)),
	}, services.Cluster{})
	settings := config.Announce{
		Addresses: []netip.Prefix{netip.MustParsePrefix("10.0.1.0/24")},
		Together:  [][]netip.Addr{{addr(3), addr(2)}, {addr(5), addr(3)}, {addr(8), addr(9)}},
	}
	got := map[netip.Addr]netip.Addr{}
	for at, use := range new(Users).Uses(settings, catalog, nil, nil) {
		got[at] = use.with
	}
	want := map[netip.Addr]netip.Addr{addr(7): {}}
	for n := 2; n <= 6; n++ {
		want[addr(n)] = addr(2)
	}
	if !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestNewGroupsAreSharedOutWhole(t *testing.T) {
	simulate(t, 2, 4, func(s *simulation) {
		for _, h := range s.hosts {
			h.tie(s.addrs[0], s.addrs[1])
			h.tie(s.addrs[2], s.addrs[3])
			h.running = true
		}
		s.run(8 * time.Second)
		s.hosts[0].holds(s.addrs[:2]...)
		s.hosts[1].holds(s.addrs[2:]...)
		s.moved(1)
	})
}

func TestAReloadCollectsAGroupEvenIfOneNodeHasIt(t *testing.T) {
	for _, old := range []bool{false, true} {
		simulate(t, 2, 2, func(s *simulation) {
			a, b := s.hosts[0], s.hosts[1]
			a.running, b.running, a.old = true, true, old
			s.run(10 * time.Second)
			a.holds(s.addrs[0])
			b.tie(s.addrs...)
			s.run(10 * time.Second)
			if holder := map[bool]*host{false: a, true: b}[old]; len(holder.held) != 2 || len(a.held)+len(b.held) != 2 {
				t.Errorf("beside an older node %t: they hold %v and %v", old, a.view.Held, b.view.Held)
			}
		})
	}
}

func TestANewMemberJoinsTheHolderThoughItsFileComesLast(t *testing.T) {
	simulate(t, 2, 2, func(s *simulation) {
		other, holder := s.hosts[0], s.hosts[1]
		for _, h := range []*host{holder, other} {
			h.serve(s.addrs[1:])
			h.running = true
			s.run(6 * time.Second)
		}
		for _, h := range s.hosts {
			h.serve(s.addrs)
			h.tie(s.addrs...)
			s.run(time.Second)
		}
		s.run(10 * time.Second)
		holder.holds(s.addrs...)
		if len(other.firsts) > 0 {
			t.Errorf("the other node announced %v", other.firsts)
		}
	})
}

func TestAMemberThatNoNodeCanHoldStopsNoOther(t *testing.T) {
	simulate(t, 2, 1, func(s *simulation) {
		a, b := s.hosts[0], s.hosts[1]
		for _, h := range s.hosts {
			h.tie(s.addrs[0], netip.MustParseAddr("192.0.2.1"))
			h.running = true
			s.run(6 * time.Second)
		}
		a.holds(s.addrs...)
		if len(a.view.Conditions) != 1 || a.view.Conditions[0].Code != unannounced {
			t.Errorf("got %v", a.view.Conditions)
		}
		a.stop()
		s.run(3 * time.Second)
		b.holds(s.addrs...)
	})
}

func TestAGroupWithTwoHoldersIsAProblem(t *testing.T) {
	simulate(t, 2, 2, func(s *simulation) {
		a, b := s.hosts[0], s.hosts[1]
		a.tie(s.addrs...)
		a.input.Maintenance = true
		b.serve(s.addrs[:1])
		a.running, b.running = true, true
		s.run(20 * time.Second)
		if len(a.view.Conditions) != 1 || a.view.Conditions[0].Code != apart {
			t.Errorf("got %v", a.view.Conditions)
		}
	})
}

func TestFromAnyStateAGroupEndsUpWithOneNode(t *testing.T) {
	for seed := range uint64(2000) {
		r := rand.New(rand.NewPCG(seed, 1))
		claims, size := make([]*claim, 1+r.IntN(4)), 2+r.IntN(3)
		for i := range claims {
			c := &claim{Node: nth(0, i+1), Judges: true, Offers: map[netip.Addr]offer{}}
			for first := 0; first < 3*size; first += size {
				found := []faults{0, 0, unwilling, lostPort}[r.IntN(4)]
				for a := first; a < first+size; a++ {
					c.Offers[nth(1, a)] = offer{Fitness: fit, Faults: found, With: nth(1, first), Term: r.Uint32N(8) / 6}
				}
			}
			claims[i] = c
		}
		for range 5 {
			for _, c := range claims {
				for addr, o := range assign(claims) {
					mine := c.Offers[addr]
					if o.next == c {
						mine.Term = 1 + slices.MaxFunc(claims, func(a, b *claim) int {
							return int(a.Offers[addr].Term) - int(b.Offers[addr].Term)
						}).Offers[addr].Term
					} else if o.holder != c {
						mine.Term = 0
					}
					c.Offers[addr] = mine
				}
			}
		}
		outcomes := assign(claims)
		for addr, o := range outcomes {
			if o.holder == nil || o.next != nil || o.holder != outcomes[o.holder.Offers[addr].With].holder {
				t.Fatalf("seed %d: %s is not settled with its group: %+v", seed, addr, o)
			}
		}
	}
}

func TestAGroupIsTakenAtOnce(t *testing.T) {
	gateway := netip.MustParseAddr("10.70.0.100")
	for _, silent := range [][]netip.Addr{nil, {netip.MustParseAddr("10.70.0.9")}} {
		simulate(t, 2, 3, func(s *simulation) {
			h, all := s.hosts[0], append(s.addrs, gateway)
			servers := *h.links.Links[0]
			servers.Index, servers.Name = 2, "eth1"
			servers.AllAddresses = []netip.Prefix{netip.MustParsePrefix("10.70.0.1/24")}
			h.links.Links = append(h.links.Links, &servers)
			h.serve(all)
			h.tie(all...)
			h.running, h.known = true, silent
			s.run(20 * time.Second)
			h.holds(all...)
			times := slices.SortedFunc(maps.Values(h.firsts), time.Time.Compare)
			if spread := times[len(times)-1].Sub(times[0]); spread > 2*tick {
				t.Errorf("with the silent neighbours %v, the last member came %v after the first", silent, spread)
			}
		})
	}
}
