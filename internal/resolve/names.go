package resolve

import (
	"net/netip"
	"slices"

	"stillproxy/internal/conditions"
	"stillproxy/services"
)

// Answer is what is known of a host name.
type Answer struct {
	// Addresses are those of the last lookup that gave a valid one, in order.
	Addresses []netip.Addr
	// Name is the full name that gave them, if DNS did.
	Name string
	// Error says what was wrong with the latest lookup.
	Error string
}

func (a Answer) equal(other Answer) bool {
	return a.Name == other.Name && a.Error == other.Error && slices.Equal(a.Addresses, other.Addresses)
}

// Answers holds the names that have been looked up, well or not. It never
// changes once it has been handed on.
type Answers map[string]Answer

// Addresses returns the answers without their errors.
func (a Answers) Addresses() map[string][]netip.Addr {
	all := map[string][]netip.Addr{}
	for host, answer := range a {
		all[host] = answer.Addresses
	}
	return all
}

// AnswersOf is the reverse of Addresses.
func AnswersOf(all map[string][]netip.Addr) Answers {
	answers := Answers{}
	for host, addresses := range all {
		answers[host] = Answer{Addresses: addresses}
	}
	return answers
}

func (a Answers) same(other Answers, host string) bool {
	one, inOne := a[host]
	two, inTwo := other[host]
	return inOne == inTwo && one.equal(two)
}

func (a Answers) lacks(hosts []string) bool {
	return slices.ContainsFunc(hosts, func(host string) bool { _, known := a[host]; return !known })
}

func (a Answers) unresolved(hosts []string) bool {
	return slices.ContainsFunc(hosts, func(host string) bool { return len(a[host].Addresses) == 0 })
}

func hostsOf(endpoints []services.Endpoint) (hosts []string) {
	for i := range endpoints {
		if host := endpoints[i].Host; host != "" {
			hosts = append(hosts, host)
		}
	}
	return hosts
}

// expand replaces each host name with its addresses. A name without any stays
// as an endpoint that is down, for status to show. earlier is what the service
// was last defined with.
func (a *altered) expand(in Input, earlier []services.Endpoint) {
	defined := *a.Service
	// A name often has addresses of both families, where the service has one.
	var served [2]bool
	for family, addr := range [...]netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()} {
		a.Endpoints = []services.Endpoint{{Address: addr}}
		served[family] = !a.Proxied() || a.ProxiedIn(services.Family(family))
	}
	a.Endpoints = defined.Endpoints
	addressesOf := func(e services.Endpoint) []netip.Addr {
		if e.Host == "" {
			return []netip.Addr{e.Address}
		}
		return slices.DeleteFunc(slices.Clone(in.Answers[e.Host].Addresses), func(addr netip.Addr) bool {
			return !served[services.FamilyOf(addr)]
		})
	}
	resolves := func(e services.Endpoint) bool { return len(addressesOf(e)) > 0 }
	if in.LastRun != nil && !slices.ContainsFunc(earlier, resolves) && in.Answers.unresolved(a.hosts) {
		earlier = in.LastRun(a.Name)
	}
	standIns := a.standIns(earlier, resolves)
	a.hosts = append(a.hosts, hostsOf(standIns)...)

	// An address that stands twice keeps its first settings, and a typed one comes first.
	type socket struct {
		address netip.Addr
		port    string
		number  uint16
	}
	seen := map[socket]bool{}
	isNew := func(e *services.Endpoint) (fresh bool) {
		for _, p := range a.Ports {
			if number, serves := e.Serves(p); serves && !seen[socket{e.Address, p.Name, number}] {
				seen[socket{e.Address, p.Name, number}], fresh = true, true
			}
		}
		return fresh || len(a.Ports) == 0
	}
	a.Endpoints = slices.DeleteFunc(slices.Clone(defined.Endpoints), func(e services.Endpoint) bool { return e.Host != "" })
	for i := range a.Endpoints {
		isNew(&a.Endpoints[i])
	}
	add := func(e services.Endpoint) {
		for _, e.Address = range addressesOf(e) {
			if isNew(&e) {
				a.Endpoints = append(a.Endpoints, e)
			}
		}
	}
	var faults []conditions.Condition
	for _, e := range defined.Endpoints {
		if e.Host == "" {
			continue
		}
		answer, known := in.Answers[e.Host]
		addresses := addressesOf(e)
		add(e)
		if len(addresses) == 0 {
			e.State = services.Down
			a.Endpoints = append(a.Endpoints, e)
		}
		switch {
		case !known:
		case len(answer.Addresses) == 0:
			faults = append(faults, a.Problem(services.KeyEndpoints, "endpoint %s gets no traffic, as its lookup failed (%s): check the name and this host's DNS", e.Host, answer.Error))
		case len(addresses) == 0:
			faults = append(faults, a.Problem(services.KeyEndpoints, "endpoint %s gets no traffic, as it has only %s addresses: give the service one too", e.Host, services.FamilyOf(answer.Addresses[0])))
		case answer.Error != "":
			a.raise(nameWarning, a.Problem(services.KeyEndpoints, "the lookup of endpoint %s failed (%s), so its last valid answer is used: check the name and this host's DNS", e.Host, answer.Error))
		}
	}
	own := len(a.Endpoints)
	for _, e := range standIns {
		add(e)
	}
	standsIn := len(a.Endpoints) > own
	for i := 0; standsIn && i < len(faults); i++ {
		faults[i].Message += "; the service keeps its earlier endpoints meanwhile"
	}
	problems, warnings := a.check(in.ServiceRanges)
	_, told := (&altered{Service: &defined}).check(in.ServiceRanges)
	a.raise(nameWarning, slices.DeleteFunc(warnings, func(w conditions.Condition) bool { return slices.Contains(told, w) })...)
	if len(problems) > 0 {
		a.raise(nameInvalid, problems...)
		a.Endpoints = slices.DeleteFunc(a.Endpoints, func(e services.Endpoint) bool { return e.Host != "" })
	}
	if anyUp(a.Endpoints) && !standsIn {
		a.raise(nameWarning, faults...)
	} else {
		a.raise(nameUnresolved, faults...)
	}
}

func (a *altered) raise(code conditions.Code, list ...conditions.Condition) {
	a.conditions = append(a.conditions, code.Of(list...)...)
}

func anyUp(list []services.Endpoint) bool {
	return slices.ContainsFunc(list, func(e services.Endpoint) bool { return e.State != services.Down })
}

// check validates the endpoints that have an address.
func (a *altered) check(serviceRanges []netip.Prefix) (problems, warnings []conditions.Condition) {
	s := *a.Service
	s.Endpoints = slices.DeleteFunc(slices.Clone(s.Endpoints), func(e services.Endpoint) bool { return !e.Address.IsValid() })
	problems, warnings = s.Validate()
	_, more := s.ValidateIn(serviceRanges, nil)
	return problems, append(warnings, more...)
}
