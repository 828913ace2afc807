package nftables

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/netfilter"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

// Listings returns the kernel's table and the plan's.
func Listings(p *plan.Plan) (have, want []backend.Listing, err error) {
	socket, err := netfilter.Open()
	if err != nil {
		return nil, nil, err
	}
	defer socket.Close()
	wanted, _ := wholeTable(p)
	found, err := reader{socket, p.Family}.readAll(wanted)
	if err != nil {
		return nil, nil, fmt.Errorf("cannot read nftables: %w", err)
	}
	if found != nil {
		found.spell(wanted)
		have = found.list()
	}
	return have, wanted.list(), nil
}

func (t *table) list() (listings []backend.Listing) {
	add := func(name string, lines ...backend.Line) {
		listings = append(listings, backend.Listing{Table: "table " + TableName, Name: name, Lines: lines})
	}
	for _, misfit := range t.misfits {
		add("", backend.Line{Text: misfit})
	}
	for name, c := range t.chains {
		owner := ownerOf(name)
		lines := []backend.Line{{Owner: owner, Text: "chain " + name}}
		for _, r := range c.rules {
			lines = append(lines, backend.Line{Owner: owner, Text: name + ": " + r.text})
		}
		add(name, lines...)
	}
	// Only a frontend's own element names its service. The others have the same key.
	owners := map[string]services.Name{}
	for k, e := range t.elements {
		owners[k.key] = cmp.Or(backend.OwnerIn(e.comment), owners[k.key])
	}
	elements := map[string][]backend.Line{}
	for k, e := range t.elements {
		owner := cmp.Or(backend.OwnerIn(e.comment), owners[k.key])
		elements[k.set] = append(elements[k.set], backend.Line{Owner: owner, Text: "@" + k.set + ": " + t.anyElementText(k)})
	}
	for name := range t.sets {
		slices.SortFunc(elements[name], func(a, b backend.Line) int { return strings.Compare(a.Text, b.Text) })
		add("@"+name, slices.Insert(elements[name], 0, backend.Line{Owner: ownerOf(name), Text: "set " + name})...)
	}
	return listings
}

// ownerOf returns the service of a chain or set that is named "job/namespace/name...".
func ownerOf(name string) services.Name {
	if parts := strings.Split(name, "/"); len(parts) > 2 {
		return services.Name{Namespace: parts[1], Name: parts[2]}
	}
	return services.Name{}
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
			d := &decoder{syntax: t.syntax}
			for _, e := range netfilter.All(netfilter.Get(raw, unix.NFTA_RULE_EXPRESSIONS)) {
				d.read(e)
			}
			handle := binary.BigEndian.Uint64(netfilter.Get(raw, unix.NFTA_RULE_HANDLE))
			c.rules[i].text = fmt.Sprintf("%s # handle %d", strings.Join(d.words, " "), handle)
		}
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
