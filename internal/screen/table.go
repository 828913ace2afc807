package screen

import (
	"fmt"
	"strings"
	"unicode"

	"golang.org/x/text/width"
)

// Table collects rows, to print them in aligned columns. text/tabwriter would
// count colour codes as text.
type Table struct {
	// Indent starts every line.
	Indent string

	screen *Screen
	rows   [][]cell
	widths []int
	right  map[int]bool
	idle   map[int]int // by column, the optional values that do not matter
}

type cell struct {
	style Style
	text  string
	width int
}

// Table starts a table. With no headings it has no header line.
func (s *Screen) Table(headings ...string) *Table {
	t := &Table{screen: s, right: map[int]bool{}, idle: map[int]int{}}
	if len(headings) > 0 {
		header := make([]any, len(headings))
		for i, heading := range headings {
			header[i] = Bold.Of(heading)
		}
		t.Row(header...)
	}
	return t
}

// Optional is a value for a table with headings. Its column is left out unless it matters in some row.
func Optional(value any, matters bool) Span {
	span := spanOf(value)
	span.idle = !matters
	return span
}

// Row adds a line. Any value may be a Span. A column that holds an int or a
// uint64 is aligned to the right.
func (t *Table) Row(values ...any) {
	row := make([]cell, len(values))
	for i, value := range values {
		span := spanOf(value)
		switch span.value.(type) {
		case int, uint64:
			t.right[i] = true
		}
		if span.idle {
			t.idle[i]++
		}
		text := Clean(fmt.Sprint(span.value))
		row[i] = cell{span.style, text, columns(text)}
		if i == len(t.widths) {
			t.widths = append(t.widths, 0)
		}
		t.widths[i] = max(t.widths[i], row[i].width)
	}
	t.rows = append(t.rows, row)
}

// Print hands the table to its screen.
func (t *Table) Print() {
	for _, row := range t.rows {
		line := t.Indent
		for i, c := range row {
			if t.idle[i] == max(1, len(t.rows)-1) {
				continue
			}
			text, gap := t.screen.paint(c.style, c.text), strings.Repeat(" ", t.widths[i]-c.width)
			if t.right[i] {
				text, gap = gap, text
			}
			line += text + gap + "  "
		}
		_, _ = t.screen.out.WriteString(strings.TrimRight(line, " ") + "\n")
	}
}

// columns returns the room that a text takes on a terminal.
func columns(text string) (n int) {
	for _, r := range text {
		switch kind := width.LookupRune(r).Kind(); {
		case unicode.Is(unicode.Mn, r):
		case kind == width.EastAsianWide || kind == width.EastAsianFullwidth:
			n += 2
		default:
			n++
		}
	}
	return n
}
