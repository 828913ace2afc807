// Package diff says what a sync would change in the live kernel.
//
// The kernel's rules and the rendered ones are read back into services by the
// same code, so the comparison needs no record of what was applied before.
package diff

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"stillproxy/internal/cli/screen"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/dataplane/iptables"
	"stillproxy/render"
	"stillproxy/route"
	"stillproxy/services"
)

// Action is what a sync would do to a thing.
type Action uint8

// The actions.
const (
	Add Action = iota
	Alter
	Remove
)

// Change is one service, chain, jump or route that would not stay as it is.
type Change struct {
	Action  Action
	Subject string
	Details []string
}

// Difference is all that a sync would change.
type Difference struct {
	Services []Change // by name
	Shared   []Change // chains of no one service, and the jumps to them
	Routes   []Change

	families []family
}

// family holds both sides for one address family.
type family struct {
	version    services.Family
	have, want render.RuleSet
	update     render.Update
	jumps      []iptables.JumpFault
}

// Compare reads the kernel, and compares it with what in asks for on the site.
func Compare(ctx context.Context, in dataplane.Input, site *dataplane.Site) (*Difference, error) {
	var families []family
	for _, f := range services.Families() {
		// The kernel may hold a large rule set however small the catalog is.
		tools, err := (&iptables.Runner{Rules: 100_000}).Open(ctx, f)
		var dump iptables.Dump
		if err == nil {
			dump, err = tools.Save(ctx)
		}
		have := dump.Ours()
		switch {
		case !in.Needs(f) && isEmpty(have):
			continue
		case err != nil:
			return nil, err
		}
		want := dump.WithPinned(iptables.Render(site.Plan(f, in), tools.RandomFully(), nil).Rules)
		families = append(families, family{f, have, want, want.Since(have), dump.JumpFaults()})
	}
	d := compareRules(families)
	wanted, _ := site.Net.Routes()
	d.Routes = compareRoutes(site.Net.Present(), wanted)
	return d, nil
}

func isEmpty(rules render.RuleSet) bool { return len(rules[render.NAT])+len(rules[render.Filter]) == 0 }

func compareRules(families []family) *Difference {
	d := &Difference{families: families}
	var readings []*reading
	if slices.ContainsFunc(families, func(f family) bool { return f.update.Size() > 0 }) {
		for i := range families {
			readings = append(readings, read(&families[i]))
		}
	}
	var endpoints map[string]bool
	d.Services, endpoints = compareServices(readings)
	for _, r := range readings {
		d.Shared = append(d.Shared, r.sharedChanges(endpoints)...)
	}
	for _, f := range families {
		if !isEmpty(f.have) {
			for _, fault := range f.jumps {
				d.Shared = append(d.Shared, f.jumpChange(fault))
			}
		}
	}
	return d
}

func compareRoutes(present, wanted []route.Route) (changes []Change) {
	forRange := func(list []route.Route, r route.Route) int {
		return slices.IndexFunc(list, func(other route.Route) bool { return other.Range == r.Range })
	}
	for _, r := range wanted {
		if i := forRange(present, r); i < 0 {
			changes = append(changes, Change{Add, "route", []string{r.String()}})
		} else if !slices.Contains(present, r) {
			changes = append(changes, Change{Alter, "route", []string{present[i].String() + " -> " + r.Device}})
		}
	}
	for _, r := range present {
		if forRange(wanted, r) < 0 {
			changes = append(changes, Change{Remove, "route", []string{r.String()}})
		}
	}
	return changes
}

// RulesDiffer reports whether a sync would write any rule or jump.
func (d *Difference) RulesDiffer() bool {
	return slices.ContainsFunc(d.families, func(f family) bool { return f.update.Size()+len(f.jumps) > 0 })
}

// Empty reports whether a sync would change nothing.
func (d *Difference) Empty() bool { return !d.RulesDiffer() && len(d.Routes) == 0 }

// Summary counts the changes in one line, such as "2 services to add, 1 route to change".
func (d *Difference) Summary() string {
	var parts []string
	var byAction [Remove + 1]int
	for _, c := range d.Services {
		byAction[c.Action]++
	}
	for action, n := range byAction {
		verb := [...]string{Add: "add", Alter: "change", Remove: "remove"}[action]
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
