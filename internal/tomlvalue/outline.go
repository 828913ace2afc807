package tomlvalue

import (
	"errors"
	"strconv"
	"strings"
)

// node is a key, or a table or list inside a list. Links are indexes into
// outline.nodes, where zero is the root and so also stands for none.
type node struct {
	name              string
	line              int32
	first, last, next int32
	depth             int32
	length            int32 // of the whole dotted name
	keys              int32
	inList            bool
	repeated          bool // made by [[name]]
}

type childKey struct {
	parent int32
	name   string
}

// outline knows the order and lines of a file's keys, which the TOML library
// keeps to itself. It comes from a pass that skips the values and enforces the
// limits, so the library never sees a file that would overwhelm it.
type outline struct {
	nodes  []node
	tables map[childKey]int32 // those that a header or dotted key may open again
	usage  *usage

	text string
	at   int
	line int32

	statements    []statement
	header        []string // the last one
	headerIsWhole bool
}

// statement is where a header or an assignment starts.
type statement struct {
	offset int
	line   int32
}

var errSyntax = errors.New("this is not valid TOML")

// scan stops at the first thing that is not TOML, or past a limit.
func scan(text string, u *usage) (*outline, error) {
	o := &outline{nodes: make([]node, 1, 1+min(len(text)/32, 1<<16)), tables: map[childKey]int32{}, usage: u, text: text, line: 1}
	var table int32
	for o.skipBlank(); o.at < len(text); o.skipBlank() {
		o.statements = append(o.statements, statement{o.at, o.line})
		var err error
		if o.take("[") {
			table, err = o.tableHeader()
		} else {
			err = o.assignment(table)
		}
		if err != nil {
			return o, err
		}
	}
	return o, nil
}

func (o *outline) tableHeader() (int32, error) {
	repeated := o.take("[")
	o.header, o.headerIsWhole = o.header[:0], false
	var table int32
	for more := true; more; {
		name, err := o.keyPart()
		if err != nil {
			return 0, err
		}
		o.header = append(o.header, name)
		if table, err = o.open(table, name); err != nil {
			return 0, err
		}
		if more = o.take("."); more && o.nodes[table].repeated {
			table = o.nodes[table].last
		}
	}
	if !o.take("]") || repeated && !o.take("]") {
		return 0, errSyntax
	}
	o.headerIsWhole = true
	if !repeated {
		return table, nil
	}
	o.nodes[table].repeated = true
	if err := o.usage.item(&o.nodes[table]); err != nil {
		return 0, err
	}
	item, err := o.add(table, "")
	if err != nil {
		return 0, err
	}
	return item, o.usage.table(&o.nodes[item])
}

func (o *outline) assignment(table int32) error {
	for {
		name, err := o.keyPart()
		if err != nil {
			return err
		}
		if o.take(".") {
			if table, err = o.open(table, name); err != nil {
				return err
			}
			continue
		}
		if !o.take("=") {
			return errSyntax
		}
		key, err := o.add(table, name)
		if err != nil {
			return err
		}
		o.skipSpaces()
		return o.value(key)
	}
}

func (o *outline) value(key int32) error {
	switch {
	case o.take("["):
		return o.entries("]", key, (*outline).item)
	case o.take("{"):
		if err := o.usage.table(&o.nodes[key]); err != nil {
			return err
		}
		return o.entries("}", key, (*outline).assignment)
	case o.sees(`"""`) || o.sees("'''"):
		return o.longString()
	case o.sees(`"`) || o.sees("'"):
		_, err := o.shortString()
		return err
	}
	start := o.at
	for o.at < len(o.text) && strings.IndexByte(",]}#\n\"'[{=", o.text[o.at]) < 0 {
		o.at++
	}
	if o.at == start {
		return errSyntax
	}
	return nil
}

func (o *outline) entries(end string, parent int32, entry func(*outline, int32) error) error {
	for o.skipBlank(); !o.take(end); o.skipBlank() {
		if err := entry(o, parent); err != nil {
			return err
		}
		if o.skipBlank(); !o.take(",") && !o.sees(end) {
			return errSyntax
		}
	}
	return nil
}

