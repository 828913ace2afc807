package doctor

import (
	"fmt"
	"net/netip"
	"strings"

	"stillproxy/internal/cli/screen"
	"stillproxy/services"
)

// A wall is someone else's chain on a hook, in iptables or nftables, with the
// chains that it leads to. A packet gets the benefit of every doubt there: what
// is reported is certain, and a rule that cannot be judged raises no alarm.
type wall struct {
	table, entry string
	hook         string // in lower case
	// translated means that packets have been through the nat table.
	translated bool
	drops      bool // by its policy
	chains     map[string][]rule
}

type rule struct {
	text   string
	tests  []test
	action action
	target string // of a jump or goTo
}

type action uint8

const (
	carryOn action = iota
	accept
	block // drops, rejects or takes the packet
	leave // returns to the calling chain
	jump
	goTo
)

// A test is one match of a rule.
type test func(view) answer

type answer uint8

const (
	no answer = iota
	maybe
	yes
)

func answerOf(holds bool) answer {
	if holds {
		return yes
	}
	return no
}

func unknown(view) answer { return maybe }

func (t test) negated() test { return func(v view) answer { return yes - t(v) } }

func anyOf(tests []test) test {
	return func(v view) (best answer) {
		for _, t := range tests {
			best = max(best, t(v))
		}
		return best
	}
}

// view is a packet as one wall sees it.
type view struct {
	*packet
	translated bool
}

func (v view) destination() netip.AddrPort {
	if v.translated {
		return v.target
	}
	return v.dialled
}

func (v view) isDNAT() bool { return v.translated && v.kind == toService }

func addressIn(destination bool, holds func(netip.Addr) bool) test {
	return func(v view) answer {
		addr := v.source
		if destination {
			addr = v.destination().Addr()
		}
		if !addr.IsValid() {
			return maybe
		}
		return answerOf(holds(addr))
	}
}

// interfaceIs takes a name that may end in the wildcard.
func interfaceIs(outgoing bool, name, wildcard string) test {
	prefix, wild := strings.CutSuffix(name, wildcard)
	return func(v view) answer {
		own := v.in
		if outgoing {
			own = v.out
		}
		if own == "" {
			return maybe
		}
		return answerOf(own == name || wild && strings.HasPrefix(own, prefix))
	}
}

func protocolIs(name string) test {
	protocol, err := services.ParseProtocol(name)
	return func(v view) answer {
		if v.kind == toNeighbour && err == nil {
			return maybe
		}
		return answerOf(err == nil && v.protocol == protocol)
	}
}

func portIn(first, last uint16) test {
	return func(v view) answer {
		if port := v.destination().Port(); port != 0 {
			return answerOf(first <= port && port <= last)
		}
		return maybe
	}
}

func stateIs(name string) test {
	isNew, isDNAT := strings.EqualFold(name, "new"), strings.EqualFold(name, "dnat")
	return func(v view) answer { return answerOf(isNew || isDNAT && v.isDNAT()) }
}

// connmarkIs knows our own bit alone.
func connmarkIs(value, mask uint32) test {
	return func(v view) answer {
		if !v.isDNAT() || mask != v.mark {
			return maybe
		}
		return answerOf(value == mask)
	}
}

// A stop is the place at which a wall stops packets. Without a rule, it is the policy.
type stop struct {
	wall     *wall
	chain    string
	position int // counting from 1
	rule     *rule
}

// walker bounds the work on a host with both many services and many other rules.
type walker struct{ steps int }

const maxSteps = 50_000_000

// walk returns accept, block, or leave where the chain decides nothing. Of the
// ways that a packet may take, the best counts. The kernel refuses loops of chains.
func (w *walker) walk(wall *wall, chain string, v view) (action, stop) {
	rules, mayHaveLeft := wall.chains[chain], false
	for i := range rules {
		r, match := &rules[i], yes
		for j := 0; j < len(r.tests) && match != no; j++ {
			match = min(match, r.tests[j](v))
		}
		if w.steps++; match == no || w.steps > maxSteps {
			continue
		}
		result, at := r.action, stop{wall, chain, i + 1, r}
		if r.action == jump || r.action == goTo {
			if result, at = w.walk(wall, r.target, v); result == leave && r.action == jump {
				continue
			}
		}
		switch {
		case result == accept:
			return accept, stop{}
		case result == carryOn || match == maybe:
			mayHaveLeft = mayHaveLeft || result == leave
		case result == leave || mayHaveLeft:
			return leave, stop{}
		default:
			return block, at
		}
	}
	return leave, stop{}
}

// A blockage is a stop, and the packets of one kind that end there.
type blockage struct {
	stop
	first    *packet
	services map[services.Name]bool
}

// blocks sends every packet of the family against the walls.
func (e *exam) blocks(family services.Family, walls []*wall) (found []*blockage) {
	type key struct {
		stop
		kind packetKind
		port uint16
	}
	var w walker
	known, packets := map[key]*blockage{}, e.packets(family)
	for i := range packets {
		p := &packets[i]
		for _, wall := range walls {
			if !p.meets(wall.hook) || !wall.translated && p.kind != toService {
				continue
			}
			result, at := w.walk(wall, wall.entry, view{p, wall.translated})
			if w.steps > maxSteps {
				e.note("other programs have so many rules that only %d of %d ways to a service were tried against them", i, len(packets))
				return found
			}
			if result == leave && wall.drops {
				result, at = block, stop{wall, wall.entry, len(wall.chains[wall.entry]) + 1, nil}
			}
			if result != block {
				continue
			}
			k := key{stop: at, kind: p.kind}
			if p.kind == toHealthCheck {
				k.port = p.target.Port()
			}
			if known[k] == nil {
				known[k] = &blockage{at, p, map[services.Name]bool{}}
				found = append(found, known[k])
			}
			known[k].services[p.service] = true
		}
	}
	return found
}

func (b *blockage) where(program string) string {
	return fmt.Sprintf("%s %s %s", program, b.wall.table, b.chain)
}

func (b *blockage) effect() string {
	verb := "stops "
	if b.wall.table == "nat" {
		verb = "takes "
	}
	if others := len(b.services) - 1; others > 0 {
		return verb + b.first.String() + " (and " + screen.Count(others, "other service") + ")"
	}
	return verb + b.first.String()
}

func (b *blockage) text() string {
	if b.rule == nil {
		return "its policy is to drop"
	}
	return b.rule.text
}
