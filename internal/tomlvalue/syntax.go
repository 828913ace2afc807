package tomlvalue

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"strings"
)

// slips are the usual causes of a syntax error, as they show on its line. The
// first that matches counts.
var slips = []struct {
	pattern *regexp.Regexp
	message string
}{
	{regexp.MustCompile(`^(<{7}|={7}|>{7}|\|{7})`), "this line is a merge conflict marker: finish the merge, and remove the markers"},
	{regexp.MustCompile(`\x00`), "the file has NUL bytes, so it is UTF-16 without a byte order mark, damaged, or not text: save it as UTF-8"},
	{regexp.MustCompile(`\r.`), "lines end in a lone carriage return: save the file with LF or CRLF line endings"},
	{regexp.MustCompile(`^[^#]*[“”„‘’«»]`), `the line has typographic (curly) quotes: use straight ones, as in "text"`},
	{regexp.MustCompile(`^[^#]*[\x{a0}\x{2000}-\x{200d}\x{202f}\x{2060}\x{3000}]`), "the line has a no-break space or another invisible character: type it again with plain spaces"},
	{regexp.MustCompile(`\x{feff}`), "the line has a byte order mark, as when files are joined: remove it, or keep the files apart"},
	{regexp.MustCompile(`^[^#]*\x{fffd}`), notUTF8},
	{regexp.MustCompile("^```"), "this line is a Markdown fence, copied with the text: remove it"},
	{regexp.MustCompile(`^\s*(;|//)`), "this is not a TOML comment: start it with #"},
	{regexp.MustCompile(`\{\{|\{%|<%`), "the line holds a template's placeholder: fill it in before the file is installed"},
	{regexp.MustCompile(`^\s*(\[+\s*)?[\w.-]*(\*|[\w-]/)[\w./*-]*\s*[\]=]`), `a name with / or * needs quotes: write it as in [services."shop/web"] or [overrides."shop/*"]`},
	{regexp.MustCompile(`^\s*(---|-\s|[\w-]+:(\s|$)|\{\s*("|$))`), "this looks like YAML or JSON: write key = value, or give the file the right extension"},
	{regexp.MustCompile(`^[^#"']*=\s*(True|False|TRUE|FALSE|yes|no|on|off)\s*(#|$)`), "TOML knows only true and false, in lower case: write one of them"},
}

const notUTF8 = "the line has bytes that are not UTF-8 (Latin-1, perhaps): save the file as UTF-8"

const useQuotes = `put addresses, words and durations in quotes, as in "10.0.0.1" or "30s"`

var (
	// What the library says of a value without quotes.
	unquoted = regexp.MustCompile(`must be quoted|expected keyword|'\pL' at start of value|expected newline but got \S+ '[\w./:]'`)
	// A word or address that stands bare in a list or table.
	bareValue = regexp.MustCompile(`^[^"#]*([=,\[]|^)\s*\d+([a-zA-Z/:]|\.\d+\.)`)
)

// explain words the library's error at the builder's place, with its likely cause and the fix.
func (b *builder) explain(message string) {
	const longest = 1000
	start := bytes.LastIndexByte(b.data[:b.offset], '\n') + 1
	line, _, _ := bytes.Cut(b.data[start:min(len(b.data), start+longest)], []byte("\n"))
	line = bytes.TrimSuffix(line, []byte("\r"))
	if headerLine.Match(line) {
		b.header = nil
	}
	for _, slip := range slips {
		if slip.pattern.Match(line) {
			b.err = errors.New(slip.message)
			return
		}
	}
	if b.offset >= len(b.data)-1 {
		message += ", at the end of the file"
	}
	fix := "write key = value or [table], and close every quote and bracket"
	switch {
	case strings.Contains(message, "nested"):
		b.err = errTooDeep
		return
	case unquoted.MatchString(message) || bareValue.Match(line):
		fix = useQuotes
	case strings.Contains(message, "escape"):
		fix = "double the backslash, or use single quotes"
	case strings.Contains(message, "control char"):
		fix = "remove it"
	case strings.Contains(message, "','"):
		fix = "look for a missing comma, quote or bracket, here or on the line before"
	}
	b.err = fmt.Errorf("%s: %s", message, fix)
}
