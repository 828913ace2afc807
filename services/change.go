package services

import (
	"bytes"
	"fmt"
	"strings"
)

// Change is a service whose meaning differs between two catalogs. Before is
// nil for one that was added, After for one that was removed.
type Change struct {
	Name          Name
	Before, After *Service
}

// ChangesSince returns what differs from an earlier catalog, sorted by name.
func (c *Catalog) ChangesSince(earlier *Catalog) []Change {
	var changes []Change
	compareTrees(earlier.tree(), c.tree(), func(before, after *entry) {
		switch {
		case before == nil:
			changes = append(changes, Change{Name: after.service.Name, After: after.service})
		case after == nil:
			changes = append(changes, Change{Name: before.service.Name, Before: before.service})
		case before.digest != after.digest || !sameHints(before.service, after.service):
			changes = append(changes, Change{after.service.Name, before.service, after.service})
		}
	})
	return changes
}

// Summary says in a few words what changed, such as
// "ports, endpoints (+10.0.0.3 -10.0.0.2)".
func (c Change) Summary() string {
	switch {
	case c.Before == nil:
		return "added"
	case c.After == nil:
		return "removed"
	}
	var parts []string
	for _, aspect := range aspects {
		if bytes.Equal(aspect.write(nil, c.Before), aspect.write(nil, c.After)) {
			continue
		}
		if aspect.name == "endpoints" {
			parts = append(parts, "endpoints ("+c.endpointSummary()+")")
		} else {
			parts = append(parts, aspect.name)
		}
	}
	// Hints come and go with their endpoints, which is no news.
	if len(parts) == 0 && !sameHints(c.Before, c.After) {
		return "topology hints"
	}
	return strings.Join(parts, ", ")
}

// endpointSummary marks added endpoints with +, removed with - and changed with ~.
func (c Change) endpointSummary() string {
	before, after := endpointRecords(c.Before), endpointRecords(c.After)
	var items []string
	for i := range c.After.Endpoints {
		e := &c.After.Endpoints[i]
		was, known := before[e.String()]
		switch {
		case !known:
			items = append(items, "+"+e.String())
		case was.State != e.State:
			items = append(items, "~"+e.String()+" "+e.State.String())
		case was.record != after[e.String()].record:
			items = append(items, "~"+e.String())
		}
	}
	for i := range c.Before.Endpoints {
		if name := c.Before.Endpoints[i].String(); after[name].Endpoint == nil {
			items = append(items, "-"+name)
		}
	}
	const shown = 6
	if more := len(items) - shown; more > 0 {
		items = append(items[:shown], fmt.Sprintf("and %d more", more))
	}
	return strings.Join(items, " ")
}

type endpointRecord struct {
	*Endpoint
	record string
}

func endpointRecords(s *Service) map[string]endpointRecord {
	ports := sortedPorts(s)
	records := make(map[string]endpointRecord, len(s.Endpoints))
	for i := range s.Endpoints {
		e := &s.Endpoints[i]
		records[e.String()] = endpointRecord{e, string(record(nil).endpoint(s, e, ports))}
	}
	return records
}
