package screen

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func draw(t *testing.T, colour bool) string {
	var text strings.Builder
	s := New(&text)
	s.colour = colour
	s.Line("%-6s|%s|%d", Bad.Of("down"), "a\x1b[2Jb\nc\u202e", 7)
	table := s.Table("FILE", "OPEN", "NOTE")
	table.Row(Good.Of("cafe\u0301"), 5, "")
	table.Row("日本語", Warn.Of(12345), "tab\there")
	table.Print()
	if err := s.Flush(); err != nil {
		t.Fatal(err)
	}
	return text.String()
}

func TestColumnsAlignAndValuesStayText(t *testing.T) {
	const want = `down  |a\x1b[2Jb\nc\u202e|7` + "\n" +
		"FILE     OPEN  NOTE\n" +
		"cafe\u0301        5\n" +
		`日本語  12345  tab\there` + "\n"
	if got := draw(t, false); got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
	coloured := draw(t, true)
	if bare := regexp.MustCompile("\x1b\\[\\d+m").ReplaceAllString(coloured, ""); bare != want || bare == coloured {
		t.Errorf("with colour: %q", coloured)
	}
}

func TestColourNeedsATerminalThatWantsIt(t *testing.T) {
	terminal, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer terminal.Close()
	file, err := os.Create(t.TempDir() + "/out")
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	for i, c := range []struct {
		out           *os.File
		noColor, term string
		want          bool
	}{
		{terminal, "", "xterm", true},
		{terminal, "1", "xterm", false},
		{terminal, "", "dumb", false},
		{file, "", "xterm", false},
	} {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			t.Setenv("NO_COLOR", c.noColor)
			t.Setenv("TERM", c.term)
			if got := New(c.out).colour; got != c.want {
				t.Errorf("%s with NO_COLOR=%q TERM=%q: colour is %t", c.out.Name(), c.noColor, c.term, got)
			}
		})
	}
}
