package resolve

import (
	"net/netip"
	"slices"

	"stillproxy/services"
)

// limitRules counts what a service's host names add to its rules, and returns the answers to expand
// them with. Where that would pass services.MaxRules, each name keeps one address of each
// family: the service still answers, and costs about what its definition was let in for.
func (st *Stage) limitRules(a *altered, earlier []services.Endpoint) Answers {
	in := st.in
	further := 0
	for _, host := range a.hosts {
		further += max(0, len(in.Answers[host].Addresses)-1)
	}
	none, one := *a.Service, *a.Service
	none.Endpoints, one.Endpoints = nil, a.Endpoints[:1]
	added := further * max(1, one.Rules()-none.Rules())
	total := in.Catalog.Size().Rules + st.addedRules + added
	if added == 0 || total <= services.MaxRules {
		a.addedRules = added
		st.addedRules += added
		return in.Answers
	}
	problem := a.PastMaxRules(total)
	problem.Message += "; until then each of its host names stands for one address"
	a.raise(nameInvalid, problem)
	a.cutShort = true
	cut := Answers{}
	for _, host := range slices.Concat(a.hosts, hostsOf(earlier)) {
		if answer, known := in.Answers[host]; known {
			// Addresses are in order, so each family is one run.
			sameFamily := func(x, y netip.Addr) bool { return x.Is4() == y.Is4() }
			answer.Addresses = slices.CompactFunc(slices.Clone(answer.Addresses), sameFamily)
			cut[host] = answer
		}
	}
	return cut
}
