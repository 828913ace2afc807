package render

import (
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/net/bpf"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// picker runs the rules of a service's one port as the kernel would.
type picker struct {
	root   string
	chains map[string][]pickRule
	met    int // rules, by all connections together
}

type pickRule struct {
	tests  []func(packet []byte) bool
	chance float64
	next   string
}

func endpointAt(i int) string { return fmt.Sprintf("10.80.%d.%d:80", i/250, 1+i%250) }

// crowded renders a service with an endpoint for each weight that is not 0.
func crowded(t *testing.T, balance string, weights []int) (*plan.Plan, Chains) {
	var text strings.Builder
	fmt.Fprintf(&text, "[services.nc-service]\ncluster_ip = '172.21.0.1'\nports = 80\nbalance = %q\nendpoints = [\n", balance)
	for i, weight := range weights {
		if weight > 0 {
			fmt.Fprintf(&text, "{ address = %q, weight = %d },\n", strings.TrimSuffix(endpointAt(i), ":80"), weight)
		}
	}
	p := plan.New(services.IPv4, catalogOf(t, text.String()+"]"), nil, nodeA())
	return p, New(p, Options{}).Rules()[NAT]
}

func newPicker(t *testing.T, balance string, weights []int) *picker {
	p, nat := crowded(t, balance, weights)
	k := &picker{root: LastWord(nat[chainAddresses]), chains: map[string][]pickRule{}}
	for chain := range Picks(slices.Collect(p.Services())[0]) {
		if nat[chain] == "" {
			t.Fatalf("%s is counted, and has no rule", chain)
		}
		for text := range strings.Lines(nat[chain]) {
			k.chains[chain] = append(k.chains[chain], parsePick(text))
		}
	}
	return k
}

func parsePick(text string) pickRule {
	rule := pickRule{chance: 1, next: LastWord(text)}
	for _, match := range strings.Split(text, "-m ")[1:] {
		if _, rest, found := strings.Cut(match, "--probability "); found {
			rule.chance, _ = strconv.ParseFloat(strings.Fields(rest)[0], 64)
		} else if before, rest, found := strings.Cut(match, "--every "); found {
			var every, at, count int
			_, _ = fmt.Sscanf(rest, "%d --packet %d", &every, &at)
			rule.tests = append(rule.tests, func([]byte) bool {
				count++
				return (count-1)%every == at != strings.HasSuffix(before, "! ")
			})
		} else {
			machine, _ := bpf.NewVM(disassemble(strings.Split(match, `"`)[1]))
			rule.tests = append(rule.tests, func(packet []byte) bool { n, _ := machine.Run(packet); return n > 0 })
		}
	}
	return rule
}

// pick returns a client's endpoint, where no rule goes by chance.
func (k *picker) pick(client netip.Addr) string {
	at, packet := k.root, append(make([]byte, 12), client.AsSlice()...)
	for k.chains[at] != nil {
		i := slices.IndexFunc(k.chains[at], func(r pickRule) bool {
			return !slices.ContainsFunc(r.tests, func(passes func([]byte) bool) bool { return !passes(packet) })
		})
		at, k.met = k.chains[at][i].next, k.met+i+1
	}
	return at
}

// share adds to shares what each endpoint gets by chance, and returns how many rules are met on average.
func (k *picker) share(chain string, left float64, shares map[string]float64) (met float64) {
	shares[chain] += left
	for _, r := range k.chains[chain] {
		met += left + k.share(r.next, left*r.chance, shares)
		left *= 1 - r.chance
	}
	return met
}

func sum(weights []int) (total int) {
	for _, weight := range weights {
		total += weight
	}
	return total
}

func TestManyEndpointsKeepTheirWeightsAndMeetFewRules(t *testing.T) {
	const most = 45
	for _, weights := range [][]int{
		slices.Repeat([]int{1}, maxInRow+1),
		slices.Repeat([]int{100}, 4999),
		slices.Repeat([]int{7, 10, 1, 3}, 401),
		append(slices.Repeat([]int{2}, 999), 997),
	} {
		total, shares := sum(weights), map[string]float64{}
		random := newPicker(t, "random", weights)
		met := random.share(random.root, 1, shares)

		round, turns, inTurn := total, map[string]int{}, newPicker(t, "round_robin", weights)
		if slices.Min(weights) == slices.Max(weights) {
			round = len(weights)
		}
		for range round {
			turns[inTurn.pick(netip.IPv4Unspecified())]++
		}
		for i, weight := range weights {
			if got := shares[endpointAt(i)] * float64(total); math.Abs(got/float64(weight)-1) > 1e-5 {
				t.Fatalf("of %d endpoints, one of weight %d has %f by chance", len(weights), weight, got)
			}
			if got := turns[endpointAt(i)]; got*total != weight*round {
				t.Fatalf("of %d endpoints, one of weight %d has %d turns of %d", len(weights), weight, got, round)
			}
		}
		if met > most || inTurn.met > most*round {
			t.Errorf("of %d endpoints, a connection meets %.0f rules by chance, and %d in turn", len(weights), met, inTurn.met/round)
		}
	}
}

func TestSourceAmongManyKeepsWeightsAndMovesFewClients(t *testing.T) {
	clients := crowds(2000)[0]
	for _, n := range []int{maxInRow + 1, 275, allBranched, 2000} {
		weights := slices.Repeat([]int{1}, n)
		weights[7] = n / 2
		k, before := newPicker(t, "source", weights), map[netip.Addr]string{}
		heavy := 0
		for _, client := range clients {
			if before[client] = k.pick(client); before[client] == endpointAt(7) {
				heavy++
			}
		}
		if math.Abs(3*float64(heavy)/float64(len(clients))-1) > 0.15 || n >= allBranched && k.met > 45*len(clients) {
			t.Errorf("of %d endpoints, a third of the weight has %d clients, and each meets %d rules", n, heavy, k.met/len(clients))
		}
		for _, gone := range []int{0, 7} {
			rest := slices.Clone(weights)
			rest[gone] = 0
			after, others, moved := newPicker(t, "source", rest), 0, 0
			for client, was := range before {
				if was != endpointAt(gone) {
					others++
					if after.pick(client) != was {
						moved++
					}
				}
			}
			if moved > others/10 {
				t.Errorf("of %d endpoints without number %d, %d of %d clients moved", n, gone, moved, others)
			}
		}
	}
}

func TestOneOfManyEndpointsChangesFewRules(t *testing.T) {
	weights := slices.Repeat([]int{1}, 2000)
	_, before := crowded(t, "random", weights)
	weights[1000] = 0
	_, after := crowded(t, "random", weights)
	rules := 0
	for name, body := range after {
		if role, _ := RoleOf(name); role == RolePick && before[name] != body {
			rules += strings.Count(body, "\n")
		}
	}
	if rules == 0 || rules > 80 {
		t.Errorf("%d rules are written", rules)
	}
}
