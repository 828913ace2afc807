package announce

import (
	"encoding/json"
	"net/netip"
	"slices"
	"testing"
	"time"

	"stillproxy/internal/conditions"
)

// withPair runs a test of two nodes that have met, of which the first holds both addresses.
func withPair(t *testing.T, test func(s *simulation, holder, other *host)) {
	simulate(t, 2, 2, func(s *simulation) {
		// The holder has the higher address, so that no tie is settled in its favour.
		holder, other := s.hosts[1], s.hosts[0]
		holder.running = true
		s.run(6 * time.Second)
		other.running = true
		s.run(6 * time.Second)
		holder.holds(s.addrs...)
		holder.reports()
		other.reports()
		holder.moves, other.moves = nil, nil
		test(s, holder, other)
	})
}

// reports requires exactly these codes among the host's conditions.
func (h *host) reports(want ...conditions.Code) {
	h.sim.t.Helper()
	var got []conditions.Code
	for _, c := range h.view.Conditions {
		got = append(got, c.Code)
	}
	if !slices.Equal(slices.Compact(got), want) {
		h.sim.t.Fatalf("%s reports %v, want %v", h.ip, h.view.Conditions, want)
	}
}

// stopCleanly is "systemctl stop".
func (h *host) stopCleanly() {
	h.pause(time.Now())
	h.due = time.Now().Add(time.Hour)
	h.stepIfDue() // only passes the claim on
	h.running, h.due = false, time.Time{}
}

// restart starts a new daemon from what the last one saved.
func (h *host) restart() {
	var m memory
	if err := json.Unmarshal(h.file, &m); err != nil {
		h.sim.t.Fatal(err)
	}
	links := h.links
	h.node = h.newNode()
	h.links, h.running = links, true
	h.resume(m, time.Now())
}

func TestAHolderThatIsUnfitHandsOverAndGetsNothingBack(t *testing.T) {
	for reason, spoil := range map[string]func(*host){
		"is in maintenance": func(h *host) { h.input.Maintenance = true },
		"is failing":        func(h *host) { h.input.Failing = true },
		"is shutting down":  func(h *host) { h.leaving = true },
		"has no usable local endpoint": func(h *host) {
			for addr := range h.input.Uses {
				h.input.Uses[addr] = Use{ports: []port{{elsewhere: true}}}
			}
		},
	} {
		withPair(t, func(s *simulation, holder, other *host) {
			spoil(holder)
			s.run(time.Second)
			holder.holds()
			other.holds(s.addrs...)
			holder.leaving = false
			holder.serve(s.addrs)
			s.run(10 * time.Second)
			other.holds(s.addrs...)
			if want := holder.input.Node + " " + reason; len(other.moves) != 2 || other.moves[0].Reason != want {
				s.t.Errorf("got the moves %v, want two because %s", other.moves, want)
			}
		})
	}
}

func TestAHolderStaysWhileNoNodeIsFit(t *testing.T) {
	withPair(t, func(s *simulation, holder, other *host) {
		holder.input.Failing, other.input.Maintenance = true, true
		s.run(10 * time.Second)
		holder.holds(s.addrs...)
	})
}

func TestARestartMovesNothing(t *testing.T) {
	withPair(t, func(s *simulation, holder, other *host) {
		holder.stopCleanly()
		s.run(restartWait - time.Second)
		holder.restart()
		s.run(tick)
		holder.holds(s.addrs...)
		s.run(20 * time.Second)
		holder.holds(s.addrs...)
		if len(other.moves) > 0 {
			s.t.Errorf("got the moves %v", other.moves)
		}
	})
}

func TestADaemonThatReturnsLateTakesNothingBack(t *testing.T) {
	withPair(t, func(s *simulation, holder, other *host) {
		holder.stopCleanly()
		s.run(restartWait + 5*time.Second)
		other.holds(s.addrs...)
		other.reports()
		holder.restart()
		holder.stepIfDue() // before it has heard of any peer
		holder.holds()
		for range 50 {
			s.run(tick)
			holder.holds()
		}
	})
}

func TestAfterASplitTheSideWithClientsKeepsTheAddresses(t *testing.T) {
	for _, cutOff := range []string{"holder", "other"} {
		withPair(t, func(s *simulation, holder, other *host) {
			alone, connected := holder, other
			if cutOff == "other" {
				alone, connected = other, holder
			}
			s.addRouter()
			alone.unplugged = true
			s.run(20 * time.Second)
			alone.reports(unannounced)
			connected.reports()
			connected.holds(s.addrs...)
			alone.unplugged = false
			s.run(5 * time.Second)
			alone.holds()
			connected.holds(s.addrs...)
		})
	}
}

func TestOfTwoHoldersThatCannotTalkTheLowerStays(t *testing.T) {
	withPair(t, func(s *simulation, higher, lower *host) {
		higher.unplugged = true
		s.run(20 * time.Second)
		lower.holds(s.addrs...)
		s.gossip, s.mayOverlap, higher.unplugged = false, true, false
		s.run(15 * time.Second)
		higher.holds()
		lower.holds(s.addrs...)
	})
}

func TestAHolderKeepsAnAddressThatAStrangerBeginsToUse(t *testing.T) {
	withPair(t, func(s *simulation, holder, _ *host) {
		s.strangers[s.addrs[0]] = true
		s.run(watchPeriod + 5*time.Second)
		holder.holds(s.addrs...)
		holder.reports(conflict)
		clear(s.strangers)
		s.run(10 * time.Second)
		holder.reports()
	})
}

func TestAPeersOwnAddressIsNeverAnnounced(t *testing.T) {
	withPair(t, func(s *simulation, holder, other *host) {
		holder.serve([]netip.Addr{other.ip})
		other.running, other.unplugged = false, true
		s.run(20 * time.Second)
		holder.holds()
		holder.reports(notCandidate)
	})
}

func TestAHostThatIsNoPeerReportsAnAddressThatNobodyHolds(t *testing.T) {
	withPair(t, func(s *simulation, holder, other *host) {
		s.suppress = true
		other.serve(s.addrs)
		other.input.Settings.Peers = []netip.Addr{holder.ip}
		s.run(time.Minute)
		other.reports(notCandidate)
		holder.stop()
		s.run(time.Minute)
		other.holds()
		other.reports(notCandidate, unannounced)
	})
}
