package plan

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"stillproxy/services"
)

// weighted returns targets at consecutive addresses of a random subnet.
func weighted(r *rand.Rand, weights ...int) (targets []Target) {
	addr := netip.AddrFrom4([4]byte{10, byte(r.Uint32()), byte(r.Uint32()), 0})
	for _, weight := range weights {
		addr = addr.Next()
		targets = append(targets, Target{Address: netip.AddrPortFrom(addr, 80), Weight: weight, Server: Server(addr.String())})
	}
	return targets
}

// someWeights returns equal weights, mixed ones, or one that outweighs the rest.
func someWeights(r *rand.Rand, n int) []int {
	weights := slices.Repeat([]int{[...]int{1, 100, 65535}[r.IntN(3)]}, n)
	switch r.IntN(3) {
	case 0:
		for i := range weights {
			weights[i] = 1 + r.IntN(10)
		}
	case 1:
		weights = slices.Repeat([]int{1}, n)
		weights[0] = 2 + r.IntN(9)
	}
	return weights
}

// clientsOf returns addresses that count up in the two bytes at offset.
func clientsOf(first string, offset, n int) (clients []netip.Addr) {
	for i := range n {
		b := netip.MustParseAddr(first).AsSlice()
		binary.BigEndian.PutUint16(b[offset:], uint16(i))
		addr, _ := netip.AddrFromSlice(b)
		clients = append(clients, addr)
	}
	return clients
}

func crowds(n int) [][]netip.Addr {
	return [][]netip.Addr{
		clientsOf("10.1.0.0", 2, n), clientsOf("10.0.0.1", 1, n), clientsOf("2001:db8::", 14, n), clientsOf("2001:db8::1", 6, n),
	}
}

// pick returns the target that the choices of BalanceSource give a client.
func pick(choices []Choice, client netip.Addr) Target {
	fails := func(t Test) bool { return SourceHash(client, t.Seed, t.Of) >= t.N }
	for _, c := range choices {
		if !slices.ContainsFunc(c.Tests, fails) {
			return c.Target
		}
	}
	return Target{}
}

func picks(targets []Target, clients []netip.Addr) (servers []Server) {
	choices := bySource(targets)
	for _, client := range clients {
		servers = append(servers, pick(choices, client).Server)
	}
	return servers
}

// exactShares works out what part of all possible hashes each server gets.
func exactShares(choices []Choice) map[Server]float64 {
	shares, asked, left := map[Server]float64{}, map[Server]float64{}, 1.0
	for _, c := range choices {
		limit := 1.0
		for _, test := range c.Tests {
			limit = float64(test.N) / float64(test.Of)
		}
		taken := left * (limit - asked[c.Server]) / (1 - asked[c.Server])
		shares[c.Server] += taken
		left, asked[c.Server] = left-taken, limit
	}
	return shares
}

func TestSourceKeepsToAnyWeights(t *testing.T) {
	r, worst := rand.New(rand.NewPCG(1, 1)), 0.0
	for round := range 2000 {
		weights := someWeights(r, 1+r.IntN(20))
		if round%100 == 0 {
			weights = someWeights(r, 50+r.IntN(5000))
		}
		for i := 0; round%2 == 1 && i < len(weights); i++ {
			weights[i] = 1 + r.IntN(1<<r.IntN(17))%65535
		}
		targets := weighted(r, weights...)
		shares := exactShares(bySource(targets))
		for _, target := range targets {
			off := math.Abs(shares[target.Server]*float64(Weight(targets))/float64(target.Weight) - 1)
			if worst = max(worst, off); !(off < 0.01) {
				t.Fatalf("%d weights %v: one of %d is off by %.2f", len(weights), weights[:min(20, len(weights))], target.Weight, off)
			}
		}
	}
	t.Logf("off by %.3f at most", worst)
}

func TestSourceSpreadsNeighbours(t *testing.T) {
	r := rand.New(rand.NewPCG(2, 2))
	for _, clients := range crowds(10_000) {
		for _, weights := range [][]int{{1, 1}, {1, 2, 3, 4}, {20, 1}, slices.Repeat([]int{1}, 16)} {
			targets, got := weighted(r, weights...), map[Server]float64{}
			for _, server := range picks(targets, clients) {
				got[server]++
			}
			for _, target := range targets {
				if want := float64(len(clients)*target.Weight) / float64(Weight(targets)); math.Abs(got[target.Server]/want-1) > 0.2 {
					t.Errorf("from %s on, weights %v: %s has %.0f clients, want %.0f", clients[0], weights, target.Server, got[target.Server], want)
				}
			}
		}
	}
}

