package main

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// The aims: a shape's cost for its size, against the plain one's; and the cost of ten times the input.
const (
	mostForSize = 3
	mostGrowth  = 15
	// A cost below this misses no aim: nobody waits for it, and a single run cannot give its ratios.
	negligible = 50 * time.Millisecond
)

var backendNames = map[column]string{onLegacy: "legacy", onNFT: "nft", native: "nftables"}

type trialID struct {
	shape  string
	column column
	n      int
}

type stepID struct {
	trialID
	step string
}

type shapeResults struct {
	sizes     map[trialID]int
	costs     map[stepID][]time.Duration
	failed    map[stepID]bool
	idleFiles string
}

func (r *shapeResults) add(id trialID, step string, size int, cost time.Duration, failure error) {
	if r.sizes == nil {
		r.sizes, r.costs, r.failed = map[trialID]int{}, map[stepID][]time.Duration{}, map[stepID]bool{}
	}
	key := stepID{id, step}
	r.sizes[id] = size
	r.costs[key] = append(r.costs[key], cost)
	r.failed[key] = r.failed[key] || failure != nil
}

// median is in seconds. It is not ok unless every run did its work.
func (r *shapeResults) median(id trialID, step string) (cost float64, ok bool) {
	costs := slices.Sorted(slices.Values(r.costs[stepID{id, step}]))
	if len(costs) == 0 {
		return 0, false
	}
	return costs[len(costs)/2].Seconds(), !r.failed[stepID{id, step}]
}

// figure is one step of a shape at its large size.
type figure struct {
	cost, forSize, growth float64
	ok                    bool
}

func (r *shapeResults) figure(s shape, col column, step string) figure {
	large, small := trialID{s.name, col, s.large}, trialID{s.name, col, s.large / 10}
	plain := trialID{shapes[0].name, col, shapes[0].large}
	cost, ok := r.median(large, step)
	smallCost, smallOK := r.median(small, step)
	plainCost, plainOK := r.median(plain, step)
	// An input that is smaller than the plain one still pays the fixed costs.
	size := max(float64(r.sizes[large])/float64(r.sizes[plain]), 1)
	return figure{cost, cost / size / plainCost, cost / smallCost, ok && smallOK && plainOK}
}

func (f figure) misses() bool {
	return !f.ok || f.cost >= negligible.Seconds() && (f.forSize > mostForSize || f.growth > mostGrowth)
}

func (f figure) String() string {
	switch {
	case !f.ok:
		return "**failed**"
	case f.misses():
		return fmt.Sprintf("**%.3f (%.1f, %.0f)**", f.cost, f.forSize, f.growth)
	}
	return fmt.Sprintf("%.3f (%.1f, %.0f)", f.cost, f.forSize, f.growth)
}

// tables gives Markdown: every figure, and then the summary for the manual.
func (r *shapeResults) tables() string {
	if r.sizes == nil {
		return ""
	}
	const legend = "\nCPU seconds (times the plain shape for its size, times a tenth of the input). Bold misses an aim.\n\n"
	full := legend + head(append([]string{"shape", "back end"}, steps...)...)
	summary := legend + head("start", "iptables-legacy", "iptables-nft", "nftables", "other steps that miss an aim")
	for _, s := range shapes {
		var starts, misses []string
		for _, col := range ourColumns {
			if r.sizes[trialID{s.name, col, s.large}] == 0 {
				starts = append(starts, "")
				continue
			}
			cells := []string{s.name, backendNames[col]}
			var missed []string
			for _, step := range steps {
				f := r.figure(s, col, step)
				cells = append(cells, f.String())
				if step == "start" {
					starts = append(starts, f.String())
				} else if f.misses() {
					missed = append(missed, step)
				}
			}
			full += row(cells...)
			if missed != nil {
				misses = append(misses, backendNames[col]+": "+strings.Join(missed, ", "))
			}
		}
		if strings.Join(starts, "") != "" {
			summary += row(slices.Concat([]string{s.title}, starts, []string{strings.Join(misses, "; ")})...)
		}
	}
	return full + summary + "\n" + r.idleFiles
}

func row(cells ...string) string { return "| " + strings.Join(cells, " | ") + " |\n" }

func head(cells ...string) string { return row(cells...) + strings.Repeat("|---", len(cells)) + "|\n" }
