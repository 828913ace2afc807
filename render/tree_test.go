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
func walk(chains Chains, chain string, packet socket) (found string, rulesMet, depth int) {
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

func matches(words []string, packet socket) bool {
	for i := 0; i < len(words); i += 2 {
		switch value := words[i+1]; words[i] {
		case "-d":
			if !netip.MustParsePrefix(value).Contains(packet.Address) {
				return false
			}
		case "-p":
			if value != packet.Protocol.String() {
				return false
			}
		case "--dport", "--dports":
			ends := strings.Split(value, ":")
			first, _ := strconv.Atoi(ends[0])
			last, _ := strconv.Atoi(ends[len(ends)-1])
			if int(packet.First) < first || int(packet.First) > last {
				return false
			}
		}
	}
	return true
}

func overlaps(s, other socket) bool {
	return s.Address == other.Address && s.Protocol == other.Protocol && s.First <= other.Last && other.First <= s.Last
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
				random := func() socket {
					first := uint16(1 + r.IntN(3000))
					return ports(address(r), services.Protocol(r.IntN(3)), first, first+uint16(r.IntN(2)*r.IntN(9)))
				}
				var sockets []socket
				var leaves []leaf
				linear := func(packet socket) string {
					for i, s := range sockets {
						if func(other socket) bool { return overlaps(s, other) }(packet) {
							return fmt.Sprint("LEAF-", i)
						}
					}
					return ""
				}
				for len(sockets) < size {
					if s := random(); linear(s) == "" {
						leaves = append(leaves, leaf{s, fmt.Sprintf("%s-g LEAF-%d\n", destination(s), len(sockets))})
						sockets = append(sockets, s)
					}
				}
				chains := tree("ROOT", "T-", byDestination, leaves)
				for _, s := range append(sockets, random(), random()) {
					other := ports(s.Address, (s.Protocol+1)%3, s.First, s.First)
					for _, packet := range []socket{other, random(), ports(s.Address, s.Protocol, s.First-1, 0), s, ports(s.Address, s.Protocol, s.Last, 0), ports(s.Address, s.Protocol, s.Last+1, 0)} {
						packet.Last = packet.First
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
		s := ports(netip.AddrFrom4([4]byte{10, byte(x >> 16), byte(x >> 8), byte(x)}), services.TCP, 80, 80)
		leaves[i] = leaf{s, destination(s) + "-g LEAF\n"}
	}
	return leaves
}

func TestLookUpIsLogarithmicAndShallow(t *testing.T) {
	for _, n := range []int{100, 10_000, services.MaxServices} {
		leaves := scatteredLeaves(n)
		chains := tree("ROOT", "T-", byDestination, leaves)
		levels := int(math.Ceil(math.Log(float64(n)) / math.Log(fanOut)))
		for i := 0; i < n; i += n / 100 {
			found, met, depth := walk(chains, "ROOT", leaves[i].socket)
			if found != "LEAF" || met > 2*fanOut*levels || depth > levels {
				t.Fatalf("%d leaves: found %q after %d rules in %d chains", n, found, met, depth)
			}
		}
	}
}

func TestNewLeafChangesFewChains(t *testing.T) {
	before := RuleSet{NAT: tree("ROOT", "T-", byDestination, scatteredLeaves(10_000))}
	after := RuleSet{NAT: tree("ROOT", "T-", byDestination, scatteredLeaves(10_001))}
	n := len(Change{before, after}.Update(NAT).Delete)
	for name, body := range after[NAT] {
		if before[NAT][name] != body {
			n++
		}
	}
	if n == 0 || n > 8 {
		t.Errorf("one more leaf touches %d of %d chains", n, len(after[NAT]))
	}
}

func ports(addr netip.Addr, protocol services.Protocol, first, last uint16) socket {
	return socket{Address: addr, Protocol: protocol, First: first, Last: last}
}
