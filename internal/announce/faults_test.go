package announce

import (
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"
	"time"
)

var router = netip.MustParseAddr("10.0.0.254")

// addRouter gives the LAN a machine that only the last host knows, as only a holder has traffic.
func (s *simulation) addRouter() {
	s.strangers[router] = true
	s.hosts[len(s.hosts)-1].known = []netip.Addr{router}
	s.run(5 * time.Second)
}

func (h *host) change(edit func(*Use)) {
	for addr, use := range h.input.Uses {
		edit(&use)
		h.input.Uses[addr] = use
	}
}

func (h *host) loseRoute(lost bool) {
	h.unreachable = lost
	h.change(func(u *Use) {
		u.ports[0].sample[0].routeLost, u.doubts = lost, 0
		if lost {
			u.doubts = 1
		}
	})
}

func (s *simulation) moved(want int) {
	s.t.Helper()
	for _, h := range s.hosts {
		if len(h.moves) != want*len(s.addrs) {
			s.t.Fatalf("%s saw the moves %v, want %d of each address", h.ip, h.moves, want)
		}
	}
}

// eachFault runs a test with each way to break and repair a host.
func eachFault(t *testing.T, test func(s *simulation, holder, other *host, why string, set func(*host, bool))) {
	for _, f := range []struct {
		why string
		set func(*host, bool)
	}{
		{"cannot reach the endpoints", (*host).loseRoute},
		{"cannot reach the endpoints", func(h *host, on bool) { // Only a holder has traffic to show it.
			h.unreachable = on
			for addr := range h.held {
				h.suspects.Store(addr, true)
			}
		}},
		{"has lost its default route", func(h *host, on bool) { h.input.Gateways[0].works = !on }},
		{"drops its clients' packets", func(h *host, on bool) { h.change(func(u *Use) { u.Blocked = on }) }},
		{"does not hear its LAN", func(h *host, on bool) { h.wrongVLAN = on }},
	} {
		t.Run(f.why, func(t *testing.T) {
			withPair(t, func(s *simulation, holder, other *host) {
				s.addRouter()
				test(s, holder, other, f.why, f.set)
				// The announcements of addresses that come back are among them.
				if peak := max(holder.peak(), other.peak()); peak > 6+len(s.addrs) {
					s.t.Errorf("%d frames in a second", peak)
				}
			})
		})
	}
}

func TestAHolderThatCannotServeHandsOverOnce(t *testing.T) {
	eachFault(t, func(s *simulation, holder, other *host, why string, set func(*host, bool)) {
		set(holder, true)
		s.run(4 * time.Second)
		other.holds(s.addrs...)
		if got := other.moves[0].Reason; !strings.HasSuffix(got, why) {
			s.t.Errorf("moved because %s", got)
		}
		set(holder, true) // as a standby now
		other.input.Maintenance = true
		s.run(time.Minute)
		s.moved(1)

		set(holder, false)
		s.run(10 * time.Second)
		holder.holds(s.addrs...)
		holder.reports()
	})
}

func TestAFaultThatAllShareMovesNothing(t *testing.T) {
	eachFault(t, func(s *simulation, holder, other *host, why string, set func(*host, bool)) {
		// It reaches the holder first, and leaves it last. A standby's probe would see through that.
		skew := time.Second
		if why == "cannot reach the endpoints" {
			skew = 0
		}
		for range 3 {
			set(holder, true)
			s.run(skew)
			set(other, true)
			s.run(20 * time.Second)
			set(other, false)
			s.run(time.Second)
			set(holder, false)
			s.run(20 * time.Second)
		}
		s.moved(0)
	})
}

func TestAFaultThatAllShareDoesNotStopAHandOverOrATakeOver(t *testing.T) {
	eachFault(t, func(s *simulation, holder, other *host, why string, set func(*host, bool)) {
		set(holder, true)
		set(other, true)
		s.run(10 * time.Second)
		holder.input.Maintenance = true
		s.run(time.Second)
		other.holds(s.addrs...)
		if why != "does not hear its LAN" {
			other.stop()
			other.unplugged = true
			s.run(5 * time.Second)
			holder.holds(s.addrs...)
		}
	})
}

