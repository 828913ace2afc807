package kube

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"stillproxy/services"
	"stillproxy/services/internal/jsonstream"
)

// translation turns parsed YAML into JSON with every value on its original
// line, so that one reader serves both and its messages point into the YAML.
type translation struct {
	file   string
	json   []byte
	line   int
	budget int
}

// spend is called for all work, as merged aliases can cost much and write nothing.
func (t *translation) spend(n *yaml.Node, depth int) error {
	at := place{t.file, n.Line}
	if depth > services.MaxNesting {
		return at.problem(jsonstream.TooDeep)
	}
	if t.budget -= len(n.Value) + 4; t.budget < 0 {
		return at.problem(fmt.Sprintf("aliases expand the YAML past the limit of 100 times its size, or %d MiB: write the values out", maxExpansion>>20))
	}
	return nil
}

func (t *translation) value(n *yaml.Node, depth int) error {
	if err := t.spend(n, depth); err != nil {
		return err
	}
	for ; t.line < n.Line; t.line++ {
		t.json = append(t.json, '\n')
	}
	switch n.Kind {
	case yaml.AliasNode:
		return t.value(n.Alias, depth)
	case yaml.MappingNode:
		t.json = append(t.json, '{')
		err := t.pairs(n, map[string]*visit{}, depth+1)
		t.json = append(t.json, '}')
		return err
	case yaml.SequenceNode:
		t.json = append(t.json, '[')
		for i, element := range n.Content {
			if i > 0 {
				t.json = append(t.json, ',')
			}
			if err := t.value(element, depth+1); err != nil {
				return err
			}
		}
		t.json = append(t.json, ']')
	default:
		t.scalar(n)
	}
	return nil
}

// visit stands for one pass over a mapping, which may be merged more than once.
type visit byte

// pairs writes a mapping's own keys, then the new ones of those merged into it.
// written gives the visit in which each key was written.
func (t *translation) pairs(n *yaml.Node, written map[string]*visit, depth int) error {
	var merged []*yaml.Node
	own := new(visit)
	for i := 0; i+1 < len(n.Content); i += 2 {
		key, value := n.Content[i], n.Content[i+1]
		if err := t.spend(key, depth); err != nil {
			return err
		}
		switch from := written[key.Value]; {
		case key.ShortTag() == "!!merge":
			merged = append(merged, value)
		case from == own:
			return place{t.file, key.Line}.problem("this key is given twice: remove one, or put a line of --- between two objects")
		case from == nil:
			if len(written) > 0 {
				t.json = append(t.json, ',')
			}
			written[key.Value] = own
			t.text(key.Value)
			t.json = append(t.json, ':')
			if err := t.value(value, depth); err != nil {
				return err
			}
		}
	}
	return t.merge(merged, written, depth+1)
}

func (t *translation) merge(sources []*yaml.Node, written map[string]*visit, depth int) error {
	for _, n := range sources {
		err := t.spend(n, depth)
		if n.Kind == yaml.AliasNode {
			n = n.Alias
		}
		switch {
		case err != nil:
		case n.Kind == yaml.MappingNode:
			err = t.pairs(n, written, depth)
		case n.Kind == yaml.SequenceNode:
			err = t.merge(n.Content, written, depth+1)
		default:
			err = place{t.file, n.Line}.problem("<< merges something that has no keys: give it an alias of a mapping")
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (t *translation) scalar(n *yaml.Node) {
	var number int64
	tag := n.ShortTag()
	// kubectl reads YAML 1.1, in which yes and no are truth values too.
	word := ""
	if n.Style == 0 && len(n.Value) <= len("false") {
		word = strings.ToLower(n.Value)
	}
	switch {
	case tag == "!!null":
		t.json = append(t.json, "null"...)
	case word == "true" || word == "yes" || word == "on":
		t.json = append(t.json, "true"...)
	case word == "false" || word == "no" || word == "off":
		t.json = append(t.json, "false"...)
	case tag == "!!int" && n.Decode(&number) == nil:
		t.json = strconv.AppendInt(t.json, number, 10)
	default:
		t.text(n.Value)
	}
}

func (t *translation) text(s string) {
	quoted, _ := json.Marshal(s) // a string always encodes
	t.json = append(t.json, quoted...)
	t.budget -= len(quoted) - len(s) - len(`""`)
}
