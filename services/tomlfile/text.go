package tomlfile

import (
	"fmt"
	"reflect"
	"strings"
	"time"
)

type (
	// text is TOML in the making.
	text []byte
	// table holds keys, each followed by its value.
	table []any
	// column is a list with a line for each item, so that changes diff well.
	column []any
	// raw is written as it is.
	raw string
)

// newTable leaves out the keys whose value is zero or empty.
func newTable(pairs ...any) table {
	t := pairs[:0]
	for i := 0; i < len(pairs); i += 2 {
		v := reflect.ValueOf(pairs[i+1])
		if v.IsValid() && !v.IsZero() && (v.Kind() != reflect.Slice || v.Len() > 0) {
			t = append(t, pairs[i], pairs[i+1])
		}
	}
	return t
}

func (t text) add(s string) text { return append(t, s...) }

func (t text) section(header string, pairs table) text {
	if len(t) > 0 {
		t = t.add("\n")
	}
	return t.add("[").add(header).add("]").pairs(pairs, "\n", "\n").add("\n")
}

func (t text) pairs(pairs table, start, separator string) text {
	for i := 0; i < len(pairs); i += 2 {
		t = t.add(start).add(pairs[i].(string)).add(" = ").value(pairs[i+1])
		start = separator
	}
	return t
}

func (t text) value(v any) text {
	switch v := v.(type) {
	case string:
		return t.quoted(v)
	case time.Duration:
		// "3h", not "3h0m0s".
		return t.quoted(strings.Replace(strings.Replace(v.String(), "m0s", "m", 1), "h0m", "h", 1))
	case fmt.Stringer:
		return t.quoted(v.String())
	case table:
		return t.pairs(v, "{ ", ", ").add(" }")
	}
	list := reflect.ValueOf(v)
	if list.Kind() != reflect.Slice {
		return fmt.Append(t, v)
	}
	start, separator, end := "[", ", ", "]"
	if _, ok := v.(column); ok && list.Len() > 1 {
		start, separator, end = "[\n  ", ",\n  ", ",\n]"
	}
	for i := range list.Len() {
		t = t.add(start).value(list.Index(i).Interface())
		start = separator
	}
	return t.add(end)
}

// quoted is not strconv.Quote, as TOML lacks some of Go's escapes.
func (t text) quoted(s string) text {
	t = append(t, '"')
	for _, r := range s {
		switch {
		case r == '"' || r == '\\':
			t = append(t, '\\', byte(r))
		case ' ' <= r && r <= '~':
			t = append(t, byte(r))
		default:
			t = fmt.Appendf(t, `\U%08X`, r)
		}
	}
	return append(t, '"')
}
