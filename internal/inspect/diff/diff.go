// Package diff says what a sync would change in the live kernel.
//
// The kernel's rules are compared as text with those that the files ask for. That
// alone decides whether anything differs. The receipt then tells why: an edit of
// the files is the difference between the receipt and the files, in the files' own
// words, and drift is the difference between the kernel and the receipt, as raw lines.
package diff

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"stillproxy/internal/dataplane"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/screen"
	"stillproxy/route"
	"stillproxy/services"
)

// Action is what a sync would do to a thing.
type Action string

// The actions.
const (
	Add    Action = "+"
	Alter  Action = "~"
	Remove Action = "-"
)

// Change is one service, chain, set or route that would not stay as it is.
type Change struct {
	Action  Action
	Subject string
	Details []string
}

// Difference is all that a sync would change.
type Difference struct {
	Services []Change // by name
	Shared   []Change // what belongs to no one service
	Routes   []Change

	lines []line
}

// Compare reads the kernel, and compares it with what in asks for on the host.
// served returns the receipt's catalog, or nil. It is called only if rules differ.
func Compare(look dataplane.Look, in dataplane.Input, host *dataplane.Host, served func() *services.Catalog) (*Difference, error) {
	d, err := compareRules(in.Catalog, served, func(family services.Family, catalog *services.Catalog) (have, want []backend.Listing, err error) {
		in.Catalog = catalog
		return host.Objects(look, family, in)
	})
	if err != nil {
		return nil, err
	}
	wanted, _ := host.Routes()
	d.Routes = compareRoutes(host.Present(), wanted)
	return d, nil
}

func compareRules(wanted *services.Catalog, served func() *services.Catalog, list lister) (*Difference, error) {
	pending, err := compareLines(list, wanted)
	if err != nil || len(pending.lines) == 0 {
		return &Difference{}, err
	}
	// Without a receipt, an edit cannot be told from drift.
	drift, before := pending, cmp.Or(served(), wanted)
	if before != wanted {
		if drift, err = compareLines(list, before); err != nil {
			return nil, err
		}
	}
	d := &Difference{lines: pending.lines}
	for _, name := range slices.SortedFunc(maps.Keys(pending.byService), services.Name.Compare) {
		was, now, action := before.Find(name), wanted.Find(name), Alter
		switch {
		case !pending.inKernel[name]:
			was, action = nil, Add
		case !pending.wanted[name]:
			action = Remove
		}
		details := edits(services.Change{Name: name, Before: was, After: now})
		if len(details) == 0 {
			details = pending.byService[name]
		} else if action == Alter {
			details = append(details, drift.byService[name]...)
		}
		d.Services = append(d.Services, Change{action, name.String(), details})
	}
	// Shared rules follow the services, so only their drift is news. Where the
	// kernel is ahead of the receipt, a chain differs from that and not from the files.
	for subject, change := range pending.shared {
		if len(d.Services) > 0 {
			change = drift.shared[subject]
		}
		if change.Details != nil {
			d.Shared = append(d.Shared, change)
		}
	}
	slices.SortFunc(d.Shared, func(a, b Change) int { return strings.Compare(a.Subject, b.Subject) })
	return d, nil
}

// edits tells in the files' words how a service has changed.
func edits(change services.Change) []string {
	if change.Before == nil && change.After == nil || change.Before == change.After {
		return nil
	}
	return screen.Texts(change.Differences())
}

func change(action Action, subject string, details ...string) Change {
	return Change{action, subject, details}
}

func compareRoutes(present, wanted []route.Route) (changes []Change) {
	forRange := func(list []route.Route, r route.Route) int {
		return slices.IndexFunc(list, func(other route.Route) bool { return other.Range == r.Range })
	}
	for _, r := range wanted {
		if i := forRange(present, r); i < 0 {
			changes = append(changes, change(Add, "route", r.String()))
		} else if !slices.Contains(present, r) {
			changes = append(changes, change(Alter, "route", present[i].String()+" -> "+r.Device))
		}
	}
	for _, r := range present {
		if forRange(wanted, r) < 0 {
			changes = append(changes, change(Remove, "route", r.String()))
		}
	}
	return changes
}

// RulesDiffer reports whether a sync would write any rule or jump.
func (d *Difference) RulesDiffer() bool { return len(d.lines) > 0 }

// Empty reports whether a sync would change nothing.
func (d *Difference) Empty() bool { return !d.RulesDiffer() && len(d.Routes) == 0 }

// Summary counts the changes in one line, such as "2 services to add, 1 route to change".
func (d *Difference) Summary() string {
	var parts []string
	verbs := map[Action]string{Add: "add", Alter: "change", Remove: "remove"}
	for _, action := range []Action{Add, Alter, Remove} {
		n, verb := len(d.services(action)), verbs[action]
		if n > 0 && parts == nil {
			parts = append(parts, screen.Count(n, "service")+" to "+verb)
		} else if n > 0 {
			parts = append(parts, fmt.Sprintf("%d to %s", n, verb))
		}
	}
	if len(d.Shared) > 0 {
		parts = append(parts, "shared rules to change")
	}
	if len(d.Routes) > 0 {
		parts = append(parts, screen.Count(len(d.Routes), "route")+" to change")
	}
	if len(parts) == 0 {
		return "no difference"
	}
	return strings.Join(parts, ", ")
}
