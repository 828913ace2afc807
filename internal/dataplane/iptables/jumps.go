package iptables

import (
	"context"
	"slices"
	"strconv"
	"strings"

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

// JumpFaults returns what is wrong with our jumps.
func (d Dump) JumpFaults() []JumpFault {
	var faults []JumpFault
	for _, jump := range render.Jumps() {
		table := d[jump.Table.String()]
		if fault, faulty := checkJump(jump, table, table.Rules(jump.From)); faulty {
			faults = append(faults, fault)
		}
	}
	return faults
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

// repairJumps works out each position on the chain as the earlier steps left it.
func (k *Kernel) repairJumps(ctx context.Context, dump Dump, want render.RuleSet) (repaired int, err error) {
	type place struct {
		table render.Table
		chain string
	}
	edited := map[place][]string{}
	// Those to chains that are to go are removed first, and in reverse.
	unwanted := slices.DeleteFunc(render.Jumps(), func(j render.Jump) bool { return has(want, j) })
	slices.Reverse(unwanted)
	for _, jump := range append(unwanted, slices.DeleteFunc(render.Jumps(), func(j render.Jump) bool { return !has(want, j) })...) {
		table, at := dump[jump.Table.String()], place{jump.Table, jump.From}
		rules, known := edited[at]
		if !known {
			rules = table.Rules(jump.From)
		}
		fault, faulty := checkJump(jump, table, rules)
		if !has(want, jump) {
			fault.position, faulty = 0, fault.Copies > 0
		}
		if !faulty {
			continue
		}
		if err := k.repairJump(ctx, fault); err != nil {
			return repaired, err
		}
		repaired++
		if edited[at] = slices.DeleteFunc(rules, func(r string) bool { return r == "-j "+jump.To }); fault.position > 0 {
			edited[at] = slices.Insert(edited[at], fault.position-1, "-j "+jump.To)
		}
	}
	return repaired, nil
}

func (k *Kernel) repairJump(ctx context.Context, f JumpFault) error {
	if !k.tools.nft {
		freeLockFile()
	}
	own := ownWrite{scope: builtIns}
	own.add(f.Table, min(f.position, 1)-f.Copies)
	return k.step(own, 0, func() error {
		if f.Copies > 0 || !k.tools.restoreLocks {
			// One transaction leaves no moment without the jump.
			var move render.Update
			move[f.Table].Commands = append(slices.Repeat([]string{"-D " + f.From + " -j " + f.To}, f.Copies), f.insertion()...)
			return k.tools.restoreText(ctx, move.Text(k.tools.nft), nil)
		}
		return k.tools.runner.call(ctx, k.tools.program(""), func() error {
			if f.last {
				return k.tools.ipt.Append(f.Table.String(), f.From, "-j", f.To)
			}
			return k.tools.ipt.Insert(f.Table.String(), f.From, f.position, "-j", f.To)
		})
	})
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