// The same holds for a target that comes, and for the fewer targets of a Local policy.
func TestSourceMovesFewOfTheOthersClients(t *testing.T) {
	r, crowds := rand.New(rand.NewPCG(3, 3)), crowds(2000)
	for _, n := range []int{3, 4, 5, 6, 8, 12, 16, 17, 32, 49, 80, 500} {
		worst := 0.0
		for round := range 1 + 60/n {
			weights, clients := someWeights(r, n), crowds[round%len(crowds)]
			targets := weighted(r, weights...)
			before := picks(targets, clients)
			for _, gone := range []int{0, n / 2, n - 1} {
				var others, moved float64
				for i, after := range picks(slices.Delete(slices.Clone(targets), gone, gone+1), clients) {
					if before[i] != targets[gone].Server {
						others++
						if after != before[i] {
							moved++
						}
					}
				}
				if worst = max(worst, moved/others); moved > others/10 {
					t.Errorf("weights %v without number %d: %.0f of %.0f moved", weights, gone, moved, others)
				}
			}
		}
		t.Logf("%d targets: %.3f moved at most", n, worst)
	}
}

func TestSourceIgnoresTheOrderAndTakesFewRules(t *testing.T) {
	r := rand.New(rand.NewPCG(4, 4))
	for n, most := range map[int]int{2: 16, 16: 8 * 16, 5000: 5000} {
		targets := weighted(r, someWeights(r, n)...)
		want := bySource(targets)
		r.Shuffle(n, reflect.Swapper(targets))
		if !reflect.DeepEqual(bySource(targets), want) || len(want) > most {
			t.Errorf("%d targets take %d rules, or others after a shuffle", n, len(want))
		}
	}
}

// Nodes of two releases stand side by side during an upgrade.
func TestSourceChoosesAsItAlwaysHas(t *testing.T) {
	targets := []Target{{Weight: 1, Server: "a"}, {Weight: 2, Server: "b"}, {Weight: 1, Server: "c"}, {Weight: 5, Server: "d"}}
	got := fmt.Sprint(picks(targets, slices.Concat(crowds(12)...)))
	if want := "[d d c d d d d d d c a d b d d d c d a d c a d d d a d d d d d d b b a d a d b b d b a d d d d b]"; got != want {
		t.Errorf("got %s", got)
	}
}

// takeTurns runs connections past counters, as the kernel does.
func takeTurns(choices []Choice, connections int) (order []Target) {
	counts := map[*Test]int{}
	for range connections {
	rules:
		for _, c := range choices {
			for i, test := range c.Tests {
				count := counts[&c.Tests[i]]
				counts[&c.Tests[i]]++
				if (count%test.Of == test.N) == test.Not {
					continue rules
				}
			}
			order = append(order, c.Target)
			break
		}
	}
	return order
}

func TestRoundRobinKeepsToWeightsInEachRoundWithoutBursts(t *testing.T) {
	r, s := rand.New(rand.NewPCG(5, 5)), Service{Balance: services.BalanceRoundRobin}
	for range 300 {
		weights, most := make([]int, 1+r.IntN(8)), [...]int{1, 5, 100, 255}[r.IntN(4)]
		for i := range weights {
			weights[i] = 1 + r.IntN(most)
		}
		targets := weighted(r, weights...)
		total := Weight(targets)
		order := takeTurns(s.Choices(targets), 2*total)
		for _, target := range targets {
			got := 0
			for i, taken := range order {
				if taken == target {
					got++
				}
				due := float64((i+1)*target.Weight) / float64(total)
				if off := math.Abs(float64(got) - due); off > 3 || off > 0 && (i+1)%total == 0 {
					t.Fatalf("weights %v: one of %d has %d of the first %d", weights, target.Weight, got, i+1)
				}
			}
		}
	}
}

// iptables-restore takes 255 words on a line, and a counter is nine.
func TestRoundRobinNeedsFewCountersForAnyWeights(t *testing.T) {
	r := rand.New(rand.NewPCG(6, 6))
	for range 20_000 {
		weight := 1 + r.IntN(65535)
		total := 2*weight + r.IntN(1<<r.IntN(30))
		tests, share := turns(weight, total), 1.0
		for _, test := range tests {
			if share /= float64(test.Of); test.Not {
				share *= float64(test.Of - 1)
			}
		}
		if len(tests) > 16 || math.Abs(share*float64(total)/float64(weight)-1) > 0.01 {
			t.Fatalf("%d of %d: %v", weight, total, tests)
		}
	}
}
