package kube

import (
	"bytes"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"

	"stillproxy/services/internal/slip"
)

// oddIndent also takes U+FFFD, which is what a no-break space in Latin-1 is read as.
const oddIndent = `(\x{fffd}|` + slip.OddSpaces + `)`

var oddKey = regexp.MustCompile(`^-?` + oddIndent + `|` + slip.OddSpaces + `$`)

// parsedSlip finds the mistakes that are valid YAML with another meaning:
// {{ x }} is a mapping with a mapping for its key, and an indent of no-break
// spaces is the start of a key, which moves the field out of its parent.
func parsedSlip(file string, n *yaml.Node) error {
	for i, child := range n.Content {
		switch isKey := n.Kind == yaml.MappingNode && i%2 == 0; {
		case isKey && child.Kind == yaml.MappingNode && n.Style&child.Style&yaml.FlowStyle != 0:
			return place{file, child.Line}.problem(slip.Template)
		case isKey && child.Style == 0 && isOddKey(child.Value):
			return place{file, child.Line}.problem(slip.OddSpace)
		}
		if err := parsedSlip(file, child); err != nil {
			return err
		}
	}
	return nil
}

// isOddKey spares the million plain keys of a large export the pattern.
func isOddKey(key string) bool {
	return utf8.RuneCountInString(key) < len(key) && oddKey.MatchString(key)
}

// meantAsObjects reports whether a document has any of the keys that all objects
// or lists have. What else it lacks is for the JSON reader to say.
func meantAsObjects(root *yaml.Node) bool {
	if root.Kind == yaml.SequenceNode {
		return len(root.Content) == 0 || meantAsObjects(root.Content[0])
	}
	for i := 0; i < len(root.Content); i += 2 {
		if slices.Contains([]string{"apiversion", "kind", "metadata", "items", "<<"}, strings.ToLower(root.Content[i].Value)) {
			return true
		}
	}
	return false
}

var (
	objectKey = regexp.MustCompile(`\b(apiVersion|kind)["']?[ \t]*:`)
	// A manifest's keys start in lower case, unlike the headings of kubectl and helm.
	manifestStart = regexp.MustCompile(`\A(?:\s*#.*\n)*\s*(?:[-%{"']|\[\s*\{|[a-z]\w*[ \t]*:)`)
	// The lines below "key: |" are free text.
	blockStart = regexp.MustCompile(`(?:^|\s)[|>][-+\d]*\s*$`)

	lineSlips = []struct {
		pattern *regexp.Regexp
		message string
	}{
		{regexp.MustCompile(`^[^"'#]*(\{\{|\{%|"[^"]*\{\{[^}\\]*".*\}\})`), slip.Template},
		{regexp.MustCompile(`^[ -]*\t`), slip.Tab},
		{regexp.MustCompile(`^[ -]*([\w./-]+: *)?` + oddIndent), slip.OddSpace},
		{regexp.MustCompile("^\\s*(```|~~~)"), slip.NoObjects},
	}
)

// unparsedSlip names the likely cause in text that is not YAML, or returns nil.
// The parser's own line is often that of the enclosing mapping.
func unparsedSlip(file string, text []byte) error {
	if !objectKey.Match(text) {
		return place{file: file}.problem(slip.NoObjects)
	}
	number, blockIndent := 0, -1
	for line := range bytes.Lines(text) {
		number++
		rest := bytes.TrimLeft(line, " ")
		indent := len(line) - len(rest)
		if len(bytes.Trim(rest, "\r\n")) == 0 || rest[0] == '#' || blockIndent >= 0 && indent > blockIndent {
			continue
		}
		for _, s := range lineSlips {
			if s.pattern.Match(line) {
				return place{file, number}.problem(s.message)
			}
		}
		if blockIndent = -1; blockStart.Match(line) {
			blockIndent = indent
		}
	}
	if !manifestStart.Match(text) {
		return place{file: file}.problem(slip.NoObjects)
	}
	return nil
}
