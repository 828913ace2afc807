package resolve

import (
	"net/netip"
	"slices"

	"stillproxy/internal/conditions"
	"stillproxy/services"
)

// HasNames reports whether any endpoint is a host name.
func HasNames(c *services.Catalog) bool {
	return slices.ContainsFunc(c.Services(), func(s *services.Service) bool { return hostsOf(s.Endpoints) != nil })
}

func hostsOf(endpoints []services.Endpoint) (hosts []string) {
	for i := range endpoints {
		if host := endpoints[i].Host; host != "" {
			hosts = append(hosts, host)
		}
	}
	return hosts
}

func isNamed(e services.Endpoint) bool { return e.Host != "" }
func isDown(e services.Endpoint) bool  { return e.State == services.Down }

// without returns a copy of a list that lacks what drop selects.
func without[T any](list []T, drop func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(list), drop)
}

// servesFamily reports whether a service would use an endpoint of this address's family.
func servesFamily(s services.Service, addr netip.Addr) bool {
	s.Endpoints = []services.Endpoint{{Address: addr}}
	return !s.Proxied() || s.ProxiedIn(services.FamilyOf(addr))
}

// expand replaces each host name with its addresses. A name without any stays
// as an endpoint that is down, for status to show. earlier is what the service
// was last defined with.
func (a *altered) expand(answers Answers, earlier []services.Endpoint, serviceRanges []netip.Prefix) {
	defined := *a.Service
	addressesOf := func(e services.Endpoint) []netip.Addr {
		if e.Host == "" {
			return []netip.Addr{e.Address}
		}
		return without(answers[e.Host].Addresses, func(addr netip.Addr) bool { return !servesFamily(defined, addr) })
	}
	kept := a.keepEarlier(earlier, func(e services.Endpoint) bool { return len(addressesOf(e)) > 0 })
	a.hosts = append(a.hosts, hostsOf(kept)...)

	// An address that stands twice keeps its first settings, and a typed one comes first.
	seen := sockets{}
	a.Endpoints = without(defined.Endpoints, isNamed)
	for _, e := range a.Endpoints {
		seen.add(e, a.Ports)
	}
	add := func(e services.Endpoint) {
		for _, e.Address = range addressesOf(e) {
			if seen.add(e, a.Ports) {
				a.Endpoints = append(a.Endpoints, e)
			}
		}
	}
	var unresolved []conditions.Condition
	for _, e := range defined.Endpoints {
		if e.Host == "" {
			continue
		}
		answer, known := answers[e.Host]
		if len(addressesOf(e)) > 0 {
			add(e)
			if answer.Error != "" {
				a.raise(nameWarning, a.Problem(services.KeyEndpoints,
					"the lookup of endpoint %s failed (%s), so its last valid answer is used"+checkDNS, e.Host, answer.Error))
			}
			continue
		}
		e.State = services.Down
		a.Endpoints = append(a.Endpoints, e)
		if known {
			unresolved = append(unresolved, a.Problem(services.KeyEndpoints,
				"endpoint %s gets no traffic, as %s", e.Host, answer.whyUnusable()))
		}
	}
	own := len(a.Endpoints)
	for _, e := range kept {
		add(e)
	}
	code := nameWarning
	if len(a.Endpoints) > own {
		code = nameUnresolved
		for i := range unresolved {
			unresolved[i].Message += "; the service keeps its earlier endpoints meanwhile"
		}
	}

	problems, warnings := validate(*a.Service, serviceRanges)
	_, ofDefinition := validate(defined, serviceRanges)
	a.raise(nameWarning, without(warnings, func(w conditions.Condition) bool { return slices.Contains(ofDefinition, w) })...)
	if len(problems) > 0 {
		a.raise(nameInvalid, problems...)
		a.Endpoints = without(a.Endpoints, isNamed)
	}
	if len(without(a.Endpoints, isDown)) == 0 {
		code = nameUnresolved
	}
	a.raise(code, unresolved...)
}

const checkDNS = ": check the name and this host's DNS"

func (a Answer) whyUnusable() string {
	if len(a.Addresses) == 0 {
		return "its lookup failed (" + a.Error + ")" + checkDNS
	}
	return "it has only " + services.FamilyOf(a.Addresses[0]).String() + " addresses: give the service one too"
}

// sockets is a set of endpoints' addresses, each with a port of the service and its target port.
type sockets map[socket]bool

type socket struct {
	address netip.Addr
	port    string
	number  uint16
}

// add reports whether the endpoint brings anything new.
func (seen sockets) add(e services.Endpoint, ports []services.Port) bool {
	before := len(seen)
	for _, p := range ports {
		if number, serves := e.Serves(p); serves {
			seen[socket{e.Address, p.Name, number}] = true
		}
	}
	return len(seen) > before || len(ports) == 0
}

func (a *altered) raise(code conditions.Code, list ...conditions.Condition) {
	a.conditions = append(a.conditions, code.Of(list...)...)
}

// validate checks a service with those of its endpoints that have an address.
func validate(s services.Service, serviceRanges []netip.Prefix) (problems, warnings []conditions.Condition) {
	s.Endpoints = without(s.Endpoints, func(e services.Endpoint) bool { return !e.Address.IsValid() })
	problems, warnings = s.Validate()
	_, more := s.ValidateIn(serviceRanges, nil)
	return problems, append(warnings, more...)
}
