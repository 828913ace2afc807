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

// BalanceSource is rendezvous hashing. This file has it for nftables mode, whose rules can
// only compare a hash with a constant; render has it for iptables mode.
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
	// hashRange is the number of values that a hash can have.
	hashRange = 1_000_000_000
)

// Seed is what a server's hash of a client starts from. It is odd, and so never zero.
func (s Server) Seed() uint32 {
	sum := sha256.Sum256([]byte(s))
	return binary.BigEndian.Uint32(sum[:]) | 1
}

// HeaviestFirst orders targets in the same way for every port and node. Where each takes its
// share of what is left, the loss of an early one moves the fewest of the others' clients.
func HeaviestFirst(targets []Target) []Target {
	return slices.SortedFunc(slices.Values(targets), func(a, b Target) int {
		return cmp.Or(cmp.Compare(b.Weight, a.Weight), cmp.Compare(a.Server, b.Server))
	})
}

// runner is a target in the race.
type runner struct {
	Target
	asked float64 // clients with a lower hash are taken
	owed  float64 // the part of all clients that it has yet to get
}

// question asks whether a runner has finished by a time.
type question struct {
	*runner
	time float64
}

func bySource(targets []Target) (choices []Choice) {
	var questions, lastRound []question
	total, crowd := float64(Weight(targets)), min(1, fullRace/float64(len(targets)))
	for _, t := range HeaviestFirst(targets) {
		r := &runner{Target: t, owed: float64(t.Weight) / total}
		lastRound = append(lastRound, question{r, math.Inf(1)})
		// Scaled by the total, the times are the same whichever other targets there are.
		for time := total * math.Pow(raceStep, float64(t.Server.Seed())/(1<<32)-40); time < raceEnd*crowd*crowd; time *= raceStep {
			if time >= raceStart {
				questions = append(questions, question{r, time})
			}
		}
	}
	slices.SortStableFunc(questions, func(a, b question) int { return cmp.Compare(a.time, b.time) })
	left := 1.0 // the part of all clients that no rule has taken
	for _, q := range append(questions, lastRound...) {
		finished := -math.Expm1(-raceLead * q.time * float64(q.Weight) / total)
		taken := min(q.owed, left*(finished-q.asked)/(1-q.asked))
		if taken > 0 {
			q.asked += (1 - q.asked) * taken / left
			q.owed, left = q.owed-taken, left-taken
			choices = append(choices, Choice{q.Target, []Test{{Seed: q.Server.Seed(), Of: hashRange, N: int(q.asked * hashRange)}}})
		}
	}
	choices[len(choices)-1].Tests = nil
	return choices
}

// SourceHash returns the number from 0 to of-1 that nftables makes of a client's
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
