package backend

import (
	"net/netip"
	"strings"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// Comparison holds the kernel's rules of one family beside those of a plan. The
// same code reads both back, so it needs no record of what was written before.
type Comparison struct {
	Family     services.Family
	Have, Want *Rules
	// Changed holds the services that have a rule which differs, and those rules.
	Changed map[services.Name][]string
	// Foreign holds the rules in a service's chains that no plan would have.
	Foreign map[services.Name][]string
	// Strays are what differs and belongs to no service.
	Strays []Change
	// Lines is all that differs. A line starts with "+" for what a sync would write,
	// "-" for what it would delete, or "#" for a table's heading.
	Lines []string
}

// NewComparison returns one that has found no difference yet.
func NewComparison(family services.Family, have, want *Rules) *Comparison {
	return &Comparison{Family: family, Have: have, Want: want, Changed: map[services.Name][]string{}, Foreign: map[services.Name][]string{}}
}

// Action is what a sync would do to a thing.
type Action uint8

// The actions.
const (
	Add Action = iota
	Alter
	Remove
)

// Change is one service, chain, set, jump or route that would not stay as it is.
type Change struct {
	Action  Action
	Subject string
	Details []string
}

// Stray notes a change that belongs to no service, unless it has no details.
func (c *Comparison) Stray(action Action, subject string, details ...string) {
	if c.Family == services.IPv6 {
		subject = "IPv6 " + subject
	}
	if len(details) > 0 {
		c.Strays = append(c.Strays, Change{action, subject, details})
	}
}

// Whole notes that all of some kind of rules would come or go.
func (c *Comparison) Whole(action Action, kind, detail string) {
	c.Strays = append(c.Strays, Change{action, c.Family.String() + " " + kind, []string{detail}})
}

// NoRules is the detail for a kernel that is yet to be written to.
const NoRules = "the kernel has none of stillproxy's chains"

// Table adds the lines of one table, if there are any.
func (c *Comparison) Table(name string, lines []string) {
	if len(lines) > 0 {
		c.Lines = append(append(c.Lines, "# "+c.Family.String()+" "+name), lines...)
	}
}

// Explained returns the frontends that come or go with the changed services, and
// their endpoints. The shared rules for these are no news.
func (c *Comparison) Explained() (frontends map[plan.Socket]bool, endpoints map[netip.Addr]bool) {
	frontends, endpoints = map[plan.Socket]bool{}, map[netip.Addr]bool{}
	for name := range c.Changed {
		sides := map[plan.Socket]int{}
		for side, rules := range [...]*Rules{c.Have, c.Want} {
			s := rules.Service(name)
			for i := 0; s != nil && i < len(s.Ports); i++ {
				for _, f := range s.Ports[i].Frontends {
					sides[f.Socket] |= 1 << side
				}
				for _, t := range s.Ports[i].Targets() {
					endpoints[t.Address.Addr()] = true
				}
			}
		}
		for at, in := range sides {
			if in != 3 {
				frontends[at] = true
			}
		}
	}
	return frontends, endpoints
}

// RuleChanges lists the rules that go, then those that come. It keeps rules in
// one pass, each where it first can, so a chain of any length takes linear time;
// a rule that moves both goes and comes.
func RuleChanges[Rule ~string](have, want []Rule, prefix string) (lines []string) {
	places := map[Rule][]int{}
	for i, r := range want {
		places[r] = append(places[r], i)
	}
	kept, next := make([]bool, len(want)), 0
	for _, r := range have {
		free := places[r]
		for len(free) > 0 && free[0] < next {
			free = free[1:]
		}
		if places[r] = free; len(free) == 0 {
			lines = append(lines, "- "+prefix+string(r))
			continue
		}
		kept[free[0]], next = true, free[0]+1
	}
	for i, r := range want {
		if !kept[i] {
			lines = append(lines, "+ "+prefix+string(r))
		}
	}
	return lines
}

// Labelled splits the "namespace/name:label" that both modes put in comments.
func Labelled(comment string) (name services.Name, label string, ok bool) {
	text, label, _ := strings.Cut(comment, ":")
	if !strings.Contains(text, "/") {
		return name, "", false
	}
	name, err := services.ParseName(text)
	return name, label, err == nil
}
