package nftables

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
)

// Text returns input for "nft -f" that replaces our table with the plan's, in one step.
func Text(p *plan.Plan) []byte {
	objects, _ := wholeTable(p)
	t := syntax{p.Family}
	var b bytes.Buffer
	fmt.Fprintf(&b, "add table %[1]s %[2]s\ndelete table %[1]s %[2]s\ntable %[1]s %[2]s {\n", t.ip(), TableName)
	elements := elementsBySet(objects)
	for _, name := range namesOf(objects, setKind) {
		s := setIn(objects, name)
		kind, lines := "set", []string{"type " + t.datatype(s.key).Name}
		if s.data != nil {
			kind, lines[0] = "map", lines[0]+" : "+t.datatype(s.data).Name
		}
		switch {
		case s.dynamic:
			lines = append(lines, "size "+strconv.Itoa(s.size), "flags dynamic,timeout")
		case s.interval:
			lines = append(lines, "flags interval")
		case s.counted:
			lines = append(lines, "counter")
		}
		if len(elements[name]) > 0 {
			lines = append(lines, "elements = {")
			for _, k := range elements[name] {
				lines = append(lines, "\t"+t.elementText(k, objects[k])+",")
			}
			lines = append(lines, "}")
		}
		writeBlock(&b, kind+" "+name, lines)
	}
	for _, name := range namesOf(objects, chainKind) {
		var lines []string
		if h := chainIn(objects, name).hook; h != nil {
			hooks := [...]string{"prerouting", "input", "forward", "output", "postrouting"}
			lines = append(lines, fmt.Sprintf("type %s hook %s priority %d; policy accept;", h.kind, hooks[h.number], h.priority))
		}
		for _, r := range chainIn(objects, name).rules {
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

// elementsBySet returns the keys of the elements, in order.
func elementsBySet(objects backend.Objects) map[string][]backend.Key {
	bySet := map[string][]backend.Key{}
	for k := range objects {
		if k.Kind == elementKind {
			bySet[k.Name] = append(bySet[k.Name], k)
		}
	}
	for _, keys := range bySet {
		slices.SortFunc(keys, func(a, b backend.Key) int { return strings.Compare(a.Element, b.Element) })
	}
	return bySet
}

// elementText needs no escaping: validation leaves only letters, digits and '-' in names.
func (s syntax) elementText(k backend.Key, e backend.Object) string {
	definition := frameSets[k.Name]
	text := s.fieldsText(definition.key, k.Element)
	if e.Comment != "" {
		text += ` comment "` + e.Comment + `"`
	}
	if definition.data != nil {
		text += " : " + s.fieldsText(definition.data, e.Text)
	}
	return text
}
