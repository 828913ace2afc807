package nftables

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/netfilter"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

// comparer sorts what differs between two tables by its service.
type comparer struct {
	*backend.Comparison
	have, want *table
	lines      []string
}

// Compare tells how the kernel's table differs from the plan's.
func Compare(p *plan.Plan) (*backend.Comparison, error) {
	want, _ := wholeTable(p)
	have, err := look(want)
	if err != nil {
		return nil, err
	}
	have.spell(want)
	c, u := &comparer{Comparison: backend.NewComparison(p.Family, have.rules(), want.rules()), have: have, want: want}, want.since(have)
	for _, misfit := range have.misfits {
		c.lines = append(c.lines, "- "+misfit)
	}
	c.Stray(backend.Alter, "table "+TableName, have.misfits...)
	for _, name := range sorted(u.addSets, u.deleteSets) {
		_, had := have.sets[name]
		c.note("set", name, had, !had, nil)
	}
	for _, name := range sorted(u.writeChains, u.deleteChains) {
		c.compareChain(name)
	}
	c.compareElements(u)
	if c.Table("table "+TableName, c.lines); len(have.chains) == 0 {
		c.Strays = nil
		c.Whole(backend.Add, "rules", backend.NoRules)
	}
	return c.Comparison, nil
}

func sorted(a, b []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}

// spell gives a text to the rules that are not in want's place.
func (t *table) spell(want *table) {
	for name, c := range t.chains {
		wanted := cmp.Or(want.chains[name], &chain{}).rules
		for i, raw := range c.raw {
			if c.rules[i].text != "" {
				continue
			}
			if moved := slices.IndexFunc(wanted, func(r rule) bool { return t.matches(r, raw) }); moved >= 0 {
				c.rules[i] = wanted[moved]
				continue
			}
			// Our words may leave parts out. "nft --handle list" finds the rule.
			handle := binary.BigEndian.Uint64(netfilter.Get(raw, unix.NFTA_RULE_HANDLE))
			c.rules[i].text = fmt.Sprintf("%s # handle %d", strings.Join(t.decode(c, i).words, " "), handle)
		}
	}
}

func (c *chain) texts() (texts []string) {
	for i := 0; c != nil && i < len(c.rules); i++ {
		texts = append(texts, c.rules[i].text)
	}
	return texts
}

func (c *comparer) compareChain(name string) {
	have, want := c.have.chains[name], c.want.chains[name]
	owner, owned := c.note("chain", name, have != nil, want != nil, backend.RuleChanges(have.texts(), want.texts(), ""))
	job, steps := c.have.steps(name)
	for i, step := range steps {
		limits := job == backend.Allow || job == backend.Balancer
		ours := have.rules[i].code != nil || step.Next != "" || step.Target.IsValid() || step.Sticky > 0 ||
			limits && (step.Drop || step.Clients.IsValid() || want == nil) || step.Drop && job == backend.PickLocal
		if owned && !ours {
			c.Foreign[owner] = append(c.Foreign[owner], name+": "+have.rules[i].text)
		}
	}
}

// note takes the change to a chain or set. That of a service is named "job/namespace/name...".
func (c *comparer) note(kind, name string, had, wanted bool, rules []string) (owner services.Name, owned bool) {
	var lines []string
	for _, r := range rules {
		lines = append(lines, r[:2]+name+": "+r[2:])
	}
	action, subject := backend.Alter, kind+" "+name
	switch {
	case !had:
		action, rules, lines = backend.Add, []string{"the " + kind + " is missing"}, slices.Insert(lines, 0, "+ "+subject)
	case !wanted:
		action, rules, lines = backend.Remove, []string{"the " + kind + " is not needed"}, append(lines, "- "+subject)
	}
	c.lines = append(c.lines, lines...)
	if parts := strings.Split(name, "/"); len(parts) > 2 {
		owner = services.Name{Namespace: parts[1], Name: parts[2]}
	}
	if owned = c.isService(owner); owned {
		c.Changed[owner] = append(c.Changed[owner], lines...)
	} else {
		c.Stray(action, subject, rules...)
	}
	return owner, owned
}

func (c *comparer) isService(name services.Name) bool {
	return c.Have.Entries[name] != nil || c.Want.Entries[name] != nil
}

func (c *comparer) compareElements(u *update) {
	// Only a frontend's own element names its service. The others have the same key.
	owners := [2]map[elementKey]services.Name{{}, {}}
	frontend := func(k elementKey) elementKey { return elementKey{string(spaceOfSet(k.set)), k.key} }
	sides := [...]*table{c.have, c.want}
	for side, t := range sides {
		for k, e := range t.elements {
			if name, _, _ := backend.Labelled(e.comment); c.isService(name) {
				owners[side][frontend(k)] = name
			}
		}
	}
	var sets []string
	for name := range frameSets {
		if name != setHairpins {
			sets = append(sets, name)
		}
	}
	// Hairpins come last, as those of the changed services are no news.
	for _, set := range append(sorted(sets, nil), setHairpins) {
		var explained map[netip.Addr]bool
		if set == setHairpins {
			_, explained = c.Explained()
		}
		var strays []string
		for _, key := range sorted(u.deleteElements[set], u.addElements[set]) {
			k := elementKey{set, key}
			addr, _ := netip.AddrFromSlice([]byte(key[:len(key)/2]))
			for side, t := range sides {
				if _, holds := t.elements[k]; !holds {
					continue
				}
				sign, text := [...]string{"- ", "+ "}[side], t.anyElementText(k)
				line := sign + "@" + set + ": " + text
				c.lines = append(c.lines, line)
				if owner := cmp.Or(owners[side][frontend(k)], owners[1-side][frontend(k)]); c.isService(owner) {
					c.Changed[owner] = append(c.Changed[owner], line)
				} else if !explained[addr] {
					strays = append(strays, sign+text)
				}
			}
		}
		c.Stray(backend.Alter, "set "+set, strays...)
	}
}

// anyElementText also takes an element of another shape than ours, such as a wildcard.
func (t *table) anyElementText(k elementKey) string {
	size := func(fields []field) (n int) {
		for _, f := range fields {
			n += [...]int{addressField: int(t.addressSize()), protocolField: 4, portField: 4, verdictField: len(t.elements[k].data)}[f]
		}
		return n
	}
	if s := frameSets[k.set]; len(k.key) != size(s.key) && len(k.key) != 2*size(s.key) || len(t.elements[k].data) != size(s.data) {
		return fmt.Sprintf("%s : %x", cmp.Or(fmt.Sprintf("%x", k.key), "*"), t.elements[k].data)
	}
	return t.elementText(k)
}
