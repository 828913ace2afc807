// Package screen prints what people read: lines and aligned tables. Colour is
// used only on a terminal, and no value can send a control character to one.
package screen

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"unicode"

	"golang.org/x/term"
)

// Style is what a value means to the reader.
type Style string

// The styles, as a terminal's codes.
const (
	Plain Style = ""
	Bold  Style = "1"
	Dim   Style = "2"
	Bad   Style = "31"
	Good  Style = "32"
	Warn  Style = "33"
)

// Span is a value with a style, for Line and Row.
type Span struct {
	style Style
	value any
	idle  bool // see Optional
}

// Of gives a value the style.
func (s Style) Of(value any) Span { return Span{style: s, value: value} }

func spanOf(value any) Span {
	if span, styled := value.(Span); styled {
		return span
	}
	return Plain.Of(value)
}

// Screen buffers output until Flush.
type Screen struct {
	out    *bufio.Writer
	colour bool
}

// New returns a Screen that writes to w.
func New(w io.Writer) *Screen {
	file, isFile := w.(*os.File)
	terminal := isFile && term.IsTerminal(int(file.Fd()))
	return &Screen{bufio.NewWriter(w), terminal && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"}
}

// Line prints as fmt.Printf does, and ends the line. Any argument may be a Span.
func (s *Screen) Line(format string, args ...any) {
	safe := make([]any, len(args))
	for i, arg := range args {
		safe[i] = argument{s, spanOf(arg)}
	}
	_, _ = fmt.Fprintf(s.out, format+"\n", safe...)
}

// Flush writes all that was printed, and returns the first error.
func (s *Screen) Flush() error { return s.out.Flush() }

type argument struct {
	screen *Screen
	Span
}

// Format pads before it colours, so that a width such as %-8s holds.
func (a argument) Format(f fmt.State, verb rune) {
	_, _ = io.WriteString(f, a.screen.paint(a.style, Clean(fmt.Sprintf(fmt.FormatString(f, verb), a.value))))
}

func (s *Screen) paint(style Style, text string) string {
	if !s.colour || style == Plain || text == "" {
		return text
	}
	return "\x1b[" + string(style) + "m" + text + "\x1b[0m"
}

// Clean spells out whatever does not print, such as "\n" or "\x1b".
func Clean(text string) string {
	var b strings.Builder
	for _, r := range text {
		if unicode.IsGraphic(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}
