package render

import (
	"fmt"
	"strconv"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// pickChain sends a connection to one of the targets, or to otherwise if there is none.
func (w *portWriter) pickChain(prefix string, targets []plan.Target, otherwise string) {
	var r rules
	r.Grow(128 * min(len(targets), maxInRow))
	if w.allow != "" {
		r.add("-j ", w.allow)
	}
	if w.port.OnlySYN {
		r.add("-p tcp -m tcp --tcp-flags SYN NONE -j ", chainRefuse)
	}
	protocol := protocolMatch(w.port.Protocol)
	returning := "--update --seconds " + strconv.Itoa(int(w.service.Sticky.Seconds())) + " --reap"
	for _, t := range w.service.Remembering(targets) {
		r.add(protocol, w.clients(returning, t), w.sendTo(t))
	}
	w.addPicks(&r, prefix, "", targets)
	for _, t := range targets {
		if t.Own {
			w.ownAddressChain(t)
		}
	}
	if len(targets) == 0 {
		r.add("-j ", otherwise)
	}
	w.chain(prefix+w.hash, &r)
}

// adder takes a rule that picks a target.
type adder = func(matches string, t plan.Target)

// choose spells the service's balance.
func (w *portWriter) choose(targets []plan.Target, add adder) {
	switch balance := w.service.Balance; {
	case balance == services.BalanceRoundRobin:
		for _, c := range w.service.Choices(targets) {
			add(inTurn(c.Tests), c.Target)
		}
	case balance == services.BalanceSource && len(targets) > 1:
		bySource(w.host.family, targets, add)
	default:
		total := plan.Weight(targets)
		for _, t := range targets {
			add(chance(t.Weight, total), t)
			total -= t.Weight
		}
	}
}

// inTurn matches what passes all counters.
func inTurn(tests []plan.Test) (matches string) {
	for _, t := range tests {
		not := ""
		if t.Not {
			not = "! "
		}
		matches += fmt.Sprintf("-m statistic --mode nth %s--every %d --packet %d ", not, t.Of, t.N)
	}
	return matches
}

// clients acts on the list of a target's clients. It is empty without session affinity.
func (w *portWriter) clients(action string, t plan.Target) string {
	if w.service.Sticky == 0 {
		return ""
	}
	return recent(w.host.family, action, AffinityList(w.service.Name, t.Server))
}