func TestSoundEndpointsAreNotProbed(t *testing.T) {
	withPair(t, func(s *simulation, holder, other *host) {
		holder.change(func(u *Use) { u.doubts = 1 })
		s.run(time.Minute)
		if holder.connects != 1 || other.connects != 0 {
			s.t.Errorf("%d and %d probes for one doubt", holder.connects, other.connects)
		}
	})
}

func TestDropsThatOnlyTrafficShowsAreNotPassedBack(t *testing.T) {
	withPair(t, func(s *simulation, _, other *host) {
		for range 1000 {
			for _, h := range s.hosts {
				h.change(func(u *Use) { u.Dropping = len(h.held) > 0 })
			}
			s.run(time.Second)
		}
		other.holds(s.addrs...)
		s.moved(1)
	})
}

func TestAHolderThatLosesItsPeersWithItsEndpoints(t *testing.T) {
	for _, suppress := range []bool{false, true} {
		for _, shared := range []bool{false, true} {
			withPair(t, func(s *simulation, holder, other *host) {
				s.gossip, s.mayOverlap, s.suppress = false, true, suppress
				holder.loseRoute(true)
				other.loseRoute(shared)
				s.run(time.Minute)
				if shared {
					holder.holds(s.addrs...)
					s.moved(0)
					return
				}
				holder.holds()
				other.holds(s.addrs...)
				if len(other.moves) != len(s.addrs) {
					s.t.Errorf("got the moves %v", other.moves)
				}
			})
		}
	}
}

func TestAStandbyThatHearsBadlyTakesNothing(t *testing.T) {
	for _, loss := range []float64{0.6, 1} {
		for seed := range uint64(20) {
			withPair(t, func(s *simulation, holder, other *host) {
				s.addRouter()
				s.random, s.gossip, other.loss = rand.New(rand.NewPCG(seed, 0)), false, loss
				s.run(40 * time.Second)
				s.moved(0)
				other.loss = 0
				holder.stop()
				s.run(10 * time.Second)
				other.holds(s.addrs...)
			})
		}
	}
}

func TestATakeOverOutlivesTheWitness(t *testing.T) {
	withPair(t, func(s *simulation, holder, other *host) {
		s.addRouter()
		clear(s.strangers)
		holder.stop()
		s.run(20 * time.Second)
		client := router.Prev()
		s.strangers[client] = true
		other.hear(client, sighting{strangerMAC, true}) // It asks for the address.
		s.run(5 * time.Second)
		other.holds(s.addrs...)
	})
}

func TestLocalServicesOnDifferentNodesAreAProblem(t *testing.T) {
	withPair(t, func(s *simulation, holder, other *host) {
		holder.change(func(u *Use) { u.ports = []port{{}, {elsewhere: true}} })
		other.change(func(u *Use) { u.ports = []port{{elsewhere: true}, {}} })
		s.run(reportDelay / 2)
		holder.reports()
		s.run(time.Minute)
		holder.reports(unserved)
		other.reports(unserved)
		s.moved(0)

		other.change(func(u *Use) { u.ports[0].elsewhere = false })
		s.run(time.Second)
		other.holds(s.addrs...)
		holder.reports()
		other.reports()
	})
}

func TestBesideAnOlderPeerOnlyAGraveFaultMoves(t *testing.T) {
	withPair(t, func(s *simulation, holder, other *host) {
		other.old = true
		holder.input.Gateways, holder.hadGateway = [2]Gateway{}, [2]bool{}
		other.input.Gateways, other.hadGateway = [2]Gateway{}, [2]bool{}
		s.run(10 * time.Second)
		if got := other.group.heard[holder.ip].Offers[s.addrs[0]]; got.Fitness != fit {
			s.t.Errorf("a node that never had a default route offers %v", got)
		}
		holder.loseRoute(true)
		s.run(4 * time.Second)
		if got := other.group.heard[holder.ip].Offers[s.addrs[0]]; got.Fitness != unfit {
			s.t.Errorf("a node without its endpoints offers %v", got)
		}
		holder.holds()
	})
}
