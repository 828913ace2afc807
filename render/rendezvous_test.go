package render

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/bpf"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// weighted returns targets at consecutive addresses of a random subnet.
func weighted(r *rand.Rand, weights ...int) (targets []plan.Target) {
	subnet := r.IntN(256)
	for i, weight := range weights {
		targets = append(targets, plan.Target{Weight: weight, Server: plan.Server(fmt.Sprintf("10.%d.%d.%d", subnet, i/256, i%256))})
	}
	return targets
}

// crowds returns clients that count up in their low bits, or in their middle ones, in each family.
func crowds(n int) (all [][]netip.Addr) {
	for _, c := range []struct {
		first  string
		offset int
	}{{"10.1.0.0", 2}, {"10.0.0.1", 1}, {"2001:db8::", 14}, {"2001:db8::1", 6}, {"2001:db8::1", 4}} {
		var clients []netip.Addr
		for i := range n {
			b := netip.MustParseAddr(c.first).AsSlice()
			binary.BigEndian.PutUint16(b[c.offset:], uint16(i))
			addr, _ := netip.AddrFromSlice(b)
			clients = append(clients, addr)
		}
		all = append(all, clients)
	}
	return all
}

// hashedTo runs the rules' programs for each client.
func hashedTo(t *testing.T, targets []plan.Target, clients []netip.Addr) []plan.Server {
	family, servers := services.FamilyOf(clients[0]), make([]plan.Server, len(clients))
	var packets [][]byte
	for _, client := range clients {
		packets = append(packets, append(make([]byte, [...]int{12, 8}[family]), client.AsSlice()...))
	}
	bySource(family, targets, func(matches string, target plan.Target) {
		var machines []*bpf.VM
		for i, bytecode := range strings.Split(matches, `"`) {
			if i%2 == 0 {
				continue
			}
			code := disassemble(bytecode)
			machine, err := bpf.NewVM(code)
			// iptables-restore takes words of 1,023 bytes, and lines of 10,239.
			if err != nil || len(code) > maxInstructions || len(bytecode) > 1000 || len(matches) > 9000 {
				t.Fatalf("%v: %s", err, matches)
			}
			machines = append(machines, machine)
		}
		for i, packet := range packets {
			fails := func(machine *bpf.VM) bool { n, _ := machine.Run(packet); return n == 0 }
			if servers[i] == "" && !slices.ContainsFunc(machines, fails) {
				servers[i] = target.Server
			}
		}
	})
	if slices.Contains(servers, "") {
		t.Fatalf("%d targets leave a client out", len(targets))
	}
	return servers
}

func TestSourceSpreadsNeighboursByWeight(t *testing.T) {
	r := rand.New(rand.NewPCG(2, 2))
	for _, weights := range [][]int{{1, 1}, {1, 2, 3, 4}, {20, 1}, {100, 101}, {65535, 9000, 9000, 30000}, slices.Repeat([]int{1}, 16)} {
		total := plan.Weight(weighted(r, weights...))
		for _, clients := range crowds(400 * total / slices.Min(weights)) {
			targets, got := weighted(r, weights...), map[plan.Server]float64{}
			for _, server := range hashedTo(t, targets, clients) {
				got[server]++
			}
			for _, target := range targets {
				if want := float64(len(clients)*target.Weight) / float64(total); math.Abs(got[target.Server]/want-1) > 0.2 {
					t.Errorf("from %s on, weights %v: %s has %.0f clients, want %.0f", clients[1], weights, target.Server, got[target.Server], want)
				}
			}
		}
	}
}

// The same holds for a target that comes, and for the fewer targets of a Local policy.
func TestSourceMovesFewOfTheOthersClients(t *testing.T) {
	r, crowds := rand.New(rand.NewPCG(3, 3)), crowds(800)
	for _, n := range []int{3, 4, 5, 8, 16, fewTargets + 1, 50, manyTargets, 100} {
		worst := 0.0
		for round := range 1 + 30/n {
			weights, clients := make([]int, n), crowds[(n+round)%len(crowds)]
			for i := range weights {
				weights[i] = 1 + r.IntN([...]int{10, 1, 3}[round%3])
			}
			targets := weighted(r, weights...)
			before := hashedTo(t, targets, clients)
			for _, gone := range []int{0, n - 1} {
				rest := slices.Delete(slices.Clone(targets), gone, gone+1)
				r.Shuffle(len(rest), reflect.Swapper(rest))
				var others, moved float64
				for i, after := range hashedTo(t, rest, clients) {
					if before[i] != targets[gone].Server {
						others++
						if after != before[i] {
							moved++
						}
					}
				}
				even := slices.Min(weights) == slices.Max(weights) && n <= fewTargets
				if worst = max(worst, moved/others); moved > others/10 || even && moved > 0 {
					t.Errorf("weights %v without number %d: %.0f of %.0f moved", weights, gone, moved, others)
				}
			}
		}
		t.Logf("%d targets: %.3f moved at most", n, worst)
	}
}

// Nodes of two releases stand side by side during an upgrade.
func TestSourceChoosesAsItAlwaysHas(t *testing.T) {
	targets := []plan.Target{{Weight: 1, Server: "a"}, {Weight: 2, Server: "b"}, {Weight: 1, Server: "c"}, {Weight: 5, Server: "d"}}
	var got []plan.Server
	for _, clients := range crowds(10) {
		got = append(got, hashedTo(t, targets, clients)...)
	}
	if want := "[b a b a c d b b d b b d d a b b d c b d d d c d d d d a b d d d a d d b c b d d d b d d d c d b c d]"; fmt.Sprint(got) != want {
		t.Errorf("got %s", got)
	}
}

func disassemble(bytecode string) (code []bpf.Instruction) {
	for _, text := range strings.Split(bytecode, ",")[1:] {
		var c bpf.RawInstruction
		_, _ = fmt.Sscan(text, &c.Op, &c.Jt, &c.Jf, &c.K)
		code = append(code, c.Disassemble())
	}
	return code
}
