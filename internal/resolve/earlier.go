package resolve

import (
	"slices"

	"stillproxy/services"
)

// keepEarlier returns the earlier endpoints that an edit has removed, for as long
// as none of its new names resolves, or nothing else could serve. It sets a.earlier.
func (a *altered) keepEarlier(earlier []services.Endpoint, resolves func(services.Endpoint) bool) []services.Endpoint {
	a.earlier = a.Endpoints
	wasThere, isThere := listedIn(earlier), listedIn(a.Endpoints)
	isOld := func(e services.Endpoint) bool { return e.Host == "" || wasThere(e) }
	isReserve := func(e services.Endpoint) bool { return e.Backup || e.State == services.Draining }

	// The edit takes effect when one of these resolves: the new primaries, or else the new names, or else any.
	awaited := without(a.Endpoints, isDown)
	if newNames := without(awaited, isOld); len(newNames) > 0 {
		awaited = newNames
		if primaries := without(newNames, isReserve); len(primaries) > 0 {
			awaited = primaries
		}
	}
	if len(awaited) == 0 || slices.ContainsFunc(awaited, resolves) {
		return nil
	}

	removed := without(earlier, func(e services.Endpoint) bool { return isThere(e) || isDown(e) || !resolves(e) })
	// They may not fit ports that the same edit has changed.
	with := *a.Service
	with.Endpoints = slices.Concat(a.Endpoints, removed)
	if problems, _ := with.Validate(); len(removed) == 0 || len(problems) > 0 {
		return nil
	}
	// The names that are awaited must still count as new at the next update.
	a.earlier = without(with.Endpoints, func(e services.Endpoint) bool { return !isOld(e) && !resolves(e) })
	return removed
}

// listedIn returns a test for whether the list has an endpoint's name or address.
func listedIn(list []services.Endpoint) func(services.Endpoint) bool {
	key := func(e services.Endpoint) string { return e.Host + " " + e.Address.String() }
	keys := map[string]bool{}
	for _, e := range list {
		keys[key(e)] = true
	}
	return func(e services.Endpoint) bool { return keys[key(e)] }
}
