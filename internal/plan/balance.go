package plan

import (
	"cmp"
	"math/big"
	"slices"

	"stillproxy/services"
)

// Choice is one rule of a pick. A connection takes the first Choice whose Tests all
// pass. A target may have several, and the last has no Test.
type Choice struct {
	Target
	Tests []Test
}

// Test looks at a number from 0 to Of-1.
//
// With a Seed, that is SourceHash of the client, and the test passes below N. Without,
// it is a count of the connections that reach the test, which passes at N, or with Not at all others.
type Test struct {
	Seed  uint32
	Of, N int
	Not   bool
}

// Choices returns the rules that pick among the targets. There are none for
// BalanceRandom, which each proxy mode spells in a way of its own, as iptables mode does BalanceSource.
func (s *Service) Choices(targets []Target) []Choice {
	switch {
	case len(targets) == 0 || s.Balance == services.BalanceRandom:
		return nil
	case s.Balance == services.BalanceRoundRobin || len(targets) == 1:
		return inTurn(targets)
	}
	return bySource(targets)
}

// Weight returns that of all targets together.
func Weight(targets []Target) (sum int) {
	for _, t := range targets {
		sum += t.Weight
	}
	return sum
}

// inTurn gives each target one rule, which takes its weight out of the connections
// that are left. The lightest comes first, so no rule but the last takes two in a row.
func inTurn(targets []Target) (choices []Choice) {
	left, counters := Weight(targets), 0
	for _, t := range slices.SortedStableFunc(slices.Values(targets), func(a, b Target) int { return cmp.Compare(a.Weight, b.Weight) }) {
		tests := turns(t.Weight, left)
		for i := range tests {
			// Steps of the golden ratio spread the counters' turns over the round.
			tests[i].N = tests[i].Of * (counters * 618 % 1000) / 1000
			counters++
		}
		choices = append(choices, Choice{t, tests})
		left -= t.Weight
	}
	return choices
}

// turns passes weight out of every total connections. A counter can only pass or
// skip one in so many, so 2 of 5 is "skip one in 5, then pass one in 2".
func turns(weight, total int) (tests []Test) {
	// A share that needs a numerator above 255 is rounded, to keep the tests few.
	share := big.NewRat(int64(weight), int64(total))
	scale := 1 + share.Num().Int64()>>8
	weight, total = int(share.Num().Int64()/scale), int(share.Denom().Int64()/scale)
	for total%weight > 0 {
		skipped := total % weight
		for total%skipped > 0 {
			skipped--
		}
		tests = append(tests, Test{Of: total / skipped, Not: true})
		total -= skipped
	}
	if total > weight {
		tests = append(tests, Test{Of: total / weight})
	}
	return tests
}

// WithoutHash returns the plan for a kernel that cannot hash an address.
func (p *Plan) WithoutHash() *Plan {
	other, host := *p, *p.Host
	other.Host, host.NoHash = &host, true
	return &other
}

// Hashes reports whether any service has BalanceSource, or several source addresses.
func (p *Plan) Hashes() bool {
	return slices.ContainsFunc(p.Catalog.Services(), func(s *services.Service) bool {
		return s.Balance == services.BalanceSource || len(addressesIn(p.Family, s.SourceAddress.Pool)) > 1
	})
}
