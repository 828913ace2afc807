package iptables

import (
	"bytes"
	"context"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	"stillproxy/render"
	"stillproxy/services"
)

const (
	// A write that names more chains is about speed, and their counters start again.
	maxCarried = 200
	// maxLeft bounds the destinations that are remembered after leaving a chain.
	maxLeft = 32
	// Beyond this many chains, one dump is quicker than a call for each.
	maxListed = 16
)

// Counters holds the connections that a chain of render.Picks has sent on, by
// the last word of its rules. The empty word sums up those no longer told apart.
type Counters map[string]uint64

// Totals keeps the counters that rewriting a chain would lose. The restore that
// rewrites a chain lists it first, which costs no further call. Any goroutine
// may use it.
type Totals struct {
	turn    chan struct{}          // held during a write
	carried [2]map[string]*carried // by family and chain
}

// carried never changes; each rewrite makes a new one.
type carried struct {
	counters Counters
	left     []string // destinations that are not in the chain now, oldest first
}

// NewTotals returns empty totals, for Runner.Totals.
func NewTotals() *Totals {
	return &Totals{turn: make(chan struct{}, 1), carried: [2]map[string]*carried{{}, {}}}
}

// restoreCounted writes an update, and keeps the totals.
func (k *Kernel) restoreCounted(ctx context.Context, update render.Update) error {
	t, nat := k.tools.runner.Totals, update[render.NAT]
	if t == nil {
		t = NewTotals()
	}
	// After a failed write nothing is listed, so the listing can never be what
	// keeps rules out of the kernel.
	carry := k.tools.runner.Totals != nil && k.known && !k.failed && nat.Size() <= maxCarried
	listing := []byte("*nat\n")
	for name := range nat.Write {
		if _, exists := k.have[render.NAT][name]; carry && exists && isPick(name) {
			listing = append(listing, "-S "+name+" -v\n"...)
		}
	}
	var (
		input  = update.Text(k.tools.nft)
		listed strings.Builder
		output io.Writer
	)
	if carry {
		input, output = bytes.Replace(input, []byte("*nat\n"), listing, 1), &listed
	}
	t.turn <- struct{}{}
	defer func() { <-t.turn }()
	whole := func(ctx context.Context) error { return k.tools.restoreText(ctx, input, output) }
	err := k.tools.write(ctx, whole, namedUpdate{render.Filter.String(), update[render.Filter]}, namedUpdate{render.NAT.String(), nat})
	if k.failed = err != nil; k.failed {
		return err
	}
	counters, kept := parseCounters(listed.String()), t.carried[k.tools.family]
	for name, rules := range nat.Write {
		if last, wasListed := counters[name]; wasListed {
			kept[name] = kept[name].plus(last, rules)
		} else if kept[name] != nil {
			kept[name] = &carried{}
		}
	}
	for _, name := range nat.Delete {
		delete(kept, name)
	}
	return nil
}

func isPick(chain string) bool {
	role, _ := render.RoleOf(chain)
	return role == render.RolePick || role == render.RolePickLocal
}

// plus adds the last counters of a chain, which now has the given rules.
func (c *carried) plus(last Counters, rules string) *carried {
	sum := &carried{counters: last}
	if c != nil {
		sum.counters.add(c.counters)
		sum.left = slices.Clone(c.left)
	}
	present := map[string]bool{"": true}
	for rule := range strings.Lines(rules) {
		present[lastWord(rule)] = true
	}
	sum.left = slices.DeleteFunc(sum.left, func(word string) bool { return present[word] })
	for word := range sum.counters {
		if !present[word] && !slices.Contains(sum.left[:min(len(sum.left), maxLeft)], word) {
			sum.left = append(sum.left, word)
		}
	}
	for ; len(sum.left) > maxLeft; sum.left = sum.left[1:] {
		sum.counters[""] += sum.counters[sum.left[0]]
		delete(sum.counters, sum.left[0])
	}
	return sum
}

func (c Counters) add(other Counters) {
	for word, n := range other {
		c[word] += n
	}
}

// Read returns the totals of chains that exist in a family.
func (t *Totals) Read(ctx context.Context, family services.Family, chains []string) (map[string]Counters, error) {
	before, err := t.copyOf(ctx, family)
	if err != nil {
		return nil, err
	}
	counters, err := readCounters(ctx, family, chains)
	if err != nil {
		return nil, err
	}
	after, err := t.copyOf(ctx, family)
	if err != nil {
		return nil, err
	}
	for _, chain := range chains {
		// If it was rewritten meanwhile, what was read may have been carried too.
		if counters[chain] == nil || before[chain] != after[chain] {
			counters[chain] = Counters{}
		}
		if kept := after[chain]; kept != nil {
			counters[chain].add(kept.counters)
		}
	}
	return counters, nil
}

func (t *Totals) copyOf(ctx context.Context, family services.Family) (map[string]*carried, error) {
	select {
	case t.turn <- struct{}{}:
		defer func() { <-t.turn }()
		return maps.Clone(t.carried[family]), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func readCounters(ctx context.Context, family services.Family, chains []string) (map[string]Counters, error) {
	tools, err := (&Runner{Rules: 100_000}).Open(ctx, family)
	if err != nil {
		return nil, err
	}
	if len(chains) > maxListed {
		text, err := tools.read(ctx, []string{"-c", "-t", "nat"}, " -v", func(_, chain string) bool { return isPick(chain) })
		return parseCounters(string(text)), err
	}
	var text strings.Builder
	for _, chain := range chains {
		// The runner bounds the wait for the lock: 1.4.21 takes no seconds.
		if err := tools.runner.run(ctx, nil, &text, tools.program(""), "-w", "-t", "nat", "-S", chain, "-v"); err != nil {
			return nil, err
		}
	}
	return parseCounters(text.String()), nil
}

// parseCounters reads "-A CHAIN ... -c PACKETS BYTES ..." as -S prints it, and
// "[PACKETS:BYTES] -A CHAIN ..." as iptables-save does.
func parseCounters(text string) map[string]Counters {
	chains := map[string]Counters{}
	for line := range strings.Lines(text) {
		if name, starts := strings.CutPrefix(line, "-N "); starts {
			// nft lists the chain again when it has to repeat a transaction.
			chains[strings.TrimSpace(name)] = Counters{}
		}
		packets, rule, _ := strings.Cut(line, "-A ")
		chain, rule, _ := strings.Cut(rule, " ")
		if !isPick(chain) || !strings.Contains(rule, "-j DNAT ") && !strings.Contains(rule, "-g ") {
			continue
		}
		if front, back, inside := strings.Cut(rule, " -c "); inside {
			var rest string
			packets, rest, _ = strings.Cut(back, " ")
			_, rest, _ = strings.Cut(rest, " ")
			rule = front + " " + rest
		}
		packets, _, _ = strings.Cut(strings.TrimPrefix(packets, "["), ":")
		if n, _ := strconv.ParseUint(packets, 10, 64); n > 0 {
			if chains[chain] == nil {
				chains[chain] = Counters{}
			}
			chains[chain][lastWord(rule)] += n
		}
	}
	return chains
}

func lastWord(rule string) string {
	rule = strings.TrimSpace(rule)
	return rule[strings.LastIndexByte(rule, ' ')+1:]
}