func (o *outline) item(list int32) error {
	err := o.usage.item(&o.nodes[list])
	if err == nil && (o.sees("[") || o.sees("{")) {
		list, err = o.add(list, "")
	}
	if err != nil {
		return err
	}
	return o.value(list)
}

// open finds or makes a table that a header or dotted key names.
func (o *outline) open(parent int32, name string) (int32, error) {
	table, known := o.tables[childKey{parent, name}]
	if known {
		return table, o.usage.path(&o.nodes[table])
	}
	table, err := o.add(parent, name)
	if err != nil {
		return 0, err
	}
	o.tables[childKey{parent, name}] = table
	return table, o.usage.table(&o.nodes[table])
}

func (o *outline) add(parent int32, name string) (int32, error) {
	p, index := &o.nodes[parent], int32(len(o.nodes))
	n := node{name: name, line: o.line, depth: p.depth + 1, length: p.length + int32(len(name)), inList: p.inList || name == ""}
	if name != "" {
		p.keys++
	}
	if err := o.usage.key(p, &n); err != nil {
		return 0, err
	}
	if p.first == 0 {
		p.first = index
	} else {
		o.nodes[p.last].next = index
	}
	p.last = index
	o.nodes = append(o.nodes, n)
	return index, nil
}

func (o *outline) keyPart() (string, error) {
	o.skipSpaces()
	defer o.skipSpaces()
	if o.sees(`"`) || o.sees("'") {
		return o.shortString()
	}
	start := o.at
	for o.at < len(o.text) && isBare(o.text[o.at]) {
		o.at++
	}
	if o.at == start {
		return "", errSyntax
	}
	return o.text[start:o.at], nil
}

func isBare(c byte) bool {
	return 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' || c == '_' || c == '-'
}

func (o *outline) shortString() (string, error) {
	start, quote, escaped := o.at, o.text[o.at], false
	for o.at++; o.at < len(o.text) && o.text[o.at] != '\n'; o.at++ {
		switch c := o.text[o.at]; {
		case c == '\\' && quote == '"' && !o.sees("\\\n") && o.at+1 < len(o.text):
			escaped = true
			o.at++
		case c == quote:
			o.at++
			if escaped {
				if text, err := strconv.Unquote(o.text[start:o.at]); err == nil {
					return text, nil
				}
			}
			return o.text[start+1 : o.at-1], nil
		}
	}
	return "", errSyntax
}

func (o *outline) longString() error {
	end := o.text[o.at : o.at+3]
	for o.at += 3; o.at < len(o.text); o.at++ {
		if o.take(end) {
			// The content itself may end in quotes.
			o.at = len(o.text) - len(strings.TrimLeft(o.text[o.at:], end[:1]))
			return nil
		}
		if end[0] == '"' && o.text[o.at] == '\\' && o.at+1 < len(o.text) {
			o.at++
		}
		if o.text[o.at] == '\n' {
			o.line++
		}
	}
	return errSyntax
}

func (o *outline) sees(text string) bool { return strings.HasPrefix(o.text[o.at:], text) }

func (o *outline) take(text string) bool {
	if !o.sees(text) {
		return false
	}
	o.at += len(text)
	return true
}

func (o *outline) skipSpaces() {
	for o.at < len(o.text) && (o.text[o.at] == ' ' || o.text[o.at] == '\t') {
		o.at++
	}
}

// skipBlank passes over spaces, line ends and comments.
func (o *outline) skipBlank() {
	for o.at < len(o.text) {
		switch o.text[o.at] {
		case '\n':
			o.line++
			o.at++
		case ' ', '\t', '\r':
			o.at++
		case '#':
			o.at = lineEnd(o.text, o.at)
		default:
			return
		}
	}
}

func lineEnd(text string, from int) int {
	if i := strings.IndexByte(text[from:], '\n'); i >= 0 {
		return from + i
	}
	return len(text)
}
