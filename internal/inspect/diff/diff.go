// Package diff says what a sync would change in the live kernel. It compares
// services as the back ends read them back, and knows no rule syntax.
package diff

import (
	"fmt"
	"slices"
	"strings"

	"stillproxy/internal/dataplane"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/screen"
	"stillproxy/route"
	"stillproxy/services"
)

// Difference is all that a sync would change.
type Difference struct {
	Services []backend.Change // by name
	Shared   []backend.Change // what belongs to no one service
	Routes   []backend.Change

	lines []string // rule by rule
}

// Compare reads the kernel, and compares it with what in asks for on the host.
func Compare(look dataplane.Look, in dataplane.Input, host *dataplane.Host) (*Difference, error) {
	var families []*backend.Comparison
	for _, family := range services.Families() {
		c, err := host.Compare(look, family, in)
		if err != nil {
			return nil, err
		} else if c != nil {
			families = append(families, c)
		}
	}
	d := compareRules(families)
	wanted, _ := host.Net.Routes()
	d.Routes = compareRoutes(host.Net.Present(), wanted)
	return d, nil
}

func compareRules(families []*backend.Comparison) *Difference {
	d := &Difference{Services: compareServices(families)}
	for _, c := range families {
		d.Shared, d.lines = append(d.Shared, c.Strays...), append(d.lines, c.Lines...)
	}
	return d
}

func change(action backend.Action, subject string, details ...string) backend.Change {
	return backend.Change{Action: action, Subject: subject, Details: details}
}

func compareRoutes(present, wanted []route.Route) (changes []backend.Change) {
	forRange := func(list []route.Route, r route.Route) int {
		return slices.IndexFunc(list, func(other route.Route) bool { return other.Range == r.Range })
	}
	for _, r := range wanted {
		if i := forRange(present, r); i < 0 {
			changes = append(changes, change(backend.Add, "route", r.String()))
		} else if !slices.Contains(present, r) {
			changes = append(changes, change(backend.Alter, "route", present[i].String()+" -> "+r.Device))
		}
	}
	for _, r := range present {
		if forRange(wanted, r) < 0 {
			changes = append(changes, change(backend.Remove, "route", r.String()))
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
	var byAction [backend.Remove + 1]int
	for _, c := range d.Services {
		byAction[c.Action]++
	}
	for action, n := range byAction {
		verb := [...]string{backend.Add: "add", backend.Alter: "change", backend.Remove: "remove"}[action]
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
