package explain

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
}

// future is every ending that a packet may come to. Nil means too many to say.
type future map[ending]bool

// walk returns the ways that new flows take. A rule that cannot be judged is
// passed by, and noted if that could be wrong.
func (w *walker) walk(start packet) (ways []packet) {
	// Packets that parted at a rule of chance and came to the same state go on as
	// one, or a run of such rules would double them each time.
	waiting := []packet{start}
	for len(waiting) > 0 {
		var next []packet
		places := map[state]int{}
		wait := func(p packet) {
			if i, met := places[p.state]; met {
				next[i].share += p.share
			} else {
				places[p.state] = len(next)
				next = append(next, p)
			}
		}
		for _, p := range waiting {
			f := w.advance(&p)
			for ; f != nil && f.truth == unknown; f = w.advance(&p) {
				w.weigh(f, p)
			}
			switch {
			case f == nil:
				ways = append(ways, p)
			case len(waiting) > maxWays:
				p.outcome, p.endedBy = Unknown, f.rule
				ways = append(ways, p)
			default:
				f.matched.share *= f.chance
				p.share *= 1 - f.chance
				wait(f.matched)
				wait(p)
			}
		}
		waiting = next
	}
	return ways
}

// weigh notes a rule that cannot be judged, unless both ways end alike.
func (w *walker) weigh(f *fork, passed packet) {
	if slices.Contains(w.doubts, f.rule) {
		return
	}
	if with, without := w.future(f.matched), w.future(passed); with == nil || without == nil || !maps.Equal(with, without) {
		w.doubts = append(w.doubts, f.rule)
	}
}

// future remembers its answers, since the two sides of a fork mostly meet again.
func (w *walker) future(p packet) future {
	start := p.state
	if known, asked := w.futures[start]; asked || len(w.futures) >= maxFutures {
		return known
	}
	w.futures[start] = nil
	f := w.advance(&p)
	if f == nil {
		w.futures[start] = future{p.ending(): true}
	} else if with, without := w.future(f.matched), w.future(p); with != nil && without != nil {
		w.futures[start] = w.join(with, without)
	}
	return w.futures[start]
}

// join copies only where each side has an ending of its own, which is rare.
func (w *walker) join(a, b future) future {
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

func (p *packet) ending() ending {
	if p.outcome != Delivered {
		return ending{outcome: p.outcome}
	}
	return ending{p.outcome, p.to, p.source}
}
