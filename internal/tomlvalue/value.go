package tomlvalue

import (
	"fmt"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"

	"stillproxy/internal/conditions"
)

// Value is a value in a file, or an item of a list.
type Value struct {
	// Key and Line are those of the key that holds the value. A table in a list has its own line.
	Key  string
	Line int
	// Service is named in problems with this value and those inside it.
	Service string

	file    *File
	node    *node
	guessed bool // the key was misspelt, so errors in the value may be none
}

// commaList is the kind of a text that may stand for a list, as on the command line.
const commaList unstable.Kind = -1

// Fail reports a problem at the value's line.
func (v Value) Fail(format string, args ...any) {
	if v.guessed {
		v.file.failures++
	} else {
		v.file.Report(v.condition(Invalid, format, args...))
	}
}

// Warn records a warning at the value's line.
func (v Value) Warn(format string, args ...any) {
	if !v.guessed {
		v.file.Warnings = append(v.file.Warnings, v.condition(Suspicious, format, args...))
	}
}

func (v Value) condition(code conditions.Code, format string, args ...any) conditions.Condition {
	c := code.In(v.file.Name, format, args...)
	c.Line, c.Service = v.Line, v.Service
	return c
}

// IsTable reports whether the value is a table.
func (v Value) IsTable() bool { return v.node.kind == unstable.Table }

func (v Value) isList() bool {
	return v.node.kind == unstable.Array || v.node.kind == unstable.ArrayTable
}

func (v Value) isText() bool { return v.node.kind == unstable.String || v.node.kind == commaList }

// Has reports whether the value is a table with the key, in any letter case.
func (v Value) Has(key string) bool {
	return slices.ContainsFunc(v.node.children, func(n *node) bool { return strings.EqualFold(n.key, key) })
}

// Peek returns a single value as text, without spaces around it. A table or a list gives "".
func (v Value) Peek() string { return strings.TrimSpace(v.node.text) }

// String shows the value in a message.
func (v Value) String() string {
	switch {
	case v.isText():
		return Quote(v.node.text)
	case v.IsTable():
		return "a table"
	case v.node.kind == unstable.ArrayTable:
		return "a list of tables ([[...]])"
	case v.isList():
		return "a list"
	}
	return fmt.Sprintf("%.80s", v.node.text)
}

// Quote shows a user's text in a message, on one line and at a readable length.
func Quote(text string) string {
	const longest = 80
	if len(text) > longest {
		return fmt.Sprintf("%.*q...", longest, text)
	}
	return fmt.Sprintf("%q", text)
}

// Entries returns a table's values in the order of the file, and nothing for any other value.
func (v Value) Entries() []Value {
	if !v.IsTable() {
		return nil
	}
	return v.appendChildren(nil)
}

// appendChildren appends the values of a table, or the items of a list.
func (v Value) appendChildren(list []Value) []Value {
	list = slices.Grow(list, len(v.node.children))
	for _, n := range v.node.children {
		child := v
		child.node = n
		if v.IsTable() {
			child.Key = n.key
		}
		if v.IsTable() || child.IsTable() {
			child.Line = n.line
		}
		list = append(list, child)
	}
	return list
}

// Items returns a list's items. Any other value is a list of one.
func (v Value) Items() []Value { return v.appendItems(nil) }

func (v Value) appendItems(items []Value) []Value {
	if v.node.kind == commaList {
		for text := range strings.FieldsFuncSeq(v.node.text, func(r rune) bool { return r == ',' }) {
			items = append(items, v.withText(unstable.String, text))
		}
		return items
	}
	if !v.isList() {
		return append(items, v)
	}
	return v.appendChildren(items)
}

// SplitAtCommas makes a list of a text such as "a,b", as on the command line.
func (v Value) SplitAtCommas() Value {
	if strings.Contains(v.node.text, ",") {
		return v.withText(commaList, v.node.text)
	}
	return v
}

func (v Value) withText(kind unstable.Kind, text string) Value {
	v.node = &node{kind: kind, text: text}
	return v
}
