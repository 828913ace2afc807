package tomlvalue

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/conditions"
)

// Value is a value in a file, or an item of a list.
type Value struct {
	// Key and Line are those of the key that holds the value. Key shares the
	// file's memory, so clone it to keep it.
	Key  string
	Line int
	// Service is named in problems with this value and those inside it.
	Service string

	file    *File
	raw     any
	node    int32 // zero in the root, and where there is none
	guessed bool  // the key was misspelt, so errors in the value may be none
}

// commaList is text from the command line, which may stand for a list.
type commaList string

// Flag returns text from the command line as the value of a key.
func (f *File) Flag(key, text string) Value { return Value{Key: key, file: f, raw: commaList(text)} }

// Fail reports a problem at the value's line.
func (v Value) Fail(format string, args ...any) {
	if !v.guessed {
		v.file.Report(conditions.Condition{File: v.file.Name, Line: v.Line, Service: v.Service, Message: fmt.Sprintf(format, args...)})
	}
}

// Warn records a warning at the value's line.
func (v Value) Warn(format string, args ...any) {
	if !v.guessed {
		v.file.Warnings = append(v.file.Warnings, conditions.Condition{File: v.file.Name, Line: v.Line, Service: v.Service, Message: fmt.Sprintf(format, args...)})
	}
}

// IsTable reports whether the value is a table.
func (v Value) IsTable() bool {
	_, ok := v.raw.(map[string]any)
	return ok
}

// Has reports whether the value is a table with the key, in any letter case.
func (v Value) Has(key string) bool {
	table, _ := v.raw.(map[string]any)
	for name := range table {
		if strings.EqualFold(name, key) {
			return true
		}
	}
	return false
}

// String shows the value in a message.
func (v Value) String() string {
	switch raw := v.raw.(type) {
	case string:
		return Quote(raw)
	case commaList:
		return Quote(string(raw))
	case map[string]any:
		return "a table"
	case []any:
		return "a list"
	case []map[string]any:
		return "a list of tables ([[...]])"
	case time.Time:
		return "a date or time"
	}
	return fmt.Sprint(v.raw)
}

// Quote shows a user's text in a message, on one line and at a readable length.
func Quote(text string) string {
	const longest = 80
	if len(text) > longest {
		return fmt.Sprintf("%.*q...", longest, text)
	}
	return fmt.Sprintf("%q", text)
}

// Entries visits a table's values in the order of the file.
func (v Value) Entries(visit func(Value)) {
	table, _ := v.raw.(map[string]any)
	nodes, visited := v.file.nodes, 0
	for i := nodes[v.node].first; i != 0 && (v.node != 0 || v.Line == 0); i = nodes[i].next {
		if raw, ok := table[nodes[i].name]; ok {
			visit(v.child(nodes[i].name, raw, i))
			visited++
		}
	}
	if visited >= len(table) {
		return
	}
	// The outline reads a few exotic escapes in keys otherwise than the library.
	rest := maps.Clone(table)
	for i := nodes[v.node].first; i != 0 && visited > 0; i = nodes[i].next {
		delete(rest, nodes[i].name)
	}
	for _, key := range slices.Sorted(maps.Keys(rest)) {
		visit(v.child(key, rest[key], 0))
	}
}

func (v Value) child(key string, raw any, index int32) Value {
	v.Key, v.raw, v.node, v.Line = key, raw, index, max(1, v.Line)
	if index != 0 {
		v.Line = int(v.file.nodes[index].line)
	}
	return v
}

// list returns a list's items. Any other value is a list of one.
func (v Value) list() (items []any) {
	switch raw := v.raw.(type) {
	case []any:
		return raw
	case []map[string]any:
		for _, table := range raw {
			items = append(items, table)
		}
	case commaList:
		for text := range strings.FieldsFuncSeq(string(raw), func(r rune) bool { return r == ',' }) {
			items = append(items, text)
		}
	default:
		return []any{raw}
	}
	return items
}

// SplitAtCommas makes a list of a text such as "a,b", as on the command line.
func (v Value) SplitAtCommas() Value {
	if text, ok := v.raw.(string); ok && strings.Contains(text, ",") {
		v.raw = commaList(text)
	}
	return v
}

// Len returns the number of items that Items visits.
func (v Value) Len() int { return len(v.list()) }

// Items visits a list's items. Any other value is a list of one.
func (v Value) Items(visit func(Value)) {
	var next int32
	if v.node != 0 {
		next = v.file.nodes[v.node].first
	}
	for _, raw := range v.list() {
		item := v
		item.raw = raw
		switch raw.(type) {
		case map[string]any, []any:
			if !v.IsTable() {
				item, next = v.child(v.Key, raw, next), v.file.nodes[next].next
			}
		}
		visit(item)
	}
}

// Set stores the converted value, or reports why not and leaves target as it is.
func Set[T any](target *T, v Value, convert func(Value) (T, error)) bool {
	converted, err := convert(v)
	if err != nil {
		v.Fail("%s: %v", v.Key, err)
		return false
	}
	*target = converted
	return true
}

// SetList stores those items that can be converted, and reports the others.
// Where none of them can, target stays as it is.
func SetList[T any](target *[]T, v Value, convert func(Value) (T, error)) bool {
	if v.Len() == 0 {
		*target = nil
		return true
	}
	list := make([]T, 0, v.Len())
	v.Items(func(item Value) {
		var converted T
		if Set(&converted, item, convert) {
			list = append(list, converted)
		}
	})
	if len(list) > 0 {
		*target = list
	}
	return len(list) == v.Len()
}
