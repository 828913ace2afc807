package iptables

import (
	"cmp"
	"context"
	"errors"
	"os/exec"
	"slices"
	"strings"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/render"
	"stillproxy/services"
)

// Look reads the kernel's rules of one family. Unless they are needed, it runs no
// program on a host that has none.
func Look(ctx context.Context, family services.Family, needed bool) (Dump, error) {
	return (&Runner{Rules: manyRules}).look(ctx, family, needed)
}

func (r *Runner) look(ctx context.Context, family services.Family, needed bool) (Dump, error) {
	maybe, sure := true, true
	if !needed {
		p := probe{family: family}
		defer p.close()
		maybe, sure = p.inUse()
	}
	if !maybe {
		return nil, nil
	}
	tools, err := r.Open(ctx, family)
	if errors.Is(err, exec.ErrNotFound) && !sure {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return tools.Save(ctx)
}

// HasOurs reports whether there is any chain of ours.
func (d Dump) HasOurs() bool {
	ours := d.Ours()
	return len(ours[render.NAT])+len(ours[render.Filter]) > 0
}

// Listings returns our chains in the kernel and the wanted ones. Of the jumps to
// them, it lists those that a sync would add, move or delete.
func (d Dump) Listings(rules render.RuleSet) (have, want []backend.Listing) {
	faults := d.jumpFaults(func(jump render.Jump) bool {
		_, wanted := rules[jump.Table][jump.To]
		return wanted
	})
	d.addPinned(rules)
	have, want = list(d.Ours()), list(rules)
	for _, f := range faults {
		text := "-A " + f.From + " -j " + f.To
		listing := func(copies int) backend.Listing {
			return backend.Listing{Table: f.Table.String(), Name: f.From, Lines: slices.Repeat([]backend.Line{{Text: text}}, copies)}
		}
		if f.position > 0 {
			want = append(want, listing(1))
			if f.Copies == 1 {
				text += " # in the wrong place"
			}
		}
		if f.Copies > 0 {
			have = append(have, listing(f.Copies))
		}
	}
	return have, want
}

func list(rules render.RuleSet) (listings []backend.Listing) {
	owners := ownersOf(rules[render.NAT])
	for _, table := range render.Tables() {
		listings = append(listings, listChains(table.String(), rules[table], owners)...)
	}
	return listings
}

func listChains(table string, chains render.Chains, owners map[string]services.Name) (listings []backend.Listing) {
	for chain, body := range chains {
		_, hash := render.RoleOf(chain)
		lines := []backend.Line{{Owner: owners[hash], Text: "-N " + chain}}
		for rule := range strings.Lines(body) {
			owner := cmp.Or(owners[hash], ownerOf(rule))
			lines = append(lines, backend.Line{Owner: owner, Text: "-A " + chain + " " + strings.TrimSpace(rule)})
		}
		listings = append(listings, backend.Listing{Table: table, Name: chain, Lines: lines})
	}
	return listings
}

func ownerOf(rule string) services.Name {
	_, comment, _ := strings.Cut(rule, `--comment "`)
	comment, _, _ = strings.Cut(comment, `"`)
	return backend.OwnerIn(comment)
}

// ownersOf finds the service of each chain, by the hash in the chain's name. Only
// the rule that dispatches names a service. It owns every chain behind that rule.
func ownersOf(nat render.Chains) map[string]services.Name {
	owners, seen := map[string]services.Name{}, map[string]bool{}
	var follow func(rule string, owner services.Name)
	follow = func(rule string, owner services.Name) {
		target := render.LastWord(rule)
		_, hash := render.RoleOf(target)
		if hash == "" || seen[target] {
			return
		}
		owners[hash], seen[target] = owner, true
		for next := range strings.Lines(nat[target]) {
			follow(next, owner)
		}
	}
	for _, body := range nat {
		for rule := range strings.Lines(body) {
			if owner := ownerOf(rule); owner.Name != "" {
				follow(rule, owner)
			}
		}
	}
	return owners
}
