package announce

import (
	"fmt"
	"slices"
	"testing"
	"time"
)

// eachLAN runs a test of two nodes with few and many addresses, on both kinds of switch.
// The first node holds them all, and no frame but a first announcement may be sent in a hurry.
func eachLAN(t *testing.T, test func(s *simulation, a, b *host)) {
	for _, addresses := range []int{1, 4, 200} {
		for _, suppress := range []bool{false, true} {
			t.Run(fmt.Sprintf("%d addresses, suppression %t", addresses, suppress), func(t *testing.T) {
				simulate(t, 2, addresses, func(s *simulation) {
					a, b := s.hosts[0], s.hosts[1]
					s.suppress, a.running = suppress, true
					s.run(6 * time.Second)
					a.holds(s.addrs...)
					test(s, a, b)
					if peak := max(a.peak(), b.peak()); peak > 6 {
						s.t.Errorf("%d frames in a second", peak)
					}
				})
			})
		}
	}
}

func TestAHungHolderIsTakenOver(t *testing.T) {
	eachLAN(t, func(s *simulation, a, b *host) {
		b.running = true
		s.run(3 * time.Second)
		b.holds()
		a.stop()
		s.run(1500 * time.Millisecond)
		b.holds(s.addrs...)
		s.run(20 * time.Second)
		b.holds(s.addrs...)
	})
}

func TestANodeThatStartsAfterTheHolderHungTakesOver(t *testing.T) {
	eachLAN(t, func(s *simulation, a, b *host) {
		a.stop()
		b.running = true
		s.run(7 * time.Second)
		b.holds(s.addrs...)
	})
}

func TestAHolderThatCannotGossipKeepsItsAddressesWhileItLives(t *testing.T) {
	for name, met := range map[string]bool{"since they met": true, "from the start": false} {
		t.Run(name, func(t *testing.T) {
			eachLAN(t, func(s *simulation, a, b *host) {
				s.gossip, b.running = met, true
				s.run(2 * time.Second)
				s.gossip = false
				s.run(20 * time.Second)
				a.holds(s.addrs...)
				a.stop()
				s.run(3 * time.Second)
				b.holds(s.addrs...)
			})
		})
	}
}

func TestAPeerIsAskedAboutOnce(t *testing.T) {
	eachLAN(t, func(s *simulation, _, b *host) {
		b.running = true
		s.run(2 * time.Second)
		s.gossip = false
		s.run(claimLife + 2*time.Second)
		before := len(b.paced)
		s.run(10 * askPeriod)
		// One for the peer's own address, and one for an address that it holds.
		if asked := len(b.paced) - before; asked > 20 {
			s.t.Errorf("%d questions in ten periods", asked)
		}
	})
}

func TestAnAddressThatASilentPeerGivesUpIsTakenAlone(t *testing.T) {
	simulate(t, 2, 4, func(s *simulation) {
		a, b := s.hosts[0], s.hosts[1]
		s.gossip, a.running = false, true
		s.run(6 * time.Second)
		b.running = true
		s.run(6 * time.Second)
		a.serve(s.addrs[3:])
		s.run(15 * time.Second)
		a.holds(s.addrs[3:]...)
		b.holds(s.addrs[:3]...)
	})
}

func TestAHandOverAnnouncesEverythingAtOnce(t *testing.T) {
	eachLAN(t, func(s *simulation, a, b *host) {
		b.running = true
		s.run(2 * time.Second)
		a.serve(s.addrs)
		a.input.Maintenance = true
		s.run(idleTick + 2*tick)
		a.holds()
		b.holds(s.addrs...)
		s.run(5 * time.Second)
	})
}

func TestAStrangerAmongManyAddresses(t *testing.T) {
	simulate(t, 1, 100, func(s *simulation) {
		h := s.hosts[0]
		gateway, unknown := s.addrs[99], s.addrs[98]
		s.strangers[gateway], s.strangers[unknown] = true, true
		h.running, h.known = true, s.addrs[99:]
		s.run(6 * time.Second)
		if !slices.Contains(h.view.Held, s.addrs[97]) {
			t.Error("the free addresses wait for their turn to be asked for")
		}
		s.run(time.Minute)
		h.holds(s.addrs[:98]...)
		if !h.firsts[gateway].IsZero() || len(h.view.Conditions) != 2 {
			t.Errorf("announced the gateway at %v, with the problems %q", h.firsts[gateway], h.view.Conditions)
		}
	})
}

func TestManyAddressesOfAnotherMachineAreNeverAnnounced(t *testing.T) {
	simulate(t, 1, 100, func(s *simulation) {
		for _, addr := range s.addrs {
			s.strangers[addr] = true
		}
		s.hosts[0].running = true
		s.run(time.Minute)
		if taken := len(s.hosts[0].firsts); taken > 0 {
			t.Errorf("%d were announced", taken)
		}
	})
}
