package kube

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"stillproxy/services"
	"stillproxy/services/internal/jsonstream"
)

const (
	// MaxYAML is the size limit of YAML, which cannot be streamed.
	MaxYAML = 32 << 20
	// The parser takes some 200 bytes for each value, however short. kubectl's
	// output of MaxYAML has some two thirds as many separators.
	maxSeparators = 2_500_000
	// maxExpansion bounds what aliases make of a file.
	maxExpansion = 3 * MaxYAML
)

// ReadYAML reads Kubernetes objects and lists of them, in any number of
// documents. file is for messages.
func ReadYAML(ctx context.Context, file string, r io.Reader) (*Objects, error) {
	limited := &io.LimitedReader{R: r, N: MaxYAML + 1}
	text, err := io.ReadAll(jsonstream.Text(limited))
	if err != nil {
		return nil, err
	}
	if limited.N == 0 || separators(text) > maxSeparators {
		return nil, place{file: file}.problem(fmt.Sprintf("the YAML is past the limit of %d MiB or %d values: export JSON instead, with -o json", MaxYAML>>20, maxSeparators))
	}
	// Files joined with cat keep their byte order marks.
	text = bytes.ReplaceAll(text, []byte("\ufeff"), nil)

	t := translation{file: file, line: 1, budget: min(maxExpansion, 1<<20+100*len(text))}
	decoder := yaml.NewDecoder(cancellable{ctx, bytes.NewReader(text)})
	for {
		var document yaml.Node
		err := decoder.Decode(&document)
		switch {
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case errors.Is(err, io.EOF) && len(t.json) == 0:
			return &Objects{content{File: file}}, nil
		case errors.Is(err, io.EOF):
			return ReadJSON(ctx, file, bytes.NewReader(t.json))
		case err != nil:
			return nil, yamlProblem(file, err)
		}
		for _, root := range document.Content {
			if root.ShortTag() == "!!null" {
				continue
			}
			if err := t.value(root, 0); err != nil {
				return nil, err
			}
			t.json = append(t.json, ' ')
		}
	}
}

// separators counts the signs that can start a value, or a key and its value.
func separators(text []byte) (n int) {
	for i, c := range text {
		switch c {
		case ',', '[', '{':
			n++
		case ':', '-', '?':
			if i+1 < len(text) && text[i+1] <= ' ' {
				n++
			}
		}
	}
	return n
}

type cancellable struct {
	ctx context.Context
	io.Reader
}

func (c cancellable) Read(p []byte) (int, error) {
	if err := c.ctx.Err(); err != nil {
		return 0, err
	}
	return c.Reader.Read(p)
}

var yamlError = regexp.MustCompile(`(?s)^yaml: (?:line (\d+): )?(.*)`)

func yamlProblem(file string, err error) error {
	at, cause := place{file: file}, "it cannot be parsed"
	if match := yamlError.FindStringSubmatch(err.Error()); match != nil {
		at.line, _ = strconv.Atoi(match[1])
		cause = match[2]
	}
	switch {
	case strings.Contains(cause, "exceeded max depth"):
		return at.problem(jsonstream.TooDeep)
	case strings.HasPrefix(cause, "unknown anchor"):
		// The parser's only message that quotes the input, which may be a password.
		return at.problem("a value starts with * but names no anchor: put it in quotes")
	}
	return at.problem("this is not valid YAML (" + cause + "): check the quotes and the indentation, which takes spaces and no tabs")
}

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
