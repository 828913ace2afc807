package tomlvalue

import (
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

var (
	// The library reads the end of the file as NUL. A real one is among the slips.
	endOfFile = strings.NewReplacer(`'\x00'`, "the end of the file", "'\\\x00'", "at the end of the file")
	// What the library says of a value without quotes.
	unquoted = regexp.MustCompile(`^(Invalid (float|integer)|invalid datetime|expected value but found "\pL|expected a top-level item to end.* got '[\w/:]')`)
	// A word or address that stands bare in a list or table.
	bareValue = regexp.MustCompile(`^[^"#]*([=,\[]|^)\s*\d+[a-zA-Z/:]`)
)

// explain adds the likely cause and the fix to the library's message about a
// line, in the statement that starts on the line start.
func explain(message, text string, line, start int) string {
	content := nthLine(text, line)
	content = strings.TrimSuffix(strings.TrimSuffix(content[:min(len(content), 1000)], "\n"), "\r")
	for _, slip := range slips {
		if slip.pattern.MatchString(content) {
			return slip.message
		}
	}
	if len(message) > 200 {
		message = fmt.Sprintf("%.160s...", message)
	}
	message = endOfFile.Replace(strings.TrimSuffix(message, "."))
	switch {
	case strings.Contains(message, "invalid UTF-8"):
		return notUTF8
	case strings.Contains(message, "already"):
		return message + ": give each key and table once"
	case unquoted.MatchString(message) || bareValue.MatchString(content):
		return message + `: put addresses, words and durations in quotes, as in "10.0.0.1" or "30s"`
	case strings.Contains(message, "escape"):
		return message + ": double the backslash, or use single quotes"
	case strings.Contains(message, "control char"):
		return message + ": remove it"
	case start < line:
		return fmt.Sprintf("%s: look for a missing comma, quote or bracket in the value that starts on line %d", message, start)
	}
	return message + ": write key = value or [table], and close every quote and bracket"
}

func nthLine(text string, n int) string {
	for line := range strings.Lines(text) {
		if n--; n == 0 {
			return line
		}
	}
	return ""
}
