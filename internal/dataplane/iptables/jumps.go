package iptables

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/render"
)

// JumpFault is a jump that is missing, doubled or in the wrong place.
type JumpFault struct {
	render.Jump
	Copies int // how many the chain has
	// position is where it belongs among the rules of others, counting from 1. It
	// is zero for a jump that is to go.
	position int
	last     bool
}

// JumpFaults returns what is wrong with the jumps of iptables mode.
func (d Dump) JumpFaults() []JumpFault {
	return d.jumpFaults(func(render.Jump) bool { return true })
}

// jumpFaults returns the steps that leave just the wanted jumps, each in its place.
// A position counts on the steps before it.
func (d Dump) jumpFaults(wanted func(render.Jump) bool) (faults []JumpFault) {
	// Those that are to go are removed first, and in reverse.
	var order []render.Jump
	for _, jump := range allJumps {
		if wanted(jump) {
			order = append(order, jump)
		} else {
			order = slices.Insert(order, 0, jump)
		}
	}
	edited := [2]map[string][]string{{}, {}}
	for _, jump := range order {
		table, rule := d[jump.Table.String()], "-j "+jump.To
		rules, known := edited[jump.Table][jump.From]
		if !known {
			rules = table.Rules(jump.From)
		}
		fault, faulty := checkJump(jump, table, rules)
		if !wanted(jump) {
			fault.position, faulty = 0, fault.Copies > 0
		}
		if !faulty {
			continue
		}
		faults = append(faults, fault)
		rules = slices.DeleteFunc(rules, func(r string) bool { return r == rule })
		if fault.position > 0 {
			rules = slices.Insert(rules, fault.position-1, rule)
		}
		edited[jump.Table][jump.From] = rules
	}
	return faults
}

var allJumps = render.Jumps()

func holdsJump(table, chain string) bool {
	if table == render.WatchTable {
		return slices.ContainsFunc(render.WatchJumps(), func(j render.Jump) bool { return j.From == chain })
	}
	return slices.ContainsFunc(allJumps, func(j render.Jump) bool { return j.From == chain && j.Table.String() == table })
}

func checkJump(jump render.Jump, table Table, rules []string) (JumpFault, bool) {
	rule := "-j " + jump.To
	at := slices.Index(rules, rule)
	others := slices.DeleteFunc(slices.Clone(rules), func(r string) bool { return r == rule })
	fault := JumpFault{Jump: jump, Copies: len(rules) - len(others), position: 1}
	// A jump is moved only when that changes what packets meet. Else we would
	// fight for ever with other programs that want to be first or last.
	misplaced := false
	switch jump.Placement {
	case render.AtTop:
	case render.AheadOfAccepts:
		misplaced = at > 0 && slices.ContainsFunc(others[:at], letsBy)
	case render.AfterDrops:
		end := acceptPlace(table, others)
		if jump.AheadOf != "" {
			end = dockerPlace(others, jump.AheadOf)
		}
		if end < 0 {
			fault.position = 0
			return fault, fault.Copies > 0
		}
		fault.position, fault.last = end+1, end == len(others)
		misplaced = at > end || at >= 0 && slices.ContainsFunc(others[at:end], func(r string) bool { return mayDrop(table, r) })
	}
	return fault, fault.Copies != 1 || misplaced
}

// dockerForward, from Docker 28 on, drops what comes from outside for a port
// that Docker did not publish.
const dockerForward = "DOCKER-FORWARD"

// dockerPlace returns the index of the jump to a chain of Docker's, or -1.
// We never pass DOCKER-USER, which Docker puts ahead of it.
func dockerPlace(rules []string, prefix string) int {
	at := slices.IndexFunc(rules, func(rule string) bool {
		target, _ := Target(rule)
		return strings.HasPrefix(target, prefix)
	})
	if slices.Contains(rules[at+1:], "-j DOCKER-USER") {
		return -1
	}
	return at
}

func letsBy(rule string) bool {
	target, _ := Target(rule)
	return target == "ACCEPT" || target == "RETURN" || target == dockerForward || isOurs(target) || rejectsAll(rule)
}

func rejectsAll(rule string) bool {
	target, always := Target(rule)
	return always && (target == "REJECT" || target == "DROP")
}

func mayDrop(table Table, rule string) bool {
	target, _ := Target(rule)
	_, isChain := table.Chains[target]
	return target == "REJECT" || target == "DROP" || isChain && !isOurs(target)
}

// acceptPlace returns how many of the rules go ahead of our accepts.
func acceptPlace(table Table, rules []string) int {
	end := slices.IndexFunc(rules, rejectsAll)
	if end < 0 {
		end = len(rules)
	}
	for i := end - 1; i >= 0; i-- {
		if target, _ := Target(rules[i]); target == dockerForward {
			return i
		} else if mayDrop(table, rules[i]) {
			break
		}
	}
	return end
}

// repairJumps comes ahead of the change c, as legacy iptables copies the whole table
// for each jump. It makes the chains that they lead to, empty, and notes that in c.
func (d *driver) repairJumps(ctx context.Context, c render.Change) (int, error) {
	entries := render.RuleSet{{}, {}}
	for _, jump := range allJumps {
		_, exists := c.Before[jump.Table][jump.To]
		if _, written := c.After[jump.Table][jump.To]; written && !exists {
			entries[jump.Table][jump.To], c.Before[jump.Table][jump.To] = "", ""
		}
	}
	if _, err := d.write(ctx, render.Change{After: entries}); err != nil {
		return 0, err
	}
	faults := d.dump.jumpFaults(d.wants)
	for _, f := range faults {
		own := backend.OwnWrite{Scope: backend.Jumps, Commits: 1}
		own.Entries[f.Table] = min(f.position, 1) - f.Copies
		if err := d.watcher.Write(own, func() error { return d.tools.repairJump(ctx, f) }); err != nil {
			return 0, err
		}
	}
	return len(faults), nil
}

func (t *Tools) repairJump(ctx context.Context, f JumpFault) error {
	table := f.Table.String()
	if f.Copies > 0 || !t.restoreLocks {
		// One transaction leaves no moment without the jump.
		return t.restoreText(ctx, render.Update{Table: table, Commands: f.commands()}.Text(t.nft), nil)
	}
	if !t.nft {
		freeLockFile()
	}
	return t.runner.call(ctx, t.program(""), func() error {
		if f.last {
			return t.ipt.Append(table, f.From, "-j", f.To)
		}
		return t.ipt.Insert(table, f.From, f.position, "-j", f.To)
	})
}

// commands returns the lines for iptables-restore that repair the fault.
func (f JumpFault) commands() []string {
	return append(slices.Repeat([]string{"-D " + f.From + " -j " + f.To}, f.Copies), f.insertion()...)
}

func (f JumpFault) insertion() []string {
	switch {
	case f.position == 0:
		return nil
	case f.last:
		return []string{"-A " + f.From + " -j " + f.To}
	}
	return []string{"-I " + f.From + " " + strconv.Itoa(f.position) + " -j " + f.To}
}
