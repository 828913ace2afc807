package tomlvalue

import (
	"bytes"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"
)

// node is a table, a list or a single value. The texts of all nodes share
// blocks of memory, so one that is kept for long had better be cloned.
type node struct {
	key      string // empty for an item of a list
	text     string // of a single value
	children []*node
	line     int
	// kind is Table for an inline table too, and ArrayTable for a list made by [[headers]].
	kind unstable.Kind
	// defined is false for a table that only its children have named so far.
	defined bool
	depth   uint8
}

type childKey struct {
	parent *node
	key    string
}

// builder makes nodes of the library's statements. The library's own decoder
// would lose the order of the keys, and their lines. Its parser's API may change
// between versions; a test compares the result with another library's.
type builder struct {
	data   []byte
	byKey  map[childKey]*node // the children of each table, but for its first few
	spare  []node             // allocated together
	texts  strings.Builder
	header []string // the last one that was read

	offset, line int
	err          error
}

var errTooDeep = fmt.Errorf("nesting of lists, tables or dotted keys is past the limit of %d levels: a service needs at most 6", MaxNesting)

// build returns the top-level table, or the first error.
func build(data []byte) (*node, *Fault) {
	b := builder{data: data, byKey: map[childKey]*node{}, line: 1}
	root := &node{kind: unstable.Table}
	table := root
	var parser unstable.Parser
	parser.Reset(data)
	for b.err == nil && parser.NextExpression() {
		if statement := parser.Expression(); statement.Kind == unstable.KeyValue {
			b.assign(table, statement)
		} else {
			table = b.open(root, statement)
		}
	}
	if syntax, ok := errors.AsType[*unstable.ParserError](parser.Error()); ok {
		b.advance(parser.Range(syntax.Highlight))
		b.explain(syntax.Message)
	}
	if b.err != nil {
		return nil, &Fault{Line: b.line, Table: b.header, Message: b.err.Error()}
	}
	return root, nil
}

func (b *builder) text(data []byte) string {
	b.texts.Write(data)
	return b.texts.String()[b.texts.Len()-len(data):]
}

// advance moves on to a place, which is never before the last one.
func (b *builder) advance(to unstable.Range) {
	offset := max(b.offset, int(to.Offset))
	b.line += bytes.Count(b.data[b.offset:offset], []byte("\n"))
	b.offset = offset
}

// open returns the table that a header starts.
func (b *builder) open(root *node, header *unstable.Node) *node {
	b.header = b.header[:0]
	for keys := header.Key(); keys.Next() && len(b.header) < 2; {
		b.header = append(b.header, b.text(keys.Node().Data))
	}
	n := b.find(root, header.Key())
	if header.Kind == unstable.Table {
		b.define(n, false)
		return n
	}
	if n.kind != unstable.ArrayTable {
		b.define(n, true)
		n.kind = unstable.ArrayTable
	}
	return b.add(n, "")
}

func (b *builder) assign(table *node, statement *unstable.Node) {
	n := b.find(table, statement.Key())
	b.define(n, true)
	b.fill(n, statement.Value())
}

// find follows a dotted key, and adds the tables that are missing.
func (b *builder) find(n *node, keys unstable.Iterator) *node {
	for b.err == nil && keys.Next() {
		b.advance(keys.Node().Raw)
		if n.kind == unstable.ArrayTable {
			n = n.children[len(n.children)-1]
		} else if n.kind != unstable.Table {
			b.define(n, true)
		}
		n = b.child(n, keys.Node().Data)
	}
	return n
}

// child returns a table's child, which it adds if need be.
func (b *builder) child(table *node, key []byte) *node {
	const few = 8
	for _, n := range table.children[:min(few, len(table.children))] {
		if n.key == string(key) {
			return n
		}
	}
	place := childKey{table, b.text(key)}
	if len(table.children) < few {
		return b.add(table, place.key)
	}
	if b.byKey[place] == nil {
		b.byKey[place] = b.add(table, place.key)
	}
	return b.byKey[place]
}

// define refuses a second definition. Only a header may follow its table's children.
func (b *builder) define(n *node, isValue bool) {
	if b.err == nil && (n.defined || isValue && len(n.children) > 0) {
		b.err = fmt.Errorf("%s is given twice, as it is already defined on line %d: give each key and table once", Quote(n.key), n.line)
	}
	n.defined = true
}

func (b *builder) add(parent *node, key string) *node {
	switch {
	case parent.depth >= MaxNesting:
		b.err = errTooDeep
	case len(key) > maxKeyLength:
		b.err = fmt.Errorf("a key is longer than the limit of %d bytes: shorten it", maxKeyLength)
	}
	if len(b.spare) == 0 {
		b.spare = make([]node, 64)
	}
	n := &b.spare[0]
	*n, b.spare = node{key: key, line: b.line, depth: parent.depth + 1, kind: unstable.Table}, b.spare[1:]
	if parent.children == nil {
		parent.children = make([]*node, 0, 8)
	}
	parent.children = append(parent.children, n)
	return n
}

func (b *builder) fill(n *node, value *unstable.Node) {
	n.kind, n.text = value.Kind, b.text(value.Data)
	children := value.Children()
	switch value.Kind {
	case unstable.String, unstable.Bool:
	case unstable.Integer:
		if number, err := strconv.ParseInt(n.text, 0, 64); err == nil {
			n.text = b.text(strconv.AppendInt(make([]byte, 0, 20), number, 10))
		}
	case unstable.Float:
		if number, err := strconv.ParseFloat(n.text, 64); err == nil {
			n.text = strconv.FormatFloat(number, 'f', -1, 64)
		}
	case unstable.InlineTable:
		n.kind = unstable.Table
		for b.err == nil && children.Next() {
			b.assign(n, children.Node())
		}
	case unstable.Array:
		for b.err == nil && children.Next() {
			b.advance(children.Node().Raw)
			b.fill(b.add(n, ""), children.Node())
		}
	default:
		// No key takes a date, and 1000-2000 looks like one.
		b.err = fmt.Errorf("%s is no number: %s", Quote(n.text), useQuotes)
	}
}
