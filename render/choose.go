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
	r.Grow(128 * len(targets))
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
	for _, c := range w.service.Choices(targets) {
		r.add(protocol, passing(c.Tests), w.clients("--set", c.Target), w.sendTo(c.Target))
	}
	total := plan.Weight(targets)
	for _, t := range targets {
		if w.service.Balance == services.BalanceRandom {
			r.add(protocol, chance(t.Weight, total), w.clients("--set", t), w.sendTo(t))
		}
		total -= t.Weight
		if t.Own {
			w.ownAddressChain(t)
		}
	}
	if len(targets) == 0 {
		r.add("-j ", otherwise)
	}
	w.chain(prefix+w.hash, &r)
}

// passing matches what passes all tests. Of iptables' ways to hash an address, only the
// cluster match needs neither the packet mark nor a program that each write compiles anew.
func passing(tests []plan.Test) (matches string) {
	for _, t := range tests {
		switch {
		case t.Seed != 0:
			matches += fmt.Sprintf("-m cluster --cluster-local-nodemask 0x%08x --cluster-total-nodes %d --cluster-hash-seed 0x%08x ",
				1<<t.N-1, t.Of, t.Seed)
		case t.Not:
			matches += fmt.Sprintf("-m statistic --mode nth ! --every %d --packet %d ", t.Of, t.N)
		default:
			matches += fmt.Sprintf("-m statistic --mode nth --every %d --packet %d ", t.Of, t.N)
		}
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
