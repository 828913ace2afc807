package plan

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"math"
	"math/bits"
	"net/netip"
	"slices"
)

// BalanceSource is rendezvous hashing, in rules that can only compare a hash with a constant.
//
// Picture a race. Each target hashes the client, with a seed of its own, to a number
// from 0 to 1, and finishes at a time that follows from that number and its weight.
// The first to finish gets the client, so a target that leaves changes no other's
// wins. A rule asks "has this target finished by now?", and the rules stand in the
// order of those times. A target is asked at times that only its name decides.
// A last round then hands out the rest, so that each target has its share.
//
// Nodes of two releases must choose alike: nothing in this file may change its results.
const (
	// Targets are asked between these times. At time 1, 63% of the clients have a winner.
	// A longer race, or a smaller step, moves fewer clients and takes more rules.
	raceStart, raceEnd = 0.05, 4.0
	// A target is asked again when the time has grown by this factor.
	raceStep = 2
	// It is asked about a time a little ahead, as its next rule is a whole step away.
	raceLead = 1.4
	// Among more targets the race is cut short, down to none. The last round alone then moves few clients.
	fullRace = 48

	// nextSeed times a seed gives another. Seeds that are close give related hashes.
	nextSeed = 0x9e3779b1
	// iptables' cluster match divides a hash into at most maxBuckets. Its program
	// takes no mask above 32, so a test can pass only the lowest maxPassed of them.
	maxBuckets, maxPassed = 32, 5
	// surest is the highest limit that one hash can be held to.
	surest = maxPassed / (maxPassed + 1.0)
)

// runner is a target in the race.
type runner struct {
	Target
	seed  uint32
	asked float64 // clients with a lower hash are taken
	span  float64 // the part of all clients that its earlier seeds have left to this one
	owed  float64 // the part of all clients that it has yet to get
}

type race struct {
	choices []Choice
	left    float64 // the part of all clients that no rule has taken
}

func bySource(targets []Target) []Choice {
	type question struct {
		*runner
		time float64
	}
	var (
		runners   []*runner
		questions []question
	)
	total, crowd := float64(Weight(targets)), min(1, fullRace/float64(len(targets)))
	for _, t := range targets {
		// A seed of zero would have nftables draw one at random.
		sum := sha256.Sum256([]byte(t.Server))
		r := &runner{Target: t, seed: binary.BigEndian.Uint32(sum[:]) | 1, span: 1, owed: float64(t.Weight) / total}
		runners = append(runners, r)
		// Scaled by the total, the times are the same whichever other targets there are.
		for time := total * math.Pow(raceStep, float64(r.seed)/(1<<32)-40); time < raceEnd*crowd*crowd; time *= raceStep {
			if time >= raceStart {
				questions = append(questions, question{r, time})
			}
		}
	}
	slices.SortFunc(questions, func(a, b question) int { return cmp.Or(cmp.Compare(a.time, b.time), cmp.Compare(a.Server, b.Server)) })
	race := race{left: 1}
	for _, q := range questions {
		race.ask(q.runner, -math.Expm1(-raceLead*q.time*float64(q.Weight)/total))
	}
	// The heaviest comes first, as the loss of an early target moves the fewest of the others' clients.
	slices.SortFunc(runners, func(a, b *runner) int {
		return cmp.Or(cmp.Compare(b.Weight, a.Weight), cmp.Compare(a.Server, b.Server))
	})
	// What rounding has cost or gained is shared among the runners that follow.
	owedFrom := make([]float64, len(runners)+1)
	for i, r := range slices.Backward(runners) {
		owedFrom[i] = owedFrom[i+1] + max(r.owed, 0)
	}
	for i, r := range runners {
		if owedFrom[i+1] == 0 {
			return append(race.choices, Choice{Target: r.Target})
		}
		r.owed *= race.left / owedFrom[i]
		race.ask(r, 1-1e-7)
	}
	return nil
}

// ask adds rules that take the clients whose hash is below limit, but no more than the runner is owed.
func (race *race) ask(r *runner, limit float64) {
	limit = min(limit, r.asked+(1-r.asked)*r.owed/race.left)
	// What is left of a rounding error is not worth a rule.
	for limit > r.asked+1e-12 {
		tests, passed := below(r.seed, min(surest, 1-(1-limit)/r.span))
		reached := 1 - (1-passed)*r.span
		if reached <= r.asked {
			return
		}
		taken := race.left * (reached - r.asked) / (1 - r.asked)
		race.left, r.owed, r.asked = race.left-taken, r.owed-taken, reached
		race.choices = append(race.choices, Choice{r.Target, tests})
		if passed < surest {
			return
		}
		// This hash can give no more, and another goes on from there.
		r.seed, r.span = r.seed*nextSeed, 1-reached
	}
}

// below returns the tests for a hash below about limit, and the limit that they come to.
// Further hashes divide the lowest bucket, so a higher limit passes all that a lower one does.
func below(seed uint32, limit float64) (tests []Test, exact float64) {
	scale := 1.0
	for ; limit*maxBuckets < scale*(1+surest)/2; scale /= maxBuckets {
		tests = append(tests, Test{Seed: seed, Of: maxBuckets, N: 1})
		seed *= nextSeed
	}
	var nearest Test
	for of := 2.0; of <= maxBuckets; of++ {
		n := min(math.Round(limit/scale*of), of-1, maxPassed)
		if near := scale * n / of; math.Abs(near-limit) < math.Abs(exact-limit) {
			exact, nearest = near, Test{Seed: seed, Of: int(of), N: int(n)}
		}
	}
	return append(tests, nearest), exact
}

// Pick returns the target that the choices of BalanceSource give a client.
func Pick(choices []Choice, client netip.Addr) Target {
	fails := func(t Test) bool { return SourceHash(client, t.Seed, t.Of) >= t.N }
	for _, c := range choices {
		if !slices.ContainsFunc(c.Tests, fails) {
			return c.Target
		}
	}
	return Target{}
}

// SourceHash returns the number from 0 to of-1 that both proxy modes make of a client's
// address on a little-endian machine. It is Bob Jenkins' lookup3, the kernel's jhash.
func SourceHash(client netip.Addr, seed uint32, of int) int {
	data := client.AsSlice()
	seed += 0xdeadbeef + uint32(len(data))
	v := [3]uint32{seed, seed, seed}
	for i := range len(data) / 4 {
		if i == len(v) {
			for j, turn := range [...]int{4, 6, 8, 16, 19, 4} {
				a, b, c := &v[j%3], &v[(j+1)%3], &v[(j+2)%3]
				*a = (*a - *c) ^ bits.RotateLeft32(*c, turn)
				*c += *b
			}
		}
		v[i%3] += binary.LittleEndian.Uint32(data[4*i:])
	}
	for j, turn := range [...]int{14, 11, 25, 16, 4, 14, 24} {
		b, c := v[(j+1)%3], &v[(j+2)%3]
		*c = (*c ^ b) - bits.RotateLeft32(b, turn)
	}
	return int(uint64(v[2]) * uint64(of) >> 32)
}
