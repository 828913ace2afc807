package diff

import (
	"maps"
	"slices"

	"stillproxy/render"
)

// rules returns the difference rule by rule. A line starts with "+" for what a
// sync would write, "-" for what it would delete, or "#" for a table's heading.
func (d *Difference) rules() (lines []string) {
	for _, f := range d.families {
		for _, table := range render.Tables() {
			var changed []string
			for _, chain := range f.changedChains(table) {
				changed = append(changed, f.chainChanges(table, chain)...)
			}
			for _, fault := range f.jumps {
				if fault.Table == table {
					jump := "-A " + fault.From + " -j " + fault.To
					changed = append(changed, slices.Repeat([]string{"- " + jump}, fault.Copies)...)
					changed = append(changed, "+ "+jump)
				}
			}
			if len(changed) > 0 {
				lines = append(append(lines, "# "+f.version.String()+" "+table.String()), changed...)
			}
		}
	}
	return lines
}

func (f *family) changedChains(table render.Table) []string {
	names := slices.AppendSeq(slices.Clone(f.update[table].Delete), maps.Keys(f.update[table].Write))
	slices.Sort(names)
	return names
}

func (f *family) chainChanges(table render.Table, chain string) []string {
	have, had := f.have[table][chain]
	want, wanted := f.want[table][chain]
	lines := ruleChanges(rulesOf(have), rulesOf(want), "-A "+chain+" ")
	switch {
	case wanted && !had:
		return slices.Insert(lines, 0, "+ -N "+chain)
	case had && !wanted:
		return append(lines, "- -N "+chain)
	}
	return lines
}

// ruleChanges lists the rules that go, then those that come. It keeps rules in
// one pass, each where it first can, so a chain of any length takes linear time;
// a rule that moves both goes and comes.
func ruleChanges(have, want []rule, prefix string) (lines []string) {
	places := map[rule][]int{}
	for i, r := range want {
		places[r] = append(places[r], i)
	}
	kept, next := make([]bool, len(want)), 0
	for _, r := range have {
		free := places[r]
		for len(free) > 0 && free[0] < next {
			free = free[1:]
		}
		if places[r] = free; len(free) == 0 {
			lines = append(lines, "- "+prefix+string(r))
			continue
		}
		kept[free[0]], next = true, free[0]+1
	}
	for i, r := range want {
		if !kept[i] {
			lines = append(lines, "+ "+prefix+string(r))
		}
	}
	return lines
}
