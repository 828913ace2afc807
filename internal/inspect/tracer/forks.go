package tracer

import (
	"maps"
	"net/netip"
	"slices"
)

const (
	// These bound the search behind matches that cannot be judged. Past them,
	// such a match counts as one that could decide.
	maxFutures, maxEndings, maxCopied = 50_000, 1000, 500_000
	// maxWays bounds the packets that rules of chance keep apart at one time.
	maxWays = 10_000
)

// ending is what a client can tell of a packet's way.
type ending struct {
	outcome Outcome
	to      netip.AddrPort
	source  netip.Addr
	stopped bool // by a rule or a route
}

// future is every ending that a packet may come to. Nil means too many to say.
type future map[ending]bool

// alternative is the future behind a rule that a packet passed by unjudged.
type alternative struct {
	future
	previous *alternative
}

// Follow returns the ways that new connections take. A rule that cannot be
// judged is passed by, and added to Doubts if that could be wrong.
func (w *Walk) Follow(h *Host, rules *Ruleset) (ways []Packet) {
	w.host, w.rules, w.calls, w.futures = h, rules, map[position]*position{}, map[state]future{}
	w.followed = map[any]int{}
	c := w.Client
	start := Packet{state: state{Source: c.Source, To: w.To, in: c.Link, offBridge: c.offBridge, Outcome: c.outcome}, Share: 1, Cause: c.cause, walk: w}
	if start.reach(prerouting); !c.Forwarded() {
		start.out = c.Interface
		start.reach(output)
	}
	// Packets that parted at a rule of chance and came to the same state go on as
	// one, or a run of such rules would double them each time.
	for waiting := []Packet{start}; len(waiting) > 0; {
		var next []Packet
		places := map[state]int{}
		wait := func(p Packet, share float64) {
			p.Share *= share
			if i, met := places[p.state]; met {
				next[i].Share += p.Share
			} else {
				places[p.state] = len(next)
				next = append(next, p)
			}
		}
		for _, p := range waiting {
			f := p.advance()
			for ; f != nil && f.truth == unknown; f = p.advance() {
				w.weigh(f, &p)
			}
			switch {
			case p.Outcome == leftOut:
			case f == nil:
				ways = append(ways, p)
			case len(waiting) > maxWays:
				p.stop(Unknown, f.rule)
				ways = append(ways, p)
			default:
				wait(f.matched, 1-f.rule.skips)
				wait(p, f.rule.skips)
			}
		}
		waiting = next
	}
	return ways
}

// weigh notes a rule that cannot be judged, unless both ways end alike.
func (w *Walk) weigh(f *fork, passed *Packet) {
	if with, without := w.future(f.matched), w.future(*passed); with == nil || without == nil || !maps.Equal(with, without) {
		if passed.others = (&alternative{with, passed.others}); !slices.Contains(w.Doubts, f.rule) {
			w.Doubts = append(w.Doubts, f.rule)
		}
	}
}

// Certain reports whether no rule that could not be judged would have let the packet through.
func (p *Packet) Certain() bool {
	for other := p.others; other != nil; other = other.previous {
		for e := range other.future {
			passes := !e.stopped && (e.outcome != Delivered || e.to == p.To || !p.Translated())
			// Where it is not stopped but taken, any other ending is a way out.
			if p.TakenBy() != nil && !p.ending().stopped {
				passes = !e.stopped && e != p.ending()
			}
			if passes {
				return false
			}
		}
		if other.future == nil {
			return false
		}
	}
	return true
}

// future remembers its answers, since the two sides of a fork mostly meet again.
func (w *Walk) future(p Packet) future {
	start := p.state
	p.supposed = true
	if p.Outcome != "" {
		return future{p.ending(): true}
	} else if known, asked := w.futures[start]; asked || len(w.futures) >= maxFutures {
		return known
	}
	w.futures[start] = nil
	if f := p.advance(); f == nil {
		w.futures[start] = future{p.ending(): true}
	} else if with, without := w.future(f.matched), w.future(p); with != nil && without != nil {
		w.futures[start] = w.join(with, without)
	}
	return w.futures[start]
}

// join copies only where each side has an ending of its own, which is rare.
func (w *Walk) join(a, b future) future {
	if len(a) < len(b) {
		a, b = b, a
	}
	for e := range b {
		if a[e] {
			continue
		}
		if len(a)+len(b) >= maxEndings || w.copied >= maxCopied {
			return nil
		}
		a = maps.Clone(a)
		maps.Copy(a, b)
		w.copied += len(a)
		break
	}
	return a
}

func (p *Packet) ending() ending {
	if p.Outcome != Delivered {
		return ending{outcome: p.Outcome, stopped: p.Outcome != Unknown && (p.EndedBy != nil || p.Misroute != nil)}
	}
	return ending{outcome: p.Outcome, to: p.To, source: p.Source}
}
