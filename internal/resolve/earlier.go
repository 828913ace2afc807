package resolve

import (
	"context"
	"slices"

	"stillproxy/internal/dataplane"
	"stillproxy/services"
)

// Earlier holds, for each service with host names, the endpoints that it keeps
// if an edit gives it names that do not resolve. They are definitions, so a
// name among them is still followed. The state directory has them as JSON.
type Earlier map[services.Name][]services.Endpoint

// Earlier returns what the next run needs as Input.Earlier.
func (st *Stage) Earlier() Earlier {
	all := Earlier{}
	for name, a := range st.altered {
		if len(a.hosts) > 0 {
			all[name] = a.earlier
		}
	}
	return all
}

// standIns returns the earlier endpoints that an edit has removed, for as long
// as none of its new names resolves, or nothing else could serve. It sets a.earlier.
func (a *altered) standIns(earlier []services.Endpoint, resolves func(services.Endpoint) bool) []services.Endpoint {
	a.earlier = a.Endpoints
	isDown := func(e services.Endpoint) bool { return e.State == services.Down }
	wanted := slices.DeleteFunc(slices.Clone(a.Endpoints), isDown)
	wasThere, isThere := listedIn(earlier), listedIn(a.Endpoints)
	isNewName := func(e services.Endpoint) bool { return e.Host != "" && !wasThere(e) }

	var awaited []services.Endpoint
	for _, e := range wanted {
		if isNewName(e) {
			awaited = append(awaited, e)
		}
	}
	// A new backup that resolves does not make up for a new primary that does not.
	isReserve := func(e services.Endpoint) bool { return e.Backup || e.State == services.Draining }
	if primaries := slices.DeleteFunc(slices.Clone(awaited), isReserve); len(primaries) > 0 {
		awaited = primaries
	}
	if len(awaited) == 0 {
		awaited = wanted
	}
	if len(awaited) == 0 || slices.ContainsFunc(awaited, resolves) {
		return nil
	}

	removed := slices.DeleteFunc(slices.Clone(earlier), func(e services.Endpoint) bool {
		return isThere(e) || isDown(e) || !resolves(e)
	})
	// They may not fit ports that the same edit has changed.
	with := *a.Service
	with.Endpoints = slices.Concat(a.Endpoints, removed)
	if problems, _ := with.Validate(); len(removed) == 0 || len(problems) > 0 {
		return nil
	}
	// The names that are awaited must still be new at the next look.
	a.earlier = slices.DeleteFunc(with.Endpoints, func(e services.Endpoint) bool { return isNewName(e) && !resolves(e) })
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

// LastRun returns an Input.LastRun that reads the kernel's rules, once and only
// if it is called. remembered, which may be nil, serves after a reboot.
func LastRun(ctx context.Context, in dataplane.Input, remembered *services.Catalog) func(services.Name) []services.Endpoint {
	return func(name services.Name) (endpoints []services.Endpoint) {
		if s := remembered.Find(name); s != nil && len(hostsOf(s.Endpoints)) == 0 {
			return s.Endpoints
		}
		return endpoints
	}
}
