package nftables

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"stillproxy/internal/plan"
)

// Text returns input for "nft -f" that replaces our table with the plan's, in one step.
func Text(p *plan.Plan) []byte {
	t, _ := wholeTable(p)
	var b bytes.Buffer
	fmt.Fprintf(&b, "add table %[1]s %[2]s\ndelete table %[1]s %[2]s\ntable %[1]s %[2]s {\n", t.ip(), TableName)
	keys := t.since(newTable(t.family)).addElements
	for _, name := range slices.Sorted(maps.Keys(t.sets)) {
		s := t.sets[name]
		kind, lines := "set", []string{"type " + t.datatype(s.key).Name}
		if s.data != nil {
			kind, lines[0] = "map", lines[0]+" : "+t.datatype(s.data).Name
		}
		switch {
		case s.dynamic:
			lines = append(lines, "size "+strconv.Itoa(maxClients), "flags dynamic,timeout")
		case s.interval:
			lines = append(lines, "flags interval")
		case s.counted:
			lines = append(lines, "counter")
		}
		if len(keys[name]) > 0 {
			lines = append(lines, "elements = {")
			for _, k := range slices.Sorted(slices.Values(keys[name])) {
				lines = append(lines, "\t"+t.elementText(elementKey{name, k})+",")
			}
			lines = append(lines, "}")
		}
		writeBlock(&b, kind+" "+name, lines)
	}
	for _, name := range slices.Sorted(maps.Keys(t.chains)) {
		var lines []string
		if h := t.chains[name].hook; h != nil {
			hooks := [...]string{"prerouting", "input", "forward", "output", "postrouting"}
			lines = append(lines, fmt.Sprintf("type %s hook %s priority %d; policy accept;", h.kind, hooks[h.number], h.priority))
		}
		for _, r := range t.chains[name].rules {
			lines = append(lines, r.text)
		}
		writeBlock(&b, "chain "+name, lines)
	}
	b.WriteString("}\n")
	return b.Bytes()
}

func writeBlock(b *bytes.Buffer, head string, lines []string) {
	fmt.Fprintf(b, "\t%s {\n\t\t%s\n\t}\n", head, strings.Join(lines, "\n\t\t"))
}

// elementText needs no escaping: validation leaves only letters, digits and '-' in names.
func (t *table) elementText(k elementKey) string {
	s, e := frameSets[k.set], t.elements[k]
	text := t.fieldsText(s.key, k.key)
	if e.comment != "" {
		text += ` comment "` + e.comment + `"`
	}
	if s.data != nil {
		text += " : " + t.fieldsText(s.data, e.data)
	}
	return text
}
