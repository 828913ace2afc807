package render

import (
	"fmt"
	"math"
	"slices"
	"strconv"

	"golang.org/x/net/bpf"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// BalanceSource is rendezvous hashing in classic BPF. iptables' other hashes will not do:
// HMARK overwrites the packet mark, and the cluster match reads only 32 bits of an IPv6
// address and changed its result in Linux 4.1.
//
// A target's score is the client's hash times the target's seed, divided by a number that
// follows from its weight. The lowest wins, so a target that leaves changes no other's wins.
// A target's one rule compares its score with those of all that follow.
//
// That grows with the square of the targets. Among many, it is enough for each rule to
// take its share of what is left: few clients then move, as all shares change little.
//
// Nodes of two releases must choose alike: nothing in this file may change its results.
const (
	// Between these numbers of targets, the clients go over bit by bit from scores to shares.
	fewTargets, manyTargets = 32, 72
	maxInstructions         = 64 // of one bpf match
	golden                  = 0x9e3779b1
)

// bySource adds the rules that pick among the targets, of which there is at least one.
func bySource(family services.Family, targets []plan.Target, add adder) {
	if crowd := len(targets) - fewTargets; crowd > 0 {
		byShares(family, targets, among(golden, crowd, manyTargets-fewTargets), add)
	}
	if len(targets) >= manyTargets {
		return
	}
	targets, hash := plan.HeaviestFirst(targets), clientHash(family)
	var scores [][]bpf.Instruction
	for i, divisor := range divisors(targets) {
		scores = append(scores, append(hashTimes(targets[i].Server.Seed()), bpf.ALUOpConstant{Op: bpf.ALUOpDiv, Val: divisor}))
	}
	for i, t := range targets {
		own, matches := append(slices.Concat(hash, scores[i]), bpf.TAX{}), ""
		// A comparison takes four instructions, and the two ends one each.
		for others := range slices.Chunk(scores[i+1:], (maxInstructions-len(own)-2)/4) {
			var checks []bpf.Instruction
			for _, score := range others {
				checks = append(append(checks, score...), bpf.JumpIfX{Cond: bpf.JumpGreaterOrEqual})
			}
			matches += program(own, checks)
		}
		add(matches, t)
	}
}

// byShares has each target take its share of what is left, among the clients that pass the checks.
func byShares(family services.Family, targets []plan.Target, checks []bpf.Instruction, add adder) {
	hash, left := clientHash(family), plan.Weight(targets)
	for _, t := range plan.HeaviestFirst(targets) {
		add(program(hash, slices.Concat(checks, among(t.Server.Seed(), t.Weight, left))), t)
		left -= t.Weight
	}
}

// clientHash leaves a hash of the source address in the accumulator, and in the first word of memory.
func clientHash(family services.Family) (code []bpf.Instruction) {
	stir := []bpf.Instruction{bpf.ALUOpConstant{Op: bpf.ALUOpMul, Val: golden}, bpf.TAX{}}
	for i, offset := range [...][]uint32{{12}, {8, 12, 16, 20}}[family] {
		code = append(code, bpf.LoadAbsolute{Off: offset, Size: 4})
		if i > 0 {
			code = append(code, bpf.ALUOpX{Op: bpf.ALUOpAdd})
		}
		code = append(code, stir...)
	}
	return append(code, bpf.ALUOpConstant{Op: bpf.ALUOpShiftRight, Val: 15}, bpf.ALUOpX{Op: bpf.ALUOpXor}, bpf.StoreScratch{})
}

func hashTimes(seed uint32) []bpf.Instruction {
	return []bpf.Instruction{bpf.LoadScratch{}, bpf.ALUOpConstant{Op: bpf.ALUOpMul, Val: seed}}
}

// among checks that the client is among weight out of every total. It is nil if all are.
func among(seed uint32, weight, total int) []bpf.Instruction {
	if weight >= total {
		return nil
	}
	return append(hashTimes(seed), bpf.JumpIf{Cond: bpf.JumpGreaterOrEqual, Val: uint32(uint64(weight) << 32 / uint64(total))})
}

// program spells a match for the clients that pass all checks, which may be none. A
// comparison with a constant passes if it is false, and one with the X register if it is true.
func program(start, checks []bpf.Instruction) string {
	if len(checks) == 0 {
		return ""
	}
	code, _ := bpf.Assemble(slices.Concat(start, checks, []bpf.Instruction{bpf.RetConstant{Val: 1}, bpf.RetConstant{}}))
	text := fmt.Append(nil, `-m bpf --bytecode "`, len(code))
	for i, c := range code {
		switch toFailure := uint8(len(code) - i - 2); c.Op {
		case 0x35: // jge #k
			c.Jt = toFailure
		case 0x3d: // jge x
			c.Jf = toFailure
		}
		for j, field := range [...]uint32{uint32(c.Op), uint32(c.Jt), uint32(c.Jf), c.K} {
			text = strconv.AppendUint(append(text, ",   "[j]), uint64(field), 10)
		}
	}
	return string(text) + `" `
}

// divisors returns what each target's score must be divided by, for it to win as often as
// its weight says. The weights alone would give too much to the heaviest, which comes first.
func divisors(targets []plan.Target) (list []uint32) {
	const rounds, steps, smallest = 12, 32, 64
	if targets[0].Weight == targets[len(targets)-1].Weight {
		return slices.Repeat([]uint32{smallest}, len(targets))
	}
	speeds := make([]float64, len(targets))
	for i, t := range targets {
		speeds[i] = float64(t.Weight)
	}
	for range rounds {
		// A target wins in proportion to its speed, times the sum over all scores of the chance that no other has less.
		unbeaten, fastest := make([]float64, len(targets)), slices.Max(speeds)
		for step := range steps {
			score, nobody := (float64(step)+0.5)/steps/fastest, 1.0
			for _, speed := range speeds {
				nobody *= 1 - score*speed
			}
			for i, speed := range speeds {
				unbeaten[i] += nobody / (1 - score*speed)
			}
		}
		for i, t := range targets {
			speeds[i] = math.Sqrt(speeds[i] * float64(t.Weight) / unbeaten[i])
		}
	}
	for _, speed := range speeds {
		list = append(list, uint32(math.Round(smallest*speed/speeds[len(speeds)-1])))
	}
	return list
}
