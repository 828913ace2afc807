package render

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"strconv"
	"strings"
	"testing"

	"stillproxy/services"
)

// walk follows a packet through a tree as the kernel would, from the rules' text.
func walk(chains Chains, chain string, packet spot) (found string, rulesMet, depth int) {
	for rule := range strings.Lines(chains[chain]) {
		rulesMet++
		words := strings.Fields(rule)
		if !matches(words, packet) {
			continue
		}
		next := words[len(words)-1]
		if _, inner := chains[next]; !inner {
			return next, rulesMet, 1
		}
		found, more, depth := walk(chains, next, packet)
		return found, rulesMet + more, depth + 1
	}
	return "", rulesMet, 1
}

func matches(words []string, packet spot) bool {
	for i := 0; i < len(words); i += 2 {
		switch value := words[i+1]; words[i] {
		case "-d":
			if !netip.MustParsePrefix(value).Contains(packet.address) {
				return false
			}
		case "-p":
			if value != packet.protocol.String() {
				return false
			}
		case "--dport", "--dports":
			ends := strings.Split(value, ":")
			first, _ := strconv.Atoi(ends[0])
			last, _ := strconv.Atoi(ends[len(ends)-1])
			if int(packet.first) < first || int(packet.first) > last {
				return false
			}
		}
	}
	return true
}

func (s spot) overlaps(other spot) bool {
	return s.address == other.address && s.protocol == other.protocol && s.first <= other.last && other.first <= s.last
}

func TestTreeFindsWhatALinearSearchFinds(t *testing.T) {
	shapes := map[string]func(r *rand.Rand) netip.Addr{
		"node ports":  func(*rand.Rand) netip.Addr { return netip.Addr{} },
		"one address": func(*rand.Rand) netip.Addr { return netip.MustParseAddr("172.21.0.1") },
		"dense":       func(r *rand.Rand) netip.Addr { return netip.AddrFrom4([4]byte{172, 21, 0, byte(r.IntN(40))}) },
		"scattered": func(r *rand.Rand) netip.Addr {
			return netip.AddrFrom4([4]byte{byte(r.Uint32()), 21, byte(r.Uint32()), byte(r.Uint32())})
		},
		"lopsided IPv6": func(r *rand.Rand) netip.Addr {
			raw := [16]byte{0xfd}
			raw[1+r.IntN(15)] = 1 << r.IntN(8)
			return netip.AddrFrom16(raw)
		},
	}
	for name, address := range shapes {
		t.Run(name, func(t *testing.T) {
			for seed, size := range []int{0, 1, 2, 16, 17, 100, 257, 700} {
				r := rand.New(rand.NewPCG(uint64(seed), 1))
				random := func() spot {
					first := uint16(1 + r.IntN(3000))
					return spot{address(r), services.Protocol(r.IntN(3)), first, first + uint16(r.IntN(2)*r.IntN(9))}
				}
				var spots []spot
				var leaves []leaf
				linear := func(packet spot) string {
					for i, s := range spots {
						if s.overlaps(packet) {
							return fmt.Sprint("LEAF-", i)
						}
					}
					return ""
				}
				for len(spots) < size {
					if s := random(); linear(s) == "" {
						leaves = append(leaves, leaf{s, fmt.Sprintf("%s-g LEAF-%d\n", s.match(), len(spots))})
						spots = append(spots, s)
					}
				}
				chains := tree("ROOT", "T-", byDestination, leaves)
				for _, s := range append(spots, random(), random()) {
					other := spot{s.address, (s.protocol + 1) % 3, s.first, s.first}
					for _, packet := range []spot{other, random(), {s.address, s.protocol, s.first - 1, 0}, s, {s.address, s.protocol, s.last, 0}, {s.address, s.protocol, s.last + 1, 0}} {
						packet.last = packet.first
						if got, _, _ := walk(chains, "ROOT", packet); got != linear(packet) {
							t.Fatalf("%d leaves, packet %v: the tree finds %q, a linear search %q", size, packet, got, linear(packet))
						}
					}
				}
			}
		})
	}
}

func scatteredLeaves(n int) []leaf {
	leaves := make([]leaf, n)
	for i := range leaves {
		x := uint32(i) * 2654435761 >> 8
		s := spot{netip.AddrFrom4([4]byte{10, byte(x >> 16), byte(x >> 8), byte(x)}), services.TCP, 80, 80}
		leaves[i] = leaf{s, s.match() + "-g LEAF\n"}
	}
	return leaves
}

func TestLookUpIsLogarithmicAndShallow(t *testing.T) {
	for _, n := range []int{100, 10_000, services.MaxServices} {
		leaves := scatteredLeaves(n)
		chains := tree("ROOT", "T-", byDestination, leaves)
		levels := int(math.Ceil(math.Log(float64(n)) / math.Log(fanOut)))
		for i := 0; i < n; i += n / 100 {
			found, met, depth := walk(chains, "ROOT", leaves[i].spot)
			if found != "LEAF" || met > 2*fanOut*levels || depth > levels {
				t.Fatalf("%d leaves: found %q after %d rules in %d chains", n, found, met, depth)
			}
		}
	}
}

func TestNewLeafChangesFewChains(t *testing.T) {
	before := RuleSet{NAT: tree("ROOT", "T-", byDestination, scatteredLeaves(10_000))}
	after := RuleSet{NAT: tree("ROOT", "T-", byDestination, scatteredLeaves(10_001))}
	if n := after.Since(before).Size(); n == 0 || n > 8 {
		t.Errorf("one more leaf touches %d of %d chains", n, len(after[NAT]))
	}
}
